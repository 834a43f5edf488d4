"""Interpolation of a volume under an affine map."""

import numpy as np

from models.compiled import compiled

RADIUS = 3
THICKER = 1.5
"""Slices that span this many voxels of the source are averaged over their thickness."""
_LANES = 8
_PHASES = 512


def _lanczos() -> np.ndarray:
    """Return, for each fraction of a voxel, the weights of the six nearest samples, padded to a vector's width."""
    distance = np.arange(1 - RADIUS, 1 - RADIUS + _LANES) - np.linspace(0, 1, _PHASES + 1)[:, None]
    weights = np.sinc(distance) * np.sinc(distance / RADIUS) * (np.abs(distance) < RADIUS)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


@compiled(fastmath=True)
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
    """Return Lanczos-3 samples of a magnitude image. `to_source` takes indices of the result to those of `voxels`.

    The result is zero outside the source and where its nearest voxel is zero, so background stays clean.
    """
    result = np.zeros(shape, np.float32)
    padded = np.ascontiguousarray(np.pad(voxels, (RADIUS, _LANES), "edge"), np.float32)
    _interpolate(padded, np.ascontiguousarray(to_source, float), _lanczos(), result)
    return result


def slice_averaged(voxels: np.ndarray, to_source: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return Lanczos-3 samples that are as thick as the result's slices, which lie across its first axis.

    A thick slice is the mean of the tissue within it. The source's own voxels have done a part of that averaging.
    """
    voxels_per_slice = float(np.linalg.norm(to_source[:3, 0]))
    if voxels_per_slice < THICKER:
        return sinc_resample(voxels, to_source, shape)
    count = int(np.clip(np.ceil(voxels_per_slice / 1.5), 2, 4))
    # These offsets add the variance that a box one slice wide has over a box one voxel wide.
    offsets = (np.arange(count) - (count - 1) / 2) * np.sqrt((1 - voxels_per_slice**-2) / (count**2 - 1))
    total = np.zeros(shape, np.float32)
    for offset in offsets:
        shifted = to_source.copy()
        shifted[:, 3] += offset * to_source[:, 0]
        total += sinc_resample(voxels, shifted, shape)
    return total / count


@compiled(fastmath=True)
def _neighbours(position: float, size: int, stride: int) -> tuple[np.uint64, np.uint64, np.float32]:
    """Return the offsets of the two voxels around a position along one axis, and the weight of the second."""
    position = min(max(position, 0.0), size - 1.0)
    below = int(position)
    return np.uint64(below * stride), np.uint64(min(below + 1, size - 1) * stride), np.float32(position - below)


@compiled(fastmath=True)
def _trilinear(voxels: np.ndarray, matrix: np.ndarray, extend: bool, result: np.ndarray) -> None:
    flat, (depth, height, width) = voxels.ravel(), voxels.shape
    for i, j in np.ndindex(result.shape[:2]):
        start = matrix[:3, 0] * i + matrix[:3, 1] * j + matrix[:3, 3]
        for k in range(result.shape[2]):
            z, x, y = start[0] + matrix[0, 2] * k, start[1] + matrix[1, 2] * k, start[2] + matrix[2, 2] * k
            if extend or (-0.5 <= z <= depth - 0.5 and -0.5 <= x <= height - 0.5 and -0.5 <= y <= width - 0.5):
                z0, z1, u = _neighbours(z, depth, height * width)
                x0, x1, v = _neighbours(x, height, width)
                y0, y1, w = _neighbours(y, width, 1)
                a, b = flat[z0 + x0 + y0], flat[z0 + x1 + y0]
                c, d = flat[z1 + x0 + y0], flat[z1 + x1 + y0]
                a, b = a + w * (flat[z0 + x0 + y1] - a), b + w * (flat[z0 + x1 + y1] - b)
                c, d = c + w * (flat[z1 + x0 + y1] - c), d + w * (flat[z1 + x1 + y1] - d)
                a, c = a + v * (b - a), c + v * (d - c)
                result[i, j, k] = a + u * (c - a)


def linear_resample(
    voxels: np.ndarray, to_source: np.ndarray, shape: tuple[int, ...], extend: bool = False
) -> np.ndarray:
    """Return trilinear samples. Outside the source they are zero, or with `extend` those of its nearest edge."""
    result = np.zeros(shape, np.float32)
    _trilinear(np.ascontiguousarray(voxels, np.float32), np.ascontiguousarray(to_source, float), extend, result)
    return result
