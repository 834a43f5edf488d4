"""Settings of the evaluation."""

from typing import Annotated, Any

from pydantic import Field

from tasks.anatomy.settings import Ratio
from tasks.methods.mapping.settings import MappingSettings
from tasks.methods.recon.settings import Inputs, ReconNetwork, ReconSettings
from tasks.settings import Place, Settings, Several


class EvaluateSettings(Settings):
    lesions: Place | None = None
    """A folder of lesion masks on the T2w's grid, named sub-X[_ses-Y]_*lesion*.nii[.gz]. Default: the cohort."""
    cross_validate: bool = False
    """Train a model per fold, and score each on the subjects that it did not see."""
    folds: Annotated[int, Field(ge=2)] | None = None
    """Default: one per subject."""
    compare_inputs: Several[Inputs] = []
    """Further input settings, for the paper's first table."""
    compare_networks: Several[ReconNetwork] = []
    """Further networks, for its second."""
    compare_ratios: Several[Ratio] = []
    """Further ratios, for its second."""
    paper_tables: bool = False
    """Compare all that the paper does: each input setting, and the U-net at ratios 2, 4, 8 and 16."""


class FoldSettings(ReconSettings, MappingSettings):
    """The training flags of `evaluate`, before it is known which kind of model they are for."""

    network: str = "compact"  # type: ignore[assignment]
    """As for `train recon` or `train mapping`."""

    @classmethod
    def _completed(cls, given: dict[str, Any]) -> dict[str, Any]:
        return given
