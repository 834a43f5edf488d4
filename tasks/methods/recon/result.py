"""The reconstruction of one prepared exam, as `infer`, `evaluate` and the Python call all make it."""

from functools import partial

from infra.errors import InputError
from tasks.anatomy.acquisition import RATIO_TOLERANCE
from tasks.anatomy.prepared import PreparedExam
from tasks.anatomy.requests import Preparation
from tasks.derivatives import ResultImage
from tasks.methods.bundle import Bundle
from tasks.methods.method import Result
from tasks.methods.recon.card import ReconCard
from tasks.methods.recon.inference import Reconstruction, reconstruct_exam

RESULT = "desc-recon_T2w"
UNCERTAINTY = "desc-uncertainty_T2w"


def require_ratio(bundle: Bundle[ReconCard], ratio: float | None) -> None:
    """Refuse, before any scan is read, to under-sample at a ratio that the model was not trained for."""
    (least, greatest), slack = bundle.card.ratios, 1 if bundle.card.is_cascade else RATIO_TOLERANCE
    if ratio and not least / slack <= ratio <= greatest * slack:
        raise InputError(f"{bundle.location} is for {bundle.card.sampling_in_words}, and not for a ratio of {ratio:g}")


def _require_sampling(card: ReconCard, exam: PreparedExam, job: Preparation) -> None:
    """Refuse a scan that is unlike the training data. On an interpolated grid, the ratio of its voxels may fit too."""
    acquisition = exam.description.acquisition
    on_its_grid = acquisition.model_copy(update={"full_lines": exam.sampling.shape[1]})
    fits = any(each.ratio_within(*card.ratios) for each in (acquisition, on_its_grid))
    if not fits or acquisition.is_box != card.preprocess.box:
        raise InputError(
            f"{job.pair.t2.location} holds {acquisition.lines} of {acquisition.full_lines} lines"
            f"{', in a central box' * acquisition.is_box}, and the model is for {card.sampling_in_words}"
        )


def reconstructed(bundle: Bundle[ReconCard], job: Preparation, exam: PreparedExam) -> Reconstruction:
    """Reconstruct an exam, unless it was sampled otherwise than the model's training data."""
    card = bundle.card
    _require_sampling(card, exam, job)
    with bundle.model() as model:
        return reconstruct_exam(model, exam, card.keeps_band and card.preprocess.recipe == "default")


def reconstruct_scan(bundle: Bundle[ReconCard], job: Preparation, exam: PreparedExam) -> Result:
    from tasks.pictures.exam import exam_sheet

    result, source = reconstructed(bundle, job, exam), job.pair.t2.location
    metadata = {
        "SkullStripped": exam.stripped,
        **exam.description.acquisition.for_sidecar(),
        "Settings": job.settings.model_dump(mode="json", exclude={"prefer"}),
        "Quality": exam.figures.for_sidecar() | result.figures.for_sidecar(),
    }
    images = {RESULT: ResultImage(exam.image(result.image), metadata)}
    if result.half_width is not None:
        meaning = {"Description": "Half the width of the interval that holds a full scan's value nine times in ten."}
        images[UNCERTAINTY] = ResultImage(exam.image(result.half_width), meaning | metadata)
    truth = None if job.pair.is_fast else exam.read("t2") * exam.read("gain")
    return Result(
        images,
        exam.figures.judge(source) + result.figures.judge(source),
        partial(exam_sheet, exam, {"Fast T2w": result.zero_filled, "Result": result.image}, truth, result.half_width),
    )
