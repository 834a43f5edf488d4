"""Plain crops of prepared exams, read from zarr a slab of slices at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from infra.arrays import Arrays
from infra.storage import Location
from tasks.trainer.stream import Share, Stream

CENTRE_SLICES = 8
"""A slab holds this many slices that crops can be centred on, and the neighbours that those crops need."""
SLABS_PER_EXAM = 32
PROBED_SLICES = 8
CROPS_PER_SLAB = 64


@dataclass(frozen=True)
class Slab:
    """Consecutive slices of one exam. Beyond the ends of the exam, its outermost slices are repeated."""

    images: Tensor
    """The T1w, the T2w and the mask in half precision, of shape (3, slices, readout, phase). The brain is near one."""
    centres: np.ndarray
    """Some voxels of the brain, as rows of (first slice of the window around it, readout, phase)."""
    spacing_mm: np.ndarray


def _slice_at_quantile(exam: Arrays, quantile: float) -> int:
    """Find the slice below which about this share of the brain lies, from a few slices of the mask."""
    count = exam.array("mask").shape[0]
    stride = max(1, count // PROBED_SLICES)
    areas = np.count_nonzero(exam.read("mask", slice(stride // 2, None, stride)), (1, 2))
    profile = np.interp(np.arange(count), np.arange(stride // 2, count, stride), areas)
    return int(np.searchsorted(np.cumsum(profile), quantile * profile.sum()))


def read_slab(exams: Sequence[Location], depth: int, number: int, piece: int) -> Slab:
    """Read one of the slabs of an exam, for crops of `depth` slices. They lie closest where the brain is widest."""
    exam = Arrays(exams[number])
    count = exam.array("mask").shape[0]

    def mask_around(middle: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        first = max(0, min(middle - CENTRE_SLICES // 2, count - CENTRE_SLICES))
        centres = min(CENTRE_SLICES, count)
        slices = (first - depth // 2 + np.arange(centres + depth - 1)).clip(0, count - 1)
        mask = exam.read("mask", slice(slices[0], slices[-1] + 1))[slices - slices[0]]
        return slices, mask, np.flatnonzero(mask[depth // 2 : depth // 2 + centres])

    slices, mask, brain = mask_around(_slice_at_quantile(exam, (piece + 0.5) / SLABS_PER_EXAM))
    if not len(brain):  # The probed slices were too far apart to place so small a brain.
        slices, mask, brain = mask_around(int(exam.read("mask").sum((1, 2)).argmax()))
    images = torch.empty((3, *mask.shape), dtype=torch.float16)
    brightness = exam.attributes["levels"]
    for image, name, level in ((images[0], "t1", brightness["t1"]), (images[1], "t2", brightness["fast"])):
        stored = torch.from_numpy(exam.read(name, slice(slices[0], slices[-1] + 1))).div_(level)
        image[:] = stored.half()[slices - slices[0]]
    images[2] = torch.from_numpy(mask)
    spacing_mm = np.linalg.norm(np.array(exam.attributes["affine"])[:3, :3], axis=0)
    return Slab(images, np.column_stack(np.unravel_index(brain[::11], mask.shape)), spacing_mm)


class Crops:
    """Makes the batches of one worker from windows of `depth` consecutive slices, without any augmentation."""

    def __init__(self, slabs: Stream[Slab], depth: int) -> None:
        self._slabs, self._depth = slabs, depth

    def around_brain_voxels(
        self, step: int, rng: np.random.Generator, size: tuple[int, int]
    ) -> tuple[Tensor, np.ndarray]:
        """Cut crops that have a random voxel of the brain at their index size // 2, and zeros beyond the image.

        The result is the T1w, T2w and mask in half precision, of shape (batch, 3, depth, *size), and each crop's
        voxel size in mm, of shape (batch, 3).
        """
        slabs = self._slabs.parts(step)
        crops = torch.zeros((len(slabs), 3, self._depth, *size), dtype=torch.float16)
        for crop, slab in zip(crops, slabs, strict=True):
            first, *centre = slab.centres[rng.integers(len(slab.centres))].tolist()
            _paste(slab.images[:, first : first + self._depth], centre, crop)
        return crops, np.array([slab.spacing_mm for slab in slabs], np.float32)

    def whole_slices(self, step: int, rng: np.random.Generator) -> tuple[Tensor]:
        """Give whole slices that cut the brain, as T1w, T2w and mask of shape (batch, 3, depth, readout, phase).

        Smaller slices are padded with zeros around their centre, to the largest size in the batch.
        """
        slabs = self._slabs.parts(step)
        size = np.max([slab.images.shape[-2:] for slab in slabs], 0)
        windows = torch.zeros((len(slabs), 3, self._depth, *size), dtype=torch.float16)
        for window, slab in zip(windows, slabs, strict=True):
            first = rng.choice(np.unique(slab.centres[:, 0]))
            _paste(slab.images[:, first : first + self._depth], [n // 2 for n in slab.images.shape[-2:]], window)
        return (windows,)


class ExamCrops(Crops):
    """The crops of prepared exams."""

    def __init__(self, exams: Sequence[Location], depth: int, share: Share) -> None:
        read = partial(read_slab, exams, depth)
        super().__init__(Stream(read, len(exams), share, CROPS_PER_SLAB, SLABS_PER_EXAM), depth)


def _paste(images: Tensor, centre: Sequence[int], crop: Tensor) -> None:
    """Copy what fits of the images into the crop, with the voxel at `centre` in the crop's middle."""
    source, target = [], []
    for middle, available, wanted in zip(centre, images.shape[-2:], crop.shape[-2:], strict=True):
        corner = middle - wanted // 2
        start, stop = max(0, corner), min(available, corner + wanted)
        source.append(slice(start, stop))
        target.append(slice(start - corner, stop - corner))
    crop[..., target[0], target[1]] = images[..., source[0], source[1]]
