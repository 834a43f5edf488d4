"""The settings of `infer` and `evaluate`: those that all methods share, with those that each method adds."""

from typing import Annotated

from pydantic import Field

from tasks.methods.registry import NAMES, profile_of
from tasks.settings import Settings, Several

_PROFILES = [profile_of(name) for name in NAMES]


class _AnyInference(Settings):
    overwrite: bool = False
    """Replace the results of another model, another cohort or an earlier release. Others of that model go to stale/."""
    prefer: Several[str] = []
    """Entities, such as acq-mprage or run-2, that choose among several scans of one kind."""


class _AnyEvaluation(Settings):
    cross_validate: bool = False
    """Train a model per fold, and score each on the subjects that it did not see."""
    folds: Annotated[int, Field(ge=2)] | None = None
    """The number of folds. Default: one per subject."""
    overwrite: bool = False
    """Replace folds that were trained with other settings, and this model's scores on other data."""


class InferSettings(*(each.inference for each in _PROFILES), _AnyInference):  # type: ignore[misc]
    pass


class EvaluateSettings(*(each.evaluation for each in _PROFILES if each.evaluation), _AnyEvaluation):  # type: ignore[misc]
    pass
