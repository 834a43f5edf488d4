"""Smooth fields, by separable interpolation."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np


@lru_cache(256)
def _bumps(size: int, cells: int) -> np.ndarray:
    """Gaussian bumps along an axis, scaled so that white weights give unit variance everywhere."""
    basis = np.exp(-((np.linspace(0, cells, size)[:, None] - np.arange(-1, cells + 2)) ** 2))
    basis[basis < 1e-6] = 0  # Denormal numbers are slow.
    return (basis / np.linalg.norm(basis, axis=1, keepdims=True)).astype(np.float32)


def along_axes(values: np.ndarray, matrices: Sequence[np.ndarray]) -> np.ndarray:
    """Apply one (new size, old size) matrix along each axis."""
    for matrix in matrices:
        values = np.tensordot(values, matrix, axes=(0, 1))
    return values


def random_field(rng: np.random.Generator, shape: Sequence[int], cells: float | Sequence[float]) -> np.ndarray:
    """A Gaussian field of unit variance, with about `cells` independent values along each axis."""
    counts = np.broadcast_to(cells, len(shape))
    bases = [_bumps(size, max(1, round(count))) for size, count in zip(shape, counts, strict=True)]
    return along_axes(rng.standard_normal([basis.shape[1] for basis in bases], np.float32), bases)
