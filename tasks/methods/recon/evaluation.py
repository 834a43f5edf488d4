"""Scores of a reconstruction bundle against full scans: of the fast scans beside them, or else of their own lines."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np

from infra.errors import InputError
from infra.records import digest
from infra.storage import Location, locate
from models.metrics import image_scores, robust_peak
from models.networks.spec import RECON_NETWORKS
from models.recon.lesions import measure_lesions
from tasks.anatomy.prepared import PreparedExam
from tasks.anatomy.requests import FullExams, Preparation, Wanted, after_preparing, preparations
from tasks.cohort.scans import Exam
from tasks.cohort.volumes import read_anatomy
from tasks.format_1.trainings import exam_key
from tasks.methods.bundle import Bundle
from tasks.methods.method import Entries, ScoreRows, Scores
from tasks.methods.recon.card import ReconCard
from tasks.methods.recon.inference import Reconstruction
from tasks.methods.recon.result import reconstructed, require_ratio
from tasks.methods.recon.settings import ReconEvaluation
from tasks.methods.recon.tables import LEAST_KEPT, LESION, SMALL_LESION_MM3
from tasks.quality import Figures, Judgement, Limit
from tasks.runner.items import Item, Rejection, Selection

_LESIONS = re.compile(r"(?:.*/)?(sub-[^_/]+(?:_ses-[^_/]+)?)_[^/]*(?i:lesion)[^/]*\.nii(?:\.gz)?")
STRIPPED_FLOOR = 0.02
"""In a stripped image, the brain is whatever is brighter than this share of the peak."""


class ScoreFigures(Figures):
    """A reconstruction against its full scan, in `evaluate`."""

    gain_db: Annotated[float, Limit("the result gains little over zero-filling", 5, 1)]
    """The PSNR in the brain is this much higher than that of zero-filling."""
    least_lesion_contrast: Annotated[
        float | None,
        Limit(f"a lesion over {SMALL_LESION_MM3} mm³ has all but vanished; see lesions-recon.tsv", 0.8, LEAST_KEPT),
    ] = None
    """Each such lesion keeps at least this share of its contrast in the full scan."""


@dataclass(frozen=True)
class Case:
    preparation: Preparation
    lesions: list[Location]
    subject_key: str


def subject_key(selection: Selection, subject: str) -> str:
    """Return the digest by which a card knows a training subject within its cohort."""
    return digest(selection.name, subject)


def _lesion_masks(root: Location) -> dict[str, dict[Location, str]]:
    """Return the masks with their identities, by the name of their exam."""
    found: dict[str, dict[Location, str]] = defaultdict(dict)
    for path, identity in sorted(root.files(lambda folder: "/." not in f"/{folder}" and ".zarr" not in folder).items()):
        if match := _LESIONS.fullmatch(path):
            found[match[1]][root / path] = identity
    return found


def test_cases(data: FullExams, bundle: Bundle[ReconCard], options: ReconEvaluation) -> Entries:
    """Return the cohort's exams with their lesion masks. With a given ratio, real fast scans are passed over."""
    (selection,) = data.selections
    masks = _lesion_masks(locate(options.lesions) if options.lesions else selection.cohort.root)
    if options.lesions and not masks:
        raise InputError(f"{options.lesions} holds no sub-*_*lesion*.nii[.gz]")
    chosen = data.preprocess.model_dump(include={"ratio", "prefer"}, exclude_unset=True)
    require_ratio(bundle, chosen.get("ratio"))
    settings = bundle.card.preprocess.model_copy(update=chosen)
    entries: list[Item[Any] | Rejection] = []
    wanted: Wanted = "full" if "ratio" in chosen or settings.recipe == "paper" else "with truth"
    for entry in after_preparing(preparations(selection.cohort.exams, settings, wanted)):
        if isinstance(entry, Item):
            own = masks.get(Exam(entry.subject, entry.session).name, {})
            case: Any = Case(entry.job, list(own), subject_key(selection, entry.subject))
            entry = replace(entry, job=case, files=own, format_1_key="")
        entries.append(entry)
    return entries


