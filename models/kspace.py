"""Between images and k-space. Both are centred at N // 2."""

import numpy as np
from scipy import fft

PLANE = (-2, -1)


def to_image(kspace: np.ndarray, axes: tuple[int, ...] = PLANE) -> np.ndarray:
    return fft.fftshift(fft.ifftn(fft.ifftshift(kspace, axes), axes=axes), axes)


def to_kspace(image: np.ndarray, axes: tuple[int, ...] = PLANE) -> np.ndarray:
    return fft.fftshift(fft.fftn(fft.ifftshift(image, axes), axes=axes), axes)


def fit_matrix(kspace: np.ndarray, matrix: tuple[int, int]) -> np.ndarray:
    """Zero-pad or crop the last two axes about their centres. Simulated and real scans both pass here."""
    fitted = np.zeros((*kspace.shape[:-2], *matrix), kspace.dtype)
    common = np.minimum(kspace.shape[-2:], matrix)
    source, target = (
        [slice(n // 2 - c // 2, n // 2 - c // 2 + c) for n, c in zip(shape, common, strict=True)]
        for shape in (kspace.shape[-2:], matrix)
    )
    fitted[..., target[0], target[1]] = kspace[..., source[0], source[1]]
    return fitted
