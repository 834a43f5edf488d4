"""Measures of error, per volume and within a mask."""

import numpy as np
from scipy import ndimage

TISSUE_LIMIT = 0.15
"""Longer relaxation times are fluid, which the echoes of a MOLED scan are too early to measure."""


def psnr(estimate: np.ndarray, truth: np.ndarray, mask: np.ndarray, peak: float | None = None) -> float:
    error = np.mean(np.square(estimate[mask] - truth[mask]), dtype=float)
    return float(10 * np.log10(float(peak or truth[mask].max()) ** 2 / max(error, 1e-30)))


def normalised_mae(estimate: np.ndarray, truth: np.ndarray, mask: np.ndarray) -> float:
    return float(np.abs(estimate[mask] - truth[mask]).sum(dtype=float) / max(truth[mask].sum(dtype=float), 1e-30))


def ssim_map(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Wang et al. 2004, in 7x7 windows of a slice whose peak is one."""
    mx, my, xx, yy, xy = (ndimage.uniform_filter(values, 7) for values in (x, y, x * x, y * y, x * y))
    luminance = (2 * mx * my + 0.01**2) / (mx**2 + my**2 + 0.01**2)
    return luminance * (2 * (xy - mx * my) + 0.03**2) / (xx + yy - mx**2 - my**2 + 0.03**2)


def image_scores(
    estimate: np.ndarray, truth: np.ndarray, regions: dict[str, np.ndarray]
) -> dict[str, dict[str, float]]:
    """For each region that has voxels. The peak is the first region's, or a region's own where that is higher."""
    peak = float(truth[next(iter(regions.values()))].max())
    similarity = np.stack([ssim_map(x / peak, y / peak) for x, y in zip(estimate, truth, strict=True)])
    return {
        name: {
            "psnr_db": psnr(estimate, truth, mask, max(peak, truth[mask].max())),
            "normalised_mae": normalised_mae(estimate, truth, mask),
            "ssim": float(similarity[mask].mean(dtype=float)),
        }
        for name, mask in regions.items()
        if mask.any()
    }


def map_errors(estimate: np.ndarray, truth: np.ndarray, brain: np.ndarray) -> dict[str, float]:
    """Median relative errors in tissue, of voxels and of means over 4x4 voxels. Shapes are (slices, x, y)."""
    tissue = brain & (truth > 0) & (truth < TISSUE_LIMIT)
    relative = estimate[tissue] / truth[tissue] - 1

    def block_sums(values: np.ndarray) -> np.ndarray:
        slices, height, width = values.shape
        cropped = (values * tissue)[:, : height // 4 * 4, : width // 4 * 4]
        return cropped.reshape(slices, height // 4, 4, width // 4, 4).sum((2, 4))

    whole = block_sums(tissue) >= 12
    regional = block_sums(estimate)[whole] / block_sums(truth)[whole] - 1
    return {
        "voxel_error": float(np.median(np.abs(relative))),
        "region_error": float(np.median(np.abs(regional))),
        "bias": float(np.median(relative)),
    }
