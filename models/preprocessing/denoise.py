"""Non-local means (Buades 2005; Coupé 2008), with patch radius 1 and search radius 2.

Each search offset is one pass over the flattened volume: the squared differences to the shifted volume, summed
over patches by three running sums, weigh that shift for both voxels of every pair.
"""

from itertools import product

import numpy as np

from models.compiled import compiled

SEARCH = 2
SLAB_VOXELS = 2**20
_HALO = SEARCH + 2
f32 = np.float32
_compiled = compiled(fastmath=True, error_model="numpy")


def noise_level(voxels: np.ndarray, inside: np.ndarray) -> float:
    """The noise's standard deviation, from the median in-plane diagonal Haar detail (Donoho 1994)."""
    detail = np.diff(np.diff(voxels[::2], axis=1)[:, ::2], axis=2) / 2
    chosen = detail[inside[::2, 1::2, 1:]]
    return float(np.median(np.abs(chosen)) / 0.6745) if chosen.size else 0.0


@_compiled
def _three_point_sum(source: np.ndarray, stride: int, target: np.ndarray) -> None:
    count = len(source) - 2 * stride
    before, centre, after, into = source[:count], source[stride:], source[2 * stride :], target[stride:]
    for i in range(count):
        into[i] = before[i] + centre[i] + after[i]


@_compiled
def _patch_sum(values: np.ndarray, spare: np.ndarray, strides: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    for stride in strides:
        _three_point_sum(values, stride, spare)
        values, spare = spare, values
    return values, spare


@_compiled
def _accumulate(weights: np.ndarray, source: np.ndarray, total: np.ndarray, norm: np.ndarray, count: int) -> None:
    for i in range(count):
        total[i] += weights[i] * source[i]
        norm[i] += weights[i]


@_compiled
def _filter(image: np.ndarray, shifts: np.ndarray, strides: np.ndarray, strength: float) -> np.ndarray:
    """`image` is flat, padded, and in units of the noise."""
    patch = f32(3 ** len(strides))
    total, norm = image * patch, np.full(len(image), patch, f32)
    values, spare = np.zeros_like(image), np.zeros_like(image)
    # Equal patches differ by 2 per voxel on average, and get full weight. (1 - x/8)^8 stands for exp(-x).
    slope = f32(1 / (8 * strength * patch))
    for shift in shifts:
        count, shifted = len(image) - shift, image[shift:]
        for i in range(count):
            values[i] = (image[i] - shifted[i]) * (image[i] - shifted[i])
        values, spare = _patch_sum(values, spare, strides)
        for i in range(count):
            weight = min(max(f32(1) - (values[i] - f32(2) * patch) * slope, f32(0)), f32(1))
            weight *= weight
            weight *= weight
            values[i] = weight * weight
        values, spare = _patch_sum(values, spare, strides)  # Every patch that holds a voxel votes for it.
        _accumulate(values, shifted, total, norm, count)
        _accumulate(values, image, total[shift:], norm[shift:], count)
    return total / norm


def non_local_means(voxels: np.ndarray, sigma: float, across_slices: bool, strength: float = 1.0) -> np.ndarray:
    """Denoise a magnitude volume [slice, x, y]. Zeros stay zero, and the Rician noise floor is removed."""
    if sigma <= 1e-6 * voxels.max():
        return voxels
    halo = _HALO * across_slices
    padded = np.pad((voxels / sigma).astype(f32), ((halo, halo), (_HALO, _HALO), (_HALO, _HALO)), "symmetric")
    strides = np.array([padded[0].size, padded.shape[2], 1])[0 if across_slices else 1 :]
    shifts = np.array(list(product(range(-SEARCH, SEARCH + 1), repeat=len(strides)))) @ strides
    depth = max(24, SLAB_VOXELS // padded[0].size) if across_slices else 1
    result = np.empty(voxels.shape, f32)
    for start in range(0, len(voxels), depth):
        slab = padded[start : start + depth + 2 * halo]
        filtered = _filter(slab.ravel(), shifts[shifts > 0], strides, strength).reshape(slab.shape)
        result[start : start + depth] = filtered[halo : len(slab) - halo, _HALO:-_HALO, _HALO:-_HALO]
    # What is darker than the floor is dimmed and not cleared, so that dark fluid still differs from no tissue.
    return np.sqrt(np.maximum(result**2 - 1, result**2 / 4)) * f32(sigma) * (voxels > 0)
