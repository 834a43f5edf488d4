"""The sentences of the report's methods paragraph."""

from collections.abc import Mapping
from typing import Any

from tasks.anatomy.settings import PreprocessSettings

_STEPS = {
    "denoise": "non-local means denoising of fully sampled images",
    "registration": "rigid registration of T1w to T2w by Mattes mutual information",
    "brain_extraction": "brain extraction with deepbet where no mask was given",
    "bias_correction": "N4 bias correction",
    "normalise": "intensity normalisation",
}


def preprocessing(settings: PreprocessSettings) -> str:
    steps = ", ".join(text for name, text in _STEPS.items() if getattr(settings, name)) or "resampling alone"
    return f"Preprocessing ({settings.recipe} recipe) comprised {steps}."


def simulation(protocol: str, samples: int, templates: int) -> str:
    return (
        f"{samples} {protocol} scans were simulated from {templates} templates, as sums over the coherence pathways "
        "of the Bloch equations, with random field, gradient, motion and noise errors."
    )


def model(card: Mapping[str, Any]) -> str:
    network = f"a {card['network']['kind']} network"
    network += f" (weights {card['weights_sha256'][:12]})" if "weights_sha256" in card else ""
    if card["task"] == "mapping":
        return f"Relaxation maps come from {network}, trained on simulated {card['protocol']['name']} scans."
    return (
        f"T2-weighted images come from {network}, given the central 1/{card['preprocess']['ratio']:g} of k-space "
        f"(inputs: {card['inputs']}), after Xiang et al., MICCAI 2018."
    )
