"""Figures that show whether two aligned images are the T1w and the T2w that they are named as."""

import numpy as np
from nibabel.affines import apply_affine

from tasks.anatomy.grids import binned, mask_on
from tasks.cohort.volumes import Volume, foreground

CUT_GRID_MM = 3
REACH_MM = 45
"""A hemisphere holds as much as a prism of this height over its flat side."""


def fluid_brightness(brain: np.ndarray) -> float:
    """Return the skewness of a brain's voxels, by their quantiles, between -1 and 1.

    Fluid is the long tail of the histogram. So the figure is negative in a T1w, and positive in a T2w.
    """
    low, middle, high = np.percentile(brain, (3, 50, 97))
    return float((high + low - 2 * middle) / (high - low)) if high > low else 0.0


def correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return Pearson's coefficient, which is negative for a T1w and a T2w of one brain, or zero for a uniform image."""
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else 0.0


def share_cut_off(brain: Volume, t2: Volume) -> float:
    """Estimate the share of the brain that the T2w shows and the T1w lacks, from the T1w's aligned brain mask.

    A whole brain tapers towards each of its ends, and one that is cut ends in a wide section. The section at each
    end is carried outwards for as long as the T2w shows tissue.
    """
    small, tissue = binned(brain, CUT_GRID_MM), binned(t2, CUT_GRID_MM)
    tissue = tissue.with_voxels(foreground(tissue.voxels))
    inside, missing = small.voxels > 0.5, 0
    points = np.argwhere(inside)
    if not len(points):
        return 0.0
    for axis, direction in np.ndindex(3, 2):
        outwards = np.eye(3, dtype=int)[axis] * (2 * direction - 1)
        heights = points @ outwards
        section = points[heights == heights.max() - 1] + outwards  # The last layer may be filled only in part.
        steps = np.arange(1, round(REACH_MM / small.spacing[axis]) + 1)[:, None, None] * outwards
        indices = apply_affine(np.linalg.solve(tissue.affine, small.affine), section + steps).round().astype(int)
        within = indices.clip(0, np.array(tissue.voxels.shape) - 1)
        shown = tissue.voxels[tuple(np.moveaxis(within, -1, 0))] & (within == indices).all(axis=-1)
        missing = max(missing, int(np.logical_and.accumulate(shown).sum()))
    seen = np.count_nonzero(mask_on(small, tissue)) * tissue.voxel_litres / small.voxel_litres
    return float(missing / max(1, missing + seen))
