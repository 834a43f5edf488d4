"""Training crops that are painted from whole-head label maps, for more anatomy and contrast than a cohort has."""

from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
import torch

from infra.storage import Location
from models.recon.painting import paint_slab
from tasks.cohort.label_maps import list_label_maps, read_labels
from tasks.trainer.crops import CROPS_PER_SLAB, Crops, Slab
from tasks.trainer.stream import Share, Stream

MAPS_IN_MEMORY = 32
CENTRE_SLICES = 6
PAINTINGS = 2**30
"""Each slab is painted from a random seed below this, so hardly any two are alike."""


def find_label_maps(folder: Location) -> tuple[tuple[Location, ...], tuple[Location, ...]]:
    """Return the label maps to train on and those to validate on, which are the last fifth by name."""
    maps = tuple(list_label_maps(folder))
    training = len(maps) - len(maps) // 5
    return maps[:training], maps[training:]


_kept_labels = lru_cache(MAPS_IN_MEMORY)(read_labels)


def _painted_slab(label_maps: Sequence[Location], depth: int, number: int, piece: int) -> Slab:
    labels, rng = _kept_labels(label_maps[number]), np.random.default_rng([number, piece])
    images, spacing_mm = paint_slab(labels, CENTRE_SLICES + depth - 1, rng)
    brain = images[2, depth // 2 : depth // 2 + CENTRE_SLICES]
    return Slab(torch.from_numpy(images).half(), np.argwhere(brain >= brain.max())[::11], spacing_mm)


def painted_crops(label_maps: Sequence[Location], depth: int, share: Share) -> Crops:
    """Return the source of one worker's crops of `depth` slices."""
    paint = partial(_painted_slab, label_maps, depth)
    return Crops(Stream(paint, len(label_maps), share, CROPS_PER_SLAB, PAINTINGS), depth)
