"""Settings for training a reconstruction."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from tasks.anatomy.settings import Ratio
from tasks.methods.profile import Profile
from tasks.settings import Place, Settings, Several
from tasks.trainer.settings import PAPER_OPTIMISER, TrainSettings

ReconNetwork = Literal["cascade", "compact", "dense-unet", "dense-unet-small", "unet"]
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

    network: ReconNetwork | None = None
    """'cascade' takes any ratio from 2 to 12 and gives an uncertainty image; the others take one ratio. 'dense-unet'
    has the paper's size. Default: 'cascade', or 'compact' with settings that the cascade does not take."""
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
    label_maps: Place | None = None
    """A folder of whole-head label maps at 1 mm, with FreeSurfer's numbers. A third of the patches is painted from
    them, for more anatomy and contrast. The last fifth of the maps is held out for validation."""

    @model_validator(mode="after")
    def _painting_is_augmentation(self) -> Self:
        if self.label_maps and not self.augment:
            raise ValueError("label_maps needs augment")
        return self


class ReconInference(Settings):
    retrospective: bool = False
    """Under-sample each full T2w and reconstruct that, to try a model without fast scans."""
    ratio: Ratio | None = None
    """With --retrospective, keep one line in this many. Default: the model's own, which is 8 for t2-8x."""
    allow_missing_t1: bool = False
    """Reconstruct from the fast scan alone where there is no T1w."""

    @model_validator(mode="after")
    def _ratio_is_retrospective(self) -> Self:
        if self.ratio and not self.retrospective:
            raise ValueError("ratio goes with retrospective; a fast scan's own ratio is measured")
        return self


class ReconEvaluation(Settings):
    lesions: Place | None = None
    """A folder of lesion masks on the T2w's grid, named sub-X[_ses-Y]_*lesion*.nii[.gz]. Default: the cohort."""
    compare_inputs: Several[Inputs] = []
    """Further input settings, for the paper's first table."""
    compare_networks: Several[ReconNetwork] = []
    """Further networks, for its second."""
    compare_ratios: Several[Ratio] = []
    """Further ratios, for its second."""
    paper_tables: bool = False
    """Compare all that the paper does: each input setting, and the U-net at ratios 2, 4, 8 and 16."""

    @model_validator(mode="after")
    def _comparisons_are_cross_validated(self) -> Self:
        compares = self.compare_inputs or self.compare_networks or self.compare_ratios or self.paper_tables
        if compares and not getattr(self, "cross_validate", False):
            raise ValueError("comparisons need cross_validate")
        return self


PROFILE = Profile(
    trains_on="cohort",
    help="Train the reconstruction of T2w from T1w and a fast scan.\n\n"
    "Example: quickmri train recon my-model --cohort /data/study --minutes 30",
    training=ReconSettings,
    inference=ReconInference,
    evaluation=ReconEvaluation,
)
