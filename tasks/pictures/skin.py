"""Pictures leave out everything near the skin, so that no face can be drawn."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

SKIN_MM = 6
"""This much is left out under the head's surface where a brain mask also limits the picture."""
SCALP_AND_SKULL_MM = 12
"""This much is left out where there is no brain mask."""


def deeper_than(millimetres: float, head: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
    """Return the pixels of a slice that lie further than this under the surface of the `head` mask."""
    filled = ndimage.binary_fill_holes(ndimage.binary_closing(np.pad(head, 4), iterations=3))
    return ndimage.distance_transform_edt(filled, spacing)[4:-4, 4:-4] > millimetres
