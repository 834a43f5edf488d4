"""Pictures leave out everything near the skin, so that no face can be drawn."""

import itertools

import numpy as np
from scipy import ndimage

from models.preprocessing.resample import linear_resample
from tasks.cohort.volumes import Volume

SKIN_MM = 8
"""Nothing this close to the head's surface is drawn."""
BALL_MM = 30
"""The radius of a ball that fits into the skull, and not into any feature of a face."""
COARSE_MM = 2.5
HEAD_THRESHOLD = 0.25
"""The head begins this share of the way from the background's brightness to that of tissue."""
MIN_HEAD_CONTRAST = 1.5
"""Where tissue is not this many times as bright as the background, the head's surface cannot be found."""


def _head(magnitude: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """Mark the head, however high the background lies. The mask is empty if the two cannot be told apart."""
    smooth = ndimage.gaussian_filter(magnitude.astype(np.float32), 2 / spacing)
    ends = [(slice(max(1, size // 12)), slice(-max(1, size // 12), None)) for size in smooth.shape]
    # A neck or a shoulder can fill some corners, but not most.
    background = np.sort([np.median(smooth[corner]) for corner in itertools.product(*ends)])[5]
    tissue = np.median(smooth[smooth >= smooth.mean()])
    return np.asarray(
        (smooth > background + HEAD_THRESHOLD * (tissue - background)) & (tissue > MIN_HEAD_CONTRAST * background)
    )


def under_the_skin(image: Volume, slice_axis: int, millimetres: float = SKIN_MM) -> np.ndarray:
    """Return the voxels of a magnitude image that lie this deep in the head, within a smooth outline.

    A surface at a fixed depth would still have the shape of the face. So only what a large ball can sweep inside the
    head is kept, which leaves nothing of nose, lips and ears.
    """
    steps = np.maximum(1, (COARSE_MM / image.spacing).round().astype(int))
    spacing, in_plane = image.spacing * steps, np.expand_dims(ndimage.generate_binary_structure(2, 1), slice_axis)
    head = _head(image.voxels[:: steps[0], :: steps[1], :: steps[2]], spacing)
    # The head goes on beyond the first and the last slice. Beyond a slice's edge there may be air.
    margins = [0 if axis == slice_axis else 4 for axis in range(3)]
    closed = ndimage.binary_closing(np.pad(head, [(each, each) for each in margins]), in_plane, iterations=2)
    core = ndimage.distance_transform_edt(ndimage.binary_fill_holes(closed, in_plane), spacing) > BALL_MM
    if not core.any():
        return np.zeros(image.voxels.shape, bool)
    depth = BALL_MM - spacing.min() / 2 - ndimage.distance_transform_edt(~core, spacing)
    to_coarse = np.diag([*1 / steps, 1.0])
    to_coarse[:3, 3] = margins
    return linear_resample(depth, to_coarse, image.voxels.shape, extend=True) > millimetres
