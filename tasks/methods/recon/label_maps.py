"""Training crops that are painted from whole-head label maps, for more anatomy and contrast than a cohort has."""

from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
import torch
from scipy import ndimage

from infra.errors import InputError
from infra.storage import Location
from models.recon.painting import LABELS, paint_slab
from tasks.cohort.volumes import read_map
from tasks.trainer.crops import CROPS_PER_SLAB, Crops, Slab
from tasks.trainer.stream import Share, Stream

MAPS_IN_MEMORY = 32
CENTRE_SLICES = 6
PAINTINGS = 2**30
"""Each slab is painted from a random seed below this, so hardly any two are alike."""
WHITE_MATTER_AND_CORTEX = (2, 3, 41, 42)


def find_label_maps(folder: Location) -> tuple[tuple[Location, ...], tuple[Location, ...]]:
    """Return the label maps to train on and those to validate on, which are the last fifth by name."""
    maps = tuple(folder / path for path in sorted(folder.files()) if path.endswith((".nii", ".nii.gz")))
    if not maps:
        raise InputError(f"{folder} holds no label map (*.nii[.gz])")
    training = len(maps) - len(maps) // 5
    return maps[:training], maps[training:]


@lru_cache(MAPS_IN_MEMORY)
def read_labels(location: Location) -> np.ndarray:
    """Read a label map, cut to the head, with axes towards superior, right and anterior."""
    volume = read_map(location)[0].viewed_like(np.eye(4)[:, [2, 0, 1, 3]])
    if not np.allclose(volume.spacing, 1, atol=0.1):
        raise InputError(f"{location}: a label map needs voxels of 1 mm, not {volume.spacing.round(2)}; resample it")
    labels = np.where(volume.voxels < LABELS, volume.voxels, 0).astype(np.int16)
    if (volume.voxels % 1).any() or not np.isin(WHITE_MATTER_AND_CORTEX, labels[::2, ::2, ::2]).all():
        raise InputError(f"{location} is not a label map with FreeSurfer's numbers for white matter and cortex")
    return np.ascontiguousarray(labels[ndimage.find_objects((labels > 0).view(np.uint8))[0]])


def _painted_slab(label_maps: Sequence[Location], depth: int, number: int, piece: int) -> Slab:
    labels, rng = read_labels(label_maps[number]), np.random.default_rng([number, piece])
    images, spacing_mm = paint_slab(labels, CENTRE_SLICES + depth - 1, rng)
    brain = images[2, depth // 2 : depth // 2 + CENTRE_SLICES]
    return Slab(torch.from_numpy(images).half(), np.argwhere(brain >= brain.max())[::11], spacing_mm)


def painted_crops(label_maps: Sequence[Location], depth: int, share: Share) -> Crops:
    """Return the source of one worker's crops of `depth` slices."""
    paint = partial(_painted_slab, label_maps, depth)
    return Crops(Stream(paint, len(label_maps), share, CROPS_PER_SLAB, PAINTINGS), depth)
