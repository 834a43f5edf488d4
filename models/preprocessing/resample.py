"""Windowed-sinc interpolation of a volume under an affine map."""

import numpy as np
from numba import njit

RADIUS = 3
_LANES = 8
_PHASES = 512


def _lanczos() -> np.ndarray:
    """For each fraction of a voxel, the weights of the six nearest samples, padded to a vector's width."""
    distance = np.arange(1 - RADIUS, 1 - RADIUS + _LANES) - np.linspace(0, 1, _PHASES + 1)[:, None]
    weights = np.sinc(distance) * np.sinc(distance / RADIUS) * (np.abs(distance) < RADIUS)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


@njit(cache=True, nogil=True, fastmath=True)
def _interpolate(padded: np.ndarray, matrix: np.ndarray, weights: np.ndarray, result: np.ndarray) -> None:
    flat, taps = padded.ravel(), 2 * RADIUS
    plane, row = padded.shape[1] * padded.shape[2], padded.shape[2]
    sizes = np.array(padded.shape) - RADIUS - _LANES
    base, phase = np.empty(3, np.int64), np.empty(3, np.int64)
    for i, j, k in np.ndindex(result.shape):
        for axis in range(3):
            position = matrix[axis, 0] * i + matrix[axis, 1] * j + matrix[axis, 2] * k + matrix[axis, 3]
            if not -0.5 <= position <= sizes[axis] - 0.5:
                break
            base[axis] = int(position + 1)
            phase[axis] = int((position + 1 - base[axis]) * _PHASES + 0.5)
        else:
            corner = base[0] * plane + base[1] * row + base[2]
            nearest = corner + (RADIUS - 1) * (plane + row + 1)
            nearest += (phase[0] > _PHASES // 2) * plane + (phase[1] > _PHASES // 2) * row + (phase[2] > _PHASES // 2)
            if flat[nearest] == 0:
                continue
            total = np.float32(0)
            for a in range(taps):
                in_plane = np.float32(0)
                for b in range(taps):
                    start, in_row = np.uint64(corner + a * plane + b * row), np.float32(0)
                    for c in range(_LANES):
                        in_row += flat[start + np.uint64(c)] * weights[np.uint64(phase[2]), c]
                    in_plane += in_row * weights[np.uint64(phase[1]), b]
                total += in_plane * weights[np.uint64(phase[0]), a]
            result[i, j, k] = max(total, np.float32(0))


def sinc_resample(voxels: np.ndarray, to_source: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Lanczos-3 samples of a magnitude image. `to_source` takes indices of the result to those of `voxels`.

    The result is zero outside the source and where its nearest voxel is zero, so background stays clean.
    """
    result = np.zeros(shape, np.float32)
    padded = np.ascontiguousarray(np.pad(voxels, (RADIUS, _LANES), "edge"), np.float32)
    _interpolate(padded, np.ascontiguousarray(to_source, float), _lanczos(), result)
    return result