def _lesions(case: Case, exam: PreparedExam) -> np.ndarray:
    from tasks.anatomy.masks import mask_on_exam  # It loads numba, which listing the cases must not wait for.

    if len(case.lesions) > 1:
        raise InputError(f"several lesion masks for one exam: {', '.join(map(str, case.lesions))}; give --lesions")
    return mask_on_exam(case.lesions[0], exam) if case.lesions else np.zeros(exam.description.shape, bool)


def _truth(case: Case, exam: PreparedExam) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the full scan on the exam's grid, in the units of the fast scan, and the regions to score."""
    preparation = case.preparation
    if preparation.full or preparation.settings.recipe == "paper":
        truth = exam.read("t2") * exam.read("gain")
    else:  # The prepared T2w is denoised, which would flatter the scores.
        truth = read_anatomy(preparation.pair.t2.location)[0].arranged_like(exam.grid.affine).voxels
    brain = truth > STRIPPED_FLOOR * robust_peak(truth) if exam.stripped else exam.read("mask")
    whole = truth > 0 if preparation.full else np.ones_like(brain)
    return truth, {"brain": brain & whole, "whole": whole, "lesions": _lesions(case, exam) & whole}


def _is_trained_on(card: ReconCard, case: Case, exam: PreparedExam) -> bool:
    return (
        not set(card.training.scan_fingerprints).isdisjoint(exam.description.fingerprints)
        or case.subject_key in card.training.subject_keys
        or exam_key(case.preparation.full or case.preparation.pair.t2) in card.training.exam_keys
    )


def _lesion_rows(
    result: Reconstruction, truth: np.ndarray, regions: dict[str, np.ndarray], exam: PreparedExam
) -> ScoreRows:
    """Return a row for each lesion, with its place in RAS millimetres and the share of its contrast in each image."""
    images = {"kept": result.image, "kept_zero_filled": result.zero_filled}
    return [
        {"region": LESION, "volume_mm3": lesion.volume_mm3, "contrast": lesion.contrast}
        | dict(zip(("x_mm", "y_mm", "z_mm"), (exam.grid.affine @ [*lesion.centre, 1]).round(1).tolist(), strict=False))
        | lesion.kept
        for lesion in measure_lesions(images, truth, regions["lesions"], regions["brain"], exam.grid.spacing)
    ]


def score_exam(bundle: Bundle[ReconCard], case: Case, exam: PreparedExam) -> Scores:
    from tasks.pictures.exam import exam_sheet

    card, source = bundle.card, case.preparation.pair.t2
    result = reconstructed(bundle, case.preparation, exam)
    truth, regions = _truth(case, exam)
    acquisition = exam.description.acquisition
    images = {"network": result.image, "zero-filled": result.zero_filled}
    scores = {method: image_scores(image, truth, regions) for method, image in images.items()}
    if result.half_width is not None:
        covered = np.abs(result.image - truth) <= result.half_width
        for region in scores["network"].keys() - {"whole"}:
            scores["network"][region]["coverage"] = float(covered[regions[region]].mean())
    common = {
        "scan": source.stem(),
        "subject": source.entities["sub"],
        "trained_on": _is_trained_on(card, case, exam),
        "network": next((name for name, spec in RECON_NETWORKS.items() if spec == card.network), card.network.kind),
        "inputs": card.inputs,
        "ratio": case.preparation.settings.ratio if acquisition.retrospective else round(acquisition.ratio),
        "fast_scan": "retrospective" if acquisition.retrospective else "acquired",
    }
    rows = [
        common | {"method": method, "region": region} | scores[method][region]
        for region in scores["network"]
        for method in scores
    ]
    lesions: ScoreRows = [common | row for row in _lesion_rows(result, truth, regions, exam)]
    figures = ScoreFigures(
        gain_db=scores["network"]["brain"]["psnr_db"] - scores["zero-filled"]["brain"]["psnr_db"],
        least_lesion_contrast=min(
            (row["kept"] for row in lesions if "kept" in row and row["volume_mm3"] > SMALL_LESION_MM3),
            default=None,
        ),
    )
    picture = exam_sheet(exam, {"Zero-filled": result.zero_filled, "Result": result.image}, truth, result.half_width)
    judgements = [each.judge(source.location) for each in (exam.figures, result.figures, figures)]
    return Scores(rows + lesions, picture, sum(judgements, Judgement()))
