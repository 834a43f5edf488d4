"""The reconstruction of one raw scan, as `infer` and `evaluate` make it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from models.raw.cascade import RawCascade
from models.raw.coils import MAX_VIRTUAL_COILS
from models.raw.lines import central_gap
from models.raw.reconstruction import SliceResult
from tasks.derivatives import ResultImage
from tasks.methods.bundle import Bundle
from tasks.methods.method import Result
from tasks.methods.raw.card import ENDINGS, RawCard
from tasks.methods.raw.exam import RawExam, open_exam
from tasks.methods.raw.jobs import RawJob
from tasks.methods.raw.quality import ResultFigures, SamplingFigures
from tasks.pictures.exam import exam_sheet
from tasks.quality import Judgement

NORMAL_90 = 1.645
"""A normal variable lies within this many standard deviations of its mean nine times in ten."""
SLICES_THAT_COUNT = 0.1
"""A slice with less than this share of the strongest one's energy is mostly noise, so its residual is not judged."""


@dataclass(frozen=True)
class Reconstruction:
    image: np.ndarray
    half_width: np.ndarray
    residual: np.ndarray
    figures: ResultFigures


def sampling_figures(exam: RawExam) -> SamplingFigures:
    skipped = max(central_gap(exam.lines(index), 1) for index in range(len(exam.scan))) - 1
    return SamplingFigures(
        ratio=exam.sampling["ratio"], gap_per_coil=(skipped + 0.5) / min(exam.scan.coils, MAX_VIRTUAL_COILS)
    )


def stacked(exam: RawExam, slices: Sequence[SliceResult]) -> Reconstruction:
    image, half_width, residual = (
        np.stack([getattr(each, name) for each in slices]) for name in ("image", "half_width", "residual")
    )
    energy, unexplained = np.array([(each.energy, each.unexplained) for each in slices]).T
    counted = energy >= SLICES_THAT_COUNT * energy.max()
    figures = ResultFigures(
        unexplained_share=float(np.sqrt(unexplained[counted] / energy[counted]).max()),
        signal_to_noise=exam.level,
        relative_uncertainty=float(np.median(half_width[exam.mask]) / (np.median(image[exam.mask]) or 1)),
    )
    return Reconstruction(image, half_width, residual, figures)


@torch.inference_mode()
def reconstruct(model: RawCascade, exam: RawExam) -> Reconstruction:
    guides = [None] * len(exam.scan) if exam.t1 is None else exam.t1
    return stacked(exam, [exam.problem(n, model.device).reconstruct(model, t1) for n, t1 in enumerate(guides)])


def _combined(exam: RawExam) -> Reconstruction:
    """Return the root sum of squares of a full scan. It fits its lines exactly, and only its noise is uncertain."""
    image, deviation = (
        exam.root_sum_of_squares(),
        float(np.sqrt(np.trace(exam.noise_covariance).real / exam.scan.coils)),
    )
    half_width, inside = NORMAL_90 * deviation / 2**0.5, image[exam.mask]
    figures = ResultFigures(
        unexplained_share=0,
        signal_to_noise=float(np.percentile(inside, 99) / deviation),
        relative_uncertainty=float(half_width / (np.median(inside) or 1)),
    )
    return Reconstruction(image, np.full_like(image, half_width), np.zeros_like(image), figures)


def judged(exam: RawExam, figures: ResultFigures) -> Judgement:
    source = exam.scan.location
    own = sampling_figures(exam).judge(source) + figures.judge(source)
    return exam.prepared.figures.judge(source) + own + Judgement(doubts=exam.doubts)


def picture(exam: RawExam, images: dict[str, np.ndarray], truth: np.ndarray | None, half_width: np.ndarray) -> bytes:
    arranged = {name: exam.to_prepared(image) for name, image in images.items()}
    truth = None if truth is None else exam.to_prepared(truth)
    return exam_sheet(exam.prepared, arranged, truth, exam.to_prepared(half_width))


def reconstruct_scan(bundle: Bundle[RawCard], job: RawJob) -> Result:
    with open_exam(job, bundle.card.preprocess) as exam:
        sampling = sampling_figures(exam)
        sampling.judge(exam.scan.location)  # Too few lines are refused before any work.
        is_guided, shown = exam.t1 is not None and not exam.needs_no_network, {}
        if exam.needs_no_network:
            made = _combined(exam)
        else:
            shown["Linear"] = exam.first_result
            with bundle.model() as model:
                made = reconstruct(model, exam)
        truth = exam.root_sum_of_squares(whole=True) if job.undersampling else None
        metadata = exam.scan.sequence | {
            "SkullStripped": False,
            "Retrospective": bool(job.undersampling),
            "Reconstruction": "root sum of squares" if exam.needs_no_network else "network",
            "GuidedByT1w": is_guided,
            "PhaseEncodingAxis": "j",
            "Sampling": exam.sampling | {"coils": exam.scan.coils},
            "Quality": exam.prepared.figures.for_sidecar() | sampling.for_sidecar() | made.figures.for_sidecar(),
        }
        volumes = made.image, made.half_width, made.residual
        return Result(
            {name: ResultImage(exam.image(each), metadata) for name, each in zip(ENDINGS, volumes, strict=True)},
            judged(exam, made.figures),
            partial(picture, exam, shown | {"Result": made.image}, truth, made.half_width),
        )
