"""4x4 matrices between voxel indices and millimetres. `models` runs on hosts without nibabel, which has the same."""

import numpy as np
from numpy.typing import ArrayLike


def from_parts(matrix: ArrayLike, shift: ArrayLike) -> np.ndarray:
    """Return the affine that applies a 3x3 matrix and then a shift."""
    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = matrix, shift
    return affine


def transformed(affine: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return points of shape (..., 3) under an affine."""
    return np.asarray(points @ affine[:3, :3].T + affine[:3, 3])


def voxel_sizes(affine: np.ndarray) -> np.ndarray:
    return np.asarray(np.linalg.norm(affine[:3, :3], axis=0))
