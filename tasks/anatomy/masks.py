"""Masks that users bring: of the brain, or of lesions."""

import numpy as np

from infra.errors import InputError
from infra.storage import Location
from tasks.anatomy.grids import mask_on, moved
from tasks.anatomy.prepared import PreparedExam
from tasks.cohort.volumes import Volume, read_map

MOST_CLASSES = 16
"""A mask with so few whole values labels tissues or lesions, whatever the share of each."""


def _threshold(values: np.ndarray) -> float:
    """Return the value above which a voxel is inside, given all positive values.

    A mask that was resampled or smoothed ends where it falls to half of its plateau. A map of labels, or a stripped
    image, has no plateau at its highest value, and all that is not zero belongs to it.
    """
    level, is_whole = float(values.max()), not (values % 1).any()
    if is_whole and len(np.unique(values)) <= MOST_CLASSES:
        return 0
    upper = values[values > level / 2]
    has_plateau = np.median(upper) > 0.7 * level and len(upper) > 0.1 * len(values)
    return level / 2 if level < 1.5 or (has_plateau and np.mean(upper > 0.97 * level) > 0.3) else 0


def read_mask(location: Location) -> Volume:
    """Read a binary, soft or labelled mask as booleans, in the order that its file stores."""
    volume = read_map(location)[0]
    return volume.with_voxels(volume.voxels > _threshold(volume.voxels[volume.voxels > 0]))


def mask_on_exam(location: Location, exam: PreparedExam) -> np.ndarray:
    """Read a mask that was drawn on an exam's full T2w, and return it on the exam's grid."""
    mask = read_mask(location)
    if (motion := exam.description.full_to_fast) is not None:
        return mask_on(moved(mask, np.array(motion)), exam.grid)
    if not (arranged := mask.arranged_like(exam.grid.affine)).shares_grid(exam.grid):
        raise InputError(f"{location} is not on the grid of its T2w")
    return arranged.voxels
