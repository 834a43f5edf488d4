"""Moving volumes from one grid to another."""

import numpy as np

from models.preprocessing.resample import linear_resample, slice_averaged
from tasks.cohort.volumes import Volume


def binned(volume: Volume, millimetres: float) -> Volume:
    """Return a volume averaged over blocks of about this size."""
    spacing = volume.spacing.round(4)  # A header's last bit must decide no tie.
    factors = np.clip(np.round(millimetres / spacing), 1, np.maximum(1, np.array(volume.voxels.shape) // 8))
    voxels = volume.voxels.astype(np.float32, copy=False)
    for axis, factor in enumerate(factors.astype(int)):
        if factor > 1:
            lines = np.moveaxis(voxels, axis, 0)
            whole = len(lines) // factor * factor
            voxels = np.moveaxis(np.mean([lines[n:whole:factor] for n in range(factor)], axis=0), 0, axis)
    to_fine = np.diag([*factors, 1.0])
    to_fine[:3, 3] = (factors - 1) / 2
    return Volume(np.ascontiguousarray(voxels), volume.affine @ to_fine)


def moved(volume: Volume, motion: np.ndarray) -> Volume:
    """Return the same voxels at the place to which a 4x4 matrix takes them."""
    return Volume(volume.voxels, motion @ volume.affine)


def mask_on(mask: Volume, grid: Volume) -> np.ndarray:
    """Return the voxels of a grid that lie more than half within a mask."""
    return linear_resample(mask.voxels, np.linalg.solve(mask.affine, grid.affine), grid.voxels.shape) > 0.5


def image_on(image: Volume, grid: Volume) -> np.ndarray:
    """Return a magnitude image as the slices of a grid would show it."""
    return slice_averaged(image.voxels, np.linalg.solve(image.affine, grid.affine), grid.voxels.shape)
