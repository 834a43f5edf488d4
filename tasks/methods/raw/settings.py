"""Settings of the reconstruction from raw k-space."""

from typing import Annotated

from pydantic import Field

from models.raw.patterns import Pattern
from tasks.methods.profile import Profile
from tasks.settings import Place, Settings, Several
from tasks.trainer.settings import TrainSettings


class RawSettings(TrainSettings):
    label_maps: Place | None = None
    """A folder of whole-head label maps at 1 mm with FreeSurfer's numbers, to paint further anatomy from."""
    caution: Annotated[float, Field(ge=0, le=1000)] = 10
    """The weight of the loss against copying spots that only the T1w shows."""
    validation_subjects: Annotated[int, Field(ge=0)] | None = None
    """How many subjects choose the checkpoint and calibrate the intervals. Default: a tenth, from five subjects on."""


class RawInference(Settings):
    """`retrospective` and `ratio`, which `recon` declares, apply to raw scans too."""


class RawEvaluation(Settings):
    lines: Annotated[Several[Pattern], Field(min_length=1)] = ["spread"]
    """For a model of raw k-space, the patterns of lines to score: spread, centre, regular or integrated."""


PROFILE = Profile(
    trains_on="cohort",
    help="Train the reconstruction of T2w from raw k-space, on full raw scans or on images with simulated coils.\n\n"
    "Example: quickmri train raw my-model --cohort /data/study --minutes 120",
    training=RawSettings,
    inference=RawInference,
    evaluation=RawEvaluation,
)
