"""Brain masks, by deepbet (Fisch et al. 2024)."""

from copy import copy
from functools import cache
from typing import Any

import numpy as np
from scipy import ndimage

from infra.errors import InputError
from infra.storage import Location
from tasks.cohort.volumes import Volume, foreground

MAX_LITRES = 2.4
MIN_SHARE_OF_HEAD = 0.15
STRIPPED_SHARE = 0.8
"""An image is already stripped when the brain fills this much of what is not zero."""


@cache
def _extractor() -> Any:
    from deepbet import BrainExtraction

    return BrainExtraction(no_gpu=True)


def filled(mask: np.ndarray) -> np.ndarray:
    """Fill the holes in each slice of a mask."""
    within_slices = np.pad(ndimage.generate_binary_structure(2, 1)[None], ((1, 1), (0, 0), (0, 0)))
    gaps = ndimage.label(np.pad(~mask, ((0, 0), (1, 1), (1, 1)), constant_values=True), within_slices)[0]
    return np.asarray(gaps != gaps[:, :1, :1])[:, 1:-1, 1:-1]


def head_mask(volume: Volume) -> np.ndarray:
    return filled(foreground(volume.voxels))


def brain_mask(t1: Volume, source: Location) -> tuple[np.ndarray, bool]:
    """Return the mask on the T1w's grid, and whether the image was already stripped."""
    upright = t1.arranged_like(np.eye(4))
    extractor = copy(
        _extractor()
    )  # deepbet keeps each head's box in its extractor, so threads share only the networks.
    try:
        found = extractor.postprocess(extractor.run_model(upright.voxels) > 0.5)
    except (AssertionError, ValueError):
        raise InputError(f"{source}: no brain found in it") from None
    mask = upright.with_voxels(found).arranged_like(t1.affine).voxels
    support = t1.voxels > 0
    if np.count_nonzero(mask & support) > STRIPPED_SHARE * np.count_nonzero(support) and not support.all():
        return filled(support), True
    litres = np.count_nonzero(mask) * t1.voxel_litres
    share = np.count_nonzero(mask) / np.count_nonzero(foreground(t1.voxels) | mask)
    if litres > MAX_LITRES or share < MIN_SHARE_OF_HEAD:
        raise InputError(
            f"{source}: implausible brain mask of {litres:.2f} litres, {share:.0%} of the head; "
            "check the image, or give a mask of your own"
        )
    return mask, False
