"""Pictures leave out everything near the skin, so that no face can be drawn."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

SKIN_MM = 6
"""This much is left out under the head's surface where a brain mask also limits the picture."""
SCALP_AND_SKULL_MM = 12
"""This much is left out where there is no brain mask."""
HEAD_THRESHOLD = 0.25
"""The head begins this share of the way from the background's brightness to that of tissue."""
MIN_HEAD_CONTRAST = 1.5
"""Where tissue is not this many times as bright as the background, the head's surface cannot be found."""


def head_outline(magnitude: np.ndarray) -> np.ndarray:
    """Mark the head in a slice, however high its background lies. The mask errs inwards, and is empty in doubt."""
    smooth, corner = ndimage.gaussian_filter(magnitude, 2), max(2, min(magnitude.shape) // 12)
    ends = (slice(corner), slice(-corner, None))
    background = max(np.median(smooth[rows, columns]) for rows in ends for columns in ends)
    tissue = np.percentile(smooth, 90)
    return (smooth > background + HEAD_THRESHOLD * (tissue - background)) & (tissue > MIN_HEAD_CONTRAST * background)


def deeper_than(millimetres: float, head: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
    """Return the pixels of a slice that lie further than this under the surface of the `head` mask."""
    filled = ndimage.binary_fill_holes(ndimage.binary_closing(np.pad(head, 4), iterations=3))
    return ndimage.distance_transform_edt(filled, spacing)[4:-4, 4:-4] > millimetres
