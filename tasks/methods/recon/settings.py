"""Settings for training a reconstruction."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt

from tasks.trainer.settings import PAPER_OPTIMISER, TrainSettings

ReconNetwork = Literal["compact", "dense-unet", "dense-unet-small", "unet"]
Inputs = Literal["both", "t2", "t1"]


class ReconSettings(TrainSettings):
    PAPER: ClassVar[dict[str, Any]] = PAPER_OPTIMISER | {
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
