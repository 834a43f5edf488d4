"""Measures of error, per volume and within a mask. No single voxel of the truth can decide one."""

import numpy as np

TISSUE_LIMIT = 0.15
"""Relaxation times above this many seconds are fluid, which the echoes of a MOLED scan are too early to measure."""
OUTLIER_RATIOS = {10: 1.25, 300: 2.0}
"""A voxel is an outlier if it is brighter than the voxel of such a rank by more than that ratio. The first entry
catches single voxels, and the second small clusters."""
REGION_SIDE = 4
MIN_TISSUE_VOXELS_PER_REGION = 12


def robust_peak(values: np.ndarray) -> float:
    """Return the greatest value that is no outlier. For a sound scan that is simply its maximum."""
    positive = values[values > 0]
    if not positive.size:
        return 0.0
    ranks = [min(rank, positive.size // 50) for rank in OUTLIER_RATIOS]
    brightest = np.sort(np.partition(positive, -1 - max(ranks))[-1 - max(ranks) :])[::-1]
    ceiling = min(ratio * brightest[rank] for rank, ratio in zip(ranks, OUTLIER_RATIOS.values(), strict=True))
    return float(brightest[brightest <= ceiling][0])


def psnr(estimate: np.ndarray, truth: np.ndarray, mask: np.ndarray, peak: float | None = None) -> float:
    """Return 10 log10(peak² / mean squared error) in dB. By default the peak is the truth's robust one in the mask.

    Voxels where the truth lies above the peak are left out.
    """
    found, expected = estimate[mask], truth[mask]
    peak = peak or robust_peak(expected)
    error = np.mean(np.square(found - expected)[expected <= peak], dtype=float)
    return float(10 * np.log10(peak**2 / max(error, 1e-30)))


def normalised_mae(estimate: np.ndarray, truth: np.ndarray, mask: np.ndarray) -> float:
    """Return the summed absolute error over the summed truth."""
    return float(np.abs(estimate[mask] - truth[mask]).sum(dtype=float) / max(truth[mask].sum(dtype=float), 1e-30))


def ssim_map(estimate: np.ndarray, truth: np.ndarray, peak: float) -> np.ndarray:
    """Return the structural similarity of Wang et al. (2004) at each voxel of a slice, in uniform 7x7 windows."""
    from skimage.metrics import structural_similarity

    return structural_similarity(estimate / peak, truth / peak, data_range=1, use_sample_covariance=False, full=True)[1]


def image_scores(
    estimate: np.ndarray, truth: np.ndarray, regions: dict[str, np.ndarray]
) -> dict[str, dict[str, float]]:
    """Score a volume of shape (slices, x, y) in each region that has voxels, leaving out the truth's outliers.

    The first region, usually the brain, sets the peak. Another region raises it for its own PSNR if it is brighter.
    """
    first = next(iter(regions.values()))
    peaks = {name: robust_peak(truth[first | mask]) for name, mask in regions.items()}
    first_peak = next(iter(peaks.values()))
    outliers = truth > np.where(first, truth.dtype.type(first_peak), truth.dtype.type(max(peaks.values())))
    # An outlier would otherwise enter the similarity of every window that holds it.
    slices = zip(estimate, np.where(outliers, estimate, truth), strict=True)
    similarity = np.stack([ssim_map(found, expected, first_peak) for found, expected in slices])
    scored = {name: mask & ~outliers for name, mask in regions.items()}
    return {
        name: {
            "psnr_db": psnr(estimate, truth, mask, peaks[name]),
            "normalised_mae": normalised_mae(estimate, truth, mask),
            "ssim": float(similarity[mask].mean(dtype=float)),
        }
        for name, mask in scored.items()
        if mask.any()
    }


def map_errors(estimate: np.ndarray, truth: np.ndarray, brain: np.ndarray) -> dict[str, float]:
    """Return median relative errors in tissue, of voxels and of means over 4x4 voxels, and the median signed error.

    The maps are in seconds, and all arrays have the shape (slices, x, y).
    """
    tissue = brain & (truth > 0) & (truth < TISSUE_LIMIT)
    relative = estimate[tissue] / truth[tissue] - 1

    def region_sums(values: np.ndarray) -> np.ndarray:
        rows, columns = (size // REGION_SIDE for size in values.shape[1:])
        cropped = (values * tissue)[:, : rows * REGION_SIDE, : columns * REGION_SIDE]
        return cropped.reshape(len(values), rows, REGION_SIDE, columns, REGION_SIDE).sum((2, 4))

    in_tissue = region_sums(tissue) >= MIN_TISSUE_VOXELS_PER_REGION
    regional = region_sums(estimate)[in_tissue] / region_sums(truth)[in_tissue] - 1
    return {
        "voxel_error": float(np.median(np.abs(relative))),
        "region_error": float(np.median(np.abs(regional))),
        "bias": float(np.median(relative)),
    }
