"""Whether a scanner has filtered k-space. A filter weakens the outer echoes, which then reads as decay."""

import numpy as np
from scipy import ndimage

from models.kspace import fit_matrix, to_image, to_kspace

AIR_SHARE = 0.15
"""The darkest voxels of a slice, up to this share, are taken to hold only noise."""
OUTER_BAND, INNER_BAND = (0.65, 0.85), (0.0, 0.4)
"""These distances from the centre of k-space are compared, as shares of the distance to its edge."""


def outer_gain(images: np.ndarray, matrix: tuple[int, int]) -> float | None:
    """Return the amplitude of the noise near the edge of k-space over that near its centre, along the worse axis.

    Unfiltered noise is white and gives about one; a Hamming window gives about 0.25. The noise is that of the air,
    so a scan whose background was set to zero gives None. The images are complex, with shape
    (slices, trains, i, j), and may be zero-padded beyond the `matrix` that was acquired.
    """
    short, long = sorted(matrix)
    acquired = (short, long) if images.shape[-2] < images.shape[-1] else (long, short)
    if images.shape[-2] == images.shape[-1]:  # Which axis is the shorter one is not yet known.
        acquired = short, short
    images = images[len(images) // 8 :: len(images) // 4 + 1] / np.abs(images).max()
    images = to_image(fit_matrix(to_kspace(images), acquired)).reshape(-1, *acquired)
    brightness = ndimage.gaussian_filter(np.abs(images), 3, axes=(1, 2))
    limit = np.quantile(brightness, AIR_SHARE, axis=(1, 2), keepdims=True)
    if np.median(limit) < 1e-5:
        return None
    air = ndimage.gaussian_filter((brightness <= limit).astype(np.float32), 1.5, axes=(1, 2))
    spectrum = np.square(np.abs(to_kspace(images * air**2))).mean(0)
    gains = []
    for lines in (spectrum, spectrum.T):
        distance = np.abs(np.arange(len(lines)) / (len(lines) // 2) - 1)
        outer, inner = (lines[(low <= distance) & (distance <= high)] for low, high in (OUTER_BAND, INNER_BAND))
        # Ghosts carry the echoes' peaks into the air, and medians pass over those.
        gains.append(np.sqrt(np.median(np.median(outer, 0) / np.median(inner, 0))))
    return float(min(gains))
