"""The agreement of a map with one from a conventional multi-echo scan. Maps are in seconds, indexed [x, y, slice]."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage, optimize
from scipy.spatial.transform import Rotation

from models.metrics import MIN_TISSUE_VOXELS_PER_REGION, REGION_SIDE

MAX_SHIFT_MM, MAX_TURN_DEGREES = 15, 10
ALIGNED_POINTS = 6000


class Agreement(NamedTuple):
    """Bland and Altman's figures for the ratio of two maps, and the regression of their logarithms."""

    blocks: int
    bias: float
    """The median ratio less one."""
    lower_limit: float
    upper_limit: float
    """The limits of agreement lie 1.96 standard deviations either side of the mean log ratio."""
    r: float
    slope: float


def fit_decay(magnitudes: np.ndarray, echo_times: np.ndarray) -> np.ndarray:
    """Return the decay rate in 1/s along the last axis: a log-linear fit, weighted by the squared magnitudes."""
    magnitudes = np.maximum(magnitudes / magnitudes.max(), 1e-6)
    weights = np.square(magnitudes)
    offsets = echo_times - (weights * echo_times).sum(-1, keepdims=True) / weights.sum(-1, keepdims=True)
    return -(weights * offsets * np.log(magnitudes)).sum(-1) / (weights * offsets**2).sum(-1)


def sampled(volume: np.ndarray, to_voxels: np.ndarray, points: np.ndarray, order: int = 1) -> np.ndarray:
    """Interpolate a volume at (3, n) points through a 4x4 matrix. It is zero from half a voxel past its edges on."""
    places = to_voxels[:3, :3] @ points + to_voxels[:3, 3:]
    inside = ((places > -0.501) & (places < np.array(volume.shape)[:, None] - 0.499)).all(0)
    return ndimage.map_coordinates(volume, places, order=order, mode="nearest") * inside


def align(
    fixed: np.ndarray, spacing: np.ndarray, moving: np.ndarray, to_moving: np.ndarray
) -> tuple[np.ndarray, float]:
    """Improve the matrix from one image's voxels to another's by the rigid motion that correlates them best.

    The motion stays in plane if either has under four slices. The second result is the mean distance moved in mm.
    """
    points = np.argwhere(ndimage.binary_dilation(fixed > 0, np.ones((5, 5, 1), bool)))
    points = points[:: len(points) // ALIGNED_POINTS + 1].T
    centre = np.append(points.mean(1), 0) * np.append(spacing, 0)
    free = [0, 1, 5] if min(fixed.shape[2], moving.shape[2]) < 4 else list(range(6))

    def motion(values: np.ndarray) -> np.ndarray:
        pose, matrix = np.zeros(6), np.eye(4)
        pose[free] = values
        matrix[:3, :3] = Rotation.from_rotvec(pose[3:], degrees=True).as_matrix()
        matrix[:3, 3] = pose[:3] + (centre - matrix @ centre)[:3]
        return np.diag([*(1 / spacing), 1]) @ matrix @ np.diag([*spacing, 1])

    def mismatch(values: np.ndarray, wanted: np.ndarray, image: np.ndarray) -> float:
        found = sampled(image, to_moving @ motion(values), points)
        return -float(np.corrcoef(wanted, found)[0, 1]) if found.any() else 1.0

    best, bounds = (
        np.zeros(len(free)),
        [(-limit, limit) for limit in np.repeat([MAX_SHIFT_MM, MAX_TURN_DEGREES], 3)[free]],
    )
    for blur in (3.0, 0.8):
        smooth, image = (ndimage.gaussian_filter(each, blur, axes=(0, 1)) for each in (fixed, moving))
        options = {"initial_simplex": best + blur * np.eye(len(free) + 1, len(free), -1), "xatol": 0.05}
        best = optimize.minimize(
            mismatch, best, (smooth[tuple(points)], image), "Nelder-Mead", bounds=bounds, options=options
        ).x
    moved = (motion(best)[:3, :3] @ points + motion(best)[:3, 3:] - points) * spacing[:, None]
    return to_moving @ motion(best), float(np.linalg.norm(moved, axis=0).mean())


def block_medians(maps: np.ndarray, region: np.ndarray) -> np.ndarray:
    """Return, as (maps, blocks), each map's median in the 4x4 blocks that lie mostly within a region."""
    rows, columns = (size // REGION_SIDE for size in region.shape[:2])
    inside = np.where(region, maps, np.nan)[:, : rows * REGION_SIDE, : columns * REGION_SIDE]
    blocks = inside.reshape(len(maps), rows, REGION_SIDE, columns, REGION_SIDE, -1).transpose(0, 1, 3, 5, 2, 4)
    blocks = blocks.reshape(len(maps), -1, REGION_SIDE**2)
    kept = blocks[:, np.isfinite(blocks[0]).sum(1) >= MIN_TISSUE_VOXELS_PER_REGION]
    return np.nanmedian(kept, axis=2) if kept.size else np.empty((len(maps), 0))


def agreement(estimates: np.ndarray, references: np.ndarray) -> Agreement:
    ours, theirs = np.log(estimates), np.log(references)
    differences, spread = ours - theirs, np.cov(ours, theirs) + 1e-12 * np.eye(2)
    limits = np.expm1(differences.mean() + np.array([-1.96, 1.96]) * differences.std(ddof=1))
    r, slope = spread[0, 1] / np.sqrt(spread[0, 0] * spread[1, 1]), spread[0, 1] / spread[1, 1]
    return Agreement(len(ours), *map(float, (np.expm1(np.median(differences)), *limits, r, slope)))
