"""The reconstruction of one prepared exam, as `infer`, `evaluate` and the Python call all make it."""

from functools import partial

import numpy as np

from infra.errors import InputError
from models.recon.sampling import central_band
from tasks.anatomy.prepared import PreparedExam
from tasks.anatomy.requests import Preparation
from tasks.derivatives import ResultImage
from tasks.methods.bundle import Bundle
from tasks.methods.method import Result
from tasks.methods.recon.card import ReconCard

RATIO_TOLERANCE = 1.25
RESULT = "desc-recon_T2w"


def _require_sampling(card: ReconCard, exam: PreparedExam, job: Preparation) -> None:
    settings, shape = card.preprocess, exam.grid.voxels.shape[1:]
    for held, size, wanted in zip(exam.band, shape, central_band(shape, settings.ratio, settings.box), strict=True):
        if abs(held - wanted) > 2 and max(held / wanted, wanted / held) > RATIO_TOLERANCE:
            kind = "a central box" if settings.box else "central lines"
            raise InputError(
                f"{job.pair.t2.location} holds {held} of {size} lines, "
                f"and the model is for 1/{settings.ratio:g} of k-space as {kind}"
            )


def reconstructed(bundle: Bundle[ReconCard], job: Preparation, exam: PreparedExam) -> tuple[np.ndarray, np.ndarray]:
    """Return the result and the zero-filled scan, both in the scan's own units."""
    from models.recon.volumes import keep_measured_band, reconstruct

    _require_sampling(bundle.card, exam, job)
    t1, fast = exam.levelled("t1"), exam.levelled("fast")
    with bundle.model() as model:
        result = reconstruct(model, t1, fast, exam.band)
    gain = exam.read("gain") * exam.level("fast")
    result *= gain
    fast *= gain
    if bundle.card.keeps_band and bundle.card.preprocess.recipe == "default":
        keep_measured_band(result, fast, exam.band)
    return np.maximum(result, 0, out=result), fast


def reconstruct_scan(bundle: Bundle[ReconCard], job: Preparation, exam: PreparedExam) -> Result:
    from tasks.pictures.exam import exam_sheet

    result, fast = reconstructed(bundle, job, exam)
    metadata = {
        "SkullStripped": exam.stripped,
        "Retrospective": not job.pair.is_fast,
        "AcquisitionMatrixPE": exam.band[1],
        "Settings": job.settings.model_dump(mode="json", exclude={"prefer"}),
        "Quality": exam.figures.for_sidecar(),
    }
    truth = None if job.pair.is_fast else exam.read("t2") * exam.read("gain")
    return Result(
        {RESULT: ResultImage(exam.image(result), metadata)},
        exam.figures.judge(job.pair.t2.location),
        partial(exam_sheet, exam, {"Fast T2w": fast, "Result": result}, truth),
    )
