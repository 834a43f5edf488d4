"""Full raw scans as training data: how they are kept in the work area, and the strips that are read of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from infra.arrays import Arrays
from infra.errors import InputError
from infra.storage import Location
from models.raw.coils import fine_maps
from tasks.anatomy.prepared import ExamDescription
from tasks.anatomy.requests import Preparation
from tasks.methods.raw.exam import open_exam
from tasks.methods.raw.jobs import RawJob
from tasks.trainer.phase import Batch, Batches
from tasks.trainer.stream import Share, Stream

STRIP_ROWS = 24
STRIP_VOXELS = 5120
"""A batch has about this many voxels for each example that it is meant to have, as a batch of patches does."""
STEPS_PER_SLICE = 2
SLICES_PER_EXAM = 64


def prepared_for_training(preparation: Preparation) -> tuple[ExamDescription, dict[str, np.ndarray]]:
    """Return the prepared exam of a full raw scan's image, with further arrays that hold its virtual coils."""
    with open_exam(RawJob(preparation.pair), preparation.settings) as exam:
        scan = exam.scan
        if not scan.is_full:
            raise InputError(f"{scan.location}: it skips lines, and training needs full scans; name it acq-fast")
        (description, arrays), indices = exam.prepared_arrays, range(len(scan))
        images = [
            scan.read(n).image.mixed(exam.coils(n).mixing / exam.level).coil_images(scan.phase.size) for n in indices
        ]
        own = {
            "coil_images": np.stack(images),
            "coarse_maps": np.stack([exam.coils(n).coarse.numpy() for n in indices]),
            "acquired": np.stack([np.isin(_frequencies(scan.phase.size), scan.lines(n)) for n in indices]),
            "noise": np.full((len(scan), 1, 1), 1 / exam.level, np.float32),
            "guide": np.zeros(exam.mask.shape, np.float32) if exam.t1 is None else exam.t1,
            "brain": exam.mask,
        }
        figures = description.figures.model_copy(update={"doubts": description.figures.doubts + exam.doubts})
        return description.model_copy(update={"figures": figures}), arrays | own


def _frequencies(size: int) -> np.ndarray:
    return np.arange(size) - size // 2


@dataclass(frozen=True)
class _Slice:
    images: tuple[Tensor, ...]
    """The coil images, the maps, the T1w and the brain mask, each with the readout as its last axis but one."""
    noise: Tensor
    acquired: np.ndarray
    brain_rows: np.ndarray


def _read_slice(exams: Sequence[Location], number: int, piece: int) -> _Slice:
    """Read one slice. Those where the brain is wide are read most often."""
    exam = Arrays(exams[number])
    brain = exam.read("brain")
    areas = brain.sum((1, 2)).cumsum()
    index = int(np.searchsorted(areas, (piece + 0.5) / SLICES_PER_EXAM * areas[-1]))
    images, coarse, guide, noise = (
        torch.from_numpy(exam.read(name, index)) for name in ("coil_images", "coarse_maps", "guide", "noise")
    )
    planes = images, fine_maps(coarse, guide.shape), guide, torch.from_numpy(brain[index]).float()
    acquired = _frequencies(guide.shape[1])[exam.read("acquired", index)]
    return _Slice(planes, noise, acquired, np.nonzero(brain[index])[0][::7])


def _strips(slices: Stream[_Slice], batch: int, step: int, rng: np.random.Generator) -> Batch:
    (chosen,) = slices.parts(step)
    rows, size = chosen.images[0].shape[-2:]
    height = min(STRIP_ROWS, rows)
    middles = rng.choice(chosen.brain_rows, max(1, batch * STRIP_VOXELS // (height * size)))
    starts = (middles - height // 2).clip(0, rows - height)
    strips = [torch.stack([each[..., start : start + height, :] for start in starts]) for each in chosen.images]
    return *strips, chosen.noise.expand(len(starts), 1, 1).clone(), chosen.acquired


def raw_strips(exams: Sequence[Location], share: Share) -> Batches:
    """Return batches of strips that span the phase axis. Those of one batch come from one slice."""
    slices = Stream(partial(_read_slice, exams), len(exams), replace(share, batch=1), STEPS_PER_SLICE, SLICES_PER_EXAM)
    return partial(_strips, slices, share.batch)
