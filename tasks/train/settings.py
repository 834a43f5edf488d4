"""Settings of the training."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from tasks.settings import BundleSource, Settings

DEFAULT_MINUTES = 10.0
BUDGETS = ("steps", "minutes", "epochs")
ReconNetwork = Literal["compact", "dense-unet", "dense-unet-small", "unet"]
Inputs = Literal["both", "t2", "t1"]


class TrainSettings(Settings):
    PAPER: ClassVar[dict[str, Any]] = {}

    steps: PositiveInt | None = None
    """Train for this many steps."""
    minutes: PositiveFloat | None = None
    """Train for this long, counted across resumes. Default: 10."""
    epochs: PositiveFloat | None = None
    """Train on this many times as many examples as the data has slices."""
    preset: Literal["paper"] | None = None
    """Take the paper's network and procedure for whatever you do not set."""
    start_from: BundleSource | None = None
    """Fine-tune this bundle. It decides the network."""
    seed: NonNegativeInt = 0
    """With --steps and the same workers, it makes training repeatable."""
    batch: Annotated[int, Field(ge=1, le=4096)] = 8
    """Examples per worker and step."""
    optimiser: Literal["muon", "adam"] = "muon"
    """Both papers use Adam."""
    learning_rate: PositiveFloat = 4e-3
    """At its peak."""
    schedule: Literal["decay", "step", "constant"] = "decay"
    """'decay' warms up and falls to zero; 'step' divides by ten halfway."""
    overwrite: bool = False
    """Replace a model that was trained here with other settings or data."""

    @classmethod
    def _completed(cls, given: dict[str, Any]) -> dict[str, Any]:
        if given.get("preset") != "paper":
            return given
        has_budget = any(given.get(name) for name in BUDGETS)
        return {name: value for name, value in cls.PAPER.items() if not (has_budget and name in BUDGETS)} | given

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if len(given := [name for name in BUDGETS if getattr(self, name)]) > 1:
            raise ValueError(f"give {given[0]} or {given[1]}, not both")
        return self


_ADAM = {"optimiser": "adam", "learning_rate": 1e-4}


class ReconSettings(TrainSettings):
    PAPER: ClassVar[dict[str, Any]] = _ADAM | {
        "network": "dense-unet",
        "slices": 3,
        "keep_band": False,
        "augment": False,
        "schedule": "step",
        "batch": 4,
        "epochs": 100,
    }

    network: ReconNetwork = "compact"
    """'dense-unet' has the paper's size, and 'dense-unet-small' suits a CPU."""
    slices: Annotated[int, Field(ge=1, le=15)] = 3
    """Consecutive slices per window."""
    inputs: Inputs = "both"
    """What the network sees."""
    keep_band: bool = True
    """Keep the measured lines and predict only the rest. The paper predicts the whole image."""
    augment: bool = True
    """Train on patches of varied pose and contrast. The paper trains on whole slices and their mirror images."""
    caution: Annotated[float, Field(ge=0, le=1000)] = 10
    """The weight of the loss against copying spots that only the T1w shows. More costs a little PSNR."""
    validation_subjects: NonNegativeInt | None = None
    """How many subjects to hold out, to choose the best checkpoint. Default: a tenth, from five subjects on."""


class MappingSettings(TrainSettings):
    PAPER: ClassVar[dict[str, Any]] = _ADAM | {
        "network": "unet",
        "features": "complex",
        "pretrain": True,
        "schedule": "constant",
    }

    network: Literal["compact", "unet", "unet-small"] = "compact"
    """'unet' has the paper's size."""
    features: Literal["echoes", "complex"] = "echoes"
    """The network's input: separated echoes, or the paper's real and imaginary image."""
    pretrain: bool = False
    """Begin with masked pre-training. It is off because it was not better on lesions or on the real scan."""
    pretrain_share: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """The part of the budget that it takes."""
