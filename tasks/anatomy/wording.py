"""What the report's methods paragraph says of the preprocessing."""

from tasks.anatomy.settings import PreprocessSettings

_STEPS = {
    "denoise": "non-local means denoising of fully sampled images",
    "registration": "rigid registration of the T1w to the T2w",
    "brain_extraction": "brain extraction with deepbet where no mask was given",
    "bias_correction": "N4 bias correction",
    "normalise": "intensity normalisation",
}


def describe_preprocessing(settings: PreprocessSettings) -> str:
    steps = ", ".join(text for name, text in _STEPS.items() if getattr(settings, name)) or "resampling alone"
    return f"Preprocessing ({settings.recipe} recipe) comprised {steps}."
