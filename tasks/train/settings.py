"""Settings of the training."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from tasks.settings import Settings

DEFAULT_MINUTES = 10.0


class TrainSettings(Settings):
    steps: PositiveInt | None = None
    """Train for this many steps."""
    minutes: PositiveFloat | None = None
    """Train for this long, counted across resumes. Default: 10."""
    seed: NonNegativeInt = 0
    """With --steps and the same workers, it makes training repeatable."""
    batch: PositiveInt = 4
    """Examples per worker and step."""
    optimiser: Literal["muon", "adam"] = "muon"
    """Both papers use Adam."""
    learning_rate: PositiveFloat = 3e-3
    """At its peak."""
    schedule: Literal["decay", "step", "constant"] = "decay"
    """'decay' warms up and falls to zero; 'step' divides by ten halfway."""
    overwrite: bool = False
    """Replace a model that was trained here with other settings or data."""

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if self.steps and self.minutes:
            raise ValueError("give steps or minutes, not both")
        return self


class ReconSettings(TrainSettings):
    network: Literal["compact", "dense-unet", "dense-unet-small", "unet"] = "compact"
    """'dense-unet' has the paper's size, and 'dense-unet-small' suits a CPU."""
    slices: Annotated[int, Field(ge=1, le=15)] = 3
    """Consecutive slices per window."""
    inputs: Literal["both", "t2", "t1"] = "both"
    """What the network sees."""
    keep_band: bool = True
    """Keep the measured lines and predict only the rest. The paper predicts the whole image."""
    augment: bool = True
    """Train on patches of varied pose and contrast. The paper trains on whole slices and their mirror images."""


class MappingSettings(TrainSettings):
    batch: PositiveInt = 8
    """Examples per worker and step."""
    network: Literal["compact", "unet", "unet-small"] = "compact"
    """'unet' has the paper's size."""
    features: Literal["echoes", "complex"] = "echoes"
    """The network's input: separated echoes, or the paper's real and imaginary image."""
    pretrain: bool = True
    """Begin with masked pre-training."""
    pretrain_share: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """The part of the steps or minutes that it takes."""
