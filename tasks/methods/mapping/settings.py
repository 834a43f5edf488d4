"""Settings for training a mapping."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from tasks.methods.profile import Profile
from tasks.protocols.names import ProtocolSource
from tasks.settings import Place, Settings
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
    features: Literal["aligned", "echoes", "complex"] = "aligned"
    """The network's input: echoes that follow a field map, echoes in fixed windows, or the paper's complex image."""
    refinement_steps: Annotated[int, Field(ge=0, le=1000)] = 0
    """Steps that fit the network's maps to each scan. Sixty take one to two seconds a slice."""
    pretrain: bool = False
    """Begin with masked pre-training. It is off because it was not better on lesions or on the real scan."""
    pretrain_share: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """The share of the budget that pre-training takes."""
    pretrain_data: Place | None = None
    """A simulated set whose maps are pre-trained on. Default: the training set."""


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
