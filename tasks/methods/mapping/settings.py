"""Settings for training a mapping."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from tasks.methods.profile import Profile
from tasks.protocols.names import ProtocolSource
from tasks.settings import Settings
from tasks.trainer.settings import PAPER_OPTIMISER, TrainSettings


class MappingSettings(TrainSettings):
    PAPER: ClassVar[dict[str, Any]] = PAPER_OPTIMISER | {
        "network": "unet",
        "features": "complex",
        "pretrain": True,
        "schedule": "constant",
    }

    network: Literal["compact", "unet", "unet-small"] = "compact"
    """The kind of network. 'unet' has the paper's size."""
    features: Literal["echoes", "complex"] = "echoes"
    """The network's input: separated echoes, or the paper's real and imaginary image."""
    pretrain: bool = False
    """Begin with masked pre-training. It is off because it was not better on lesions or on the real scan."""
    pretrain_share: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """The share of the budget that pre-training takes."""


class MappingInference(Settings):
    protocol: ProtocolSource | None = None
    """The protocol of MOLED scans whose sidecars name none."""


PROFILE = Profile(
    trains_on="data",
    help="Train the mapping of T2 or T2* from MOLED scans.\n\n"
    "Example: quickmri train mapping my-model --data simulated --minutes 30",
    training=MappingSettings,
    inference=MappingInference,
)
