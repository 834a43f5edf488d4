"""Applying a model to one scan. The inference stage and the Python calls both go through here."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from infra.errors import InputError
from tasks.cohort.scans import Exam, Scan
from tasks.methods.bundle import Bundle
from tasks.methods.method import Result
from tasks.runner.items import Rejection

if TYPE_CHECKING:
    from tasks.anatomy.prepared import PreparedExam


def apply_model(bundle: Bundle[Any], job: Any, prepared: Sequence["PreparedExam"]) -> Result:
    """Return a method's result, marked with its model and with that model's own doubts."""
    result = bundle.method.apply(bundle, job, prepared)
    if not all(np.isfinite(each.image.dataobj).all() for each in result.images.values()):
        raise InputError(f"the model {bundle.label} gave values that are not finite")
    images = {
        name: replace(each, metadata={**each.metadata, **bundle.provenance}) for name, each in result.images.items()
    }
    return replace(result, images=images, judgement=result.judgement + bundle.judgement)


def apply_to_scans(bundle: Bundle[Any], scans: Sequence[Scan], settings: Any) -> Result:
    """Return the result of one exam without storing anything. `settings` are those of `infer`."""
    from tasks.anatomy.prepared import PreparedExam

    (entry,) = bundle.method.find_scans([Exam(scans[0].entities["sub"], scans=list(scans))], bundle, settings)
    if isinstance(entry, Rejection):
        raise InputError(entry.reason)
    return apply_model(bundle, entry.job, [PreparedExam.in_memory(*need.job.carry_out()) for need in entry.needs])
