"""N4 bias correction (Tustison et al. 2010).

On a voxel grid the B-spline approximation of Lee et al. (1997) separates by axis, so each iteration is a few
small matrix products.
"""

import numpy as np
from scipy import fft
from scipy.interpolate import BSpline

from models.fields import along_axes

GRID_MM = 3
MESHES = (1, 2, 4)
ITERATIONS = 50
BINS = 200
FWHM = 0.15
WIENER_NOISE = 0.01


def _sharpened(logs: np.ndarray) -> np.ndarray:
    """Each value's expectation, were the histogram a sharper one blurred by a Gaussian spread of bias."""
    low, width = logs.min(), max(float(np.ptp(logs)), 1e-6) / (BINS - 1)
    size = 512
    position = (logs - low) / width + (size - BINS) // 2
    below = position.astype(int)
    above = position - below
    histogram = np.bincount(below, 1 - above, size) + np.bincount(below + 1, above, size)
    gaussian = np.exp(-4 * np.log(2) * (fft.fftfreq(size, 1 / size) * width / FWHM) ** 2)
    blur = fft.rfft(gaussian / gaussian.sum()).real
    sharp = np.maximum(fft.irfft(fft.rfft(histogram) * blur / (blur**2 + WIENER_NOISE)), 0)
    centres = low + (np.arange(size) - (size - BINS) // 2) * width
    moment, mass = fft.irfft(fft.rfft([sharp * centres, sharp]) * blur)
    expected = moment / np.maximum(mass, 1e-12)
    return expected[below] * (1 - above) + expected[below + 1] * above


def _basis(size: int, mesh: int) -> np.ndarray:
    knots = np.arange(-3, mesh + 4.0)
    return BSpline.design_matrix(np.linspace(0, mesh, size), knots, 3).toarray().astype(np.float32)


def bias_field(voxels: np.ndarray, mask: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """The factor to divide by. Its geometric mean in the mask is one, and outside it keeps the same range."""
    # Single voxels keep the histogram's peaks, which averaging over blocks would blur.
    chosen = tuple(slice(None, None, max(1, round(GRID_MM / size))) for size in spacing)
    coarse = voxels[chosen]
    inside = mask[chosen] & (coarse > 0.1 * np.median(coarse[mask[chosen]]))
    logs = np.log(coarse[inside])
    field, residual = np.zeros(voxels.shape, np.float32), np.zeros(coarse.shape, np.float32)
    for mesh in MESHES:
        full = [_basis(size, mesh) for size in voxels.shape]
        bases = [basis[rows] for basis, rows in zip(full, chosen, strict=True)]
        votes = [(basis**3 / (basis**2).sum(1, keepdims=True)).T for basis in bases]
        support = np.maximum(along_axes(inside.astype(np.float32), [basis.T**2 for basis in bases]), 1e-20)
        lattice = np.zeros_like(support)
        for _ in range(ITERATIONS):
            residual[inside] = logs - _sharpened(logs)
            step = along_axes(residual, votes) / support
            logs = logs - along_axes(step, bases)[inside]
            lattice += step
        field += along_axes(lattice, full)
    within = field[chosen][inside]
    return np.exp(field.clip(within.min(), within.max(), out=field) - within.mean())
