"""Under-sampling of k-space."""

import numpy as np
from scipy import fft

Band = tuple[int, int]
"""How many central lines of k-space a scan holds along each axis of its slices."""
CLIFF = 5
"""Anatomy never loses this factor of power from one frequency to the next."""


def central_lines(size: int, ratio: float) -> int:
    """The largest odd number of lines within 1 / ratio: an odd band keeps a real image real."""
    return max(1, (int(size / ratio) - 1) // 2 * 2 + 1)


def low_pass(image: np.ndarray, lines: int) -> np.ndarray:
    """What the central lines of k-space hold of a real image, along its last axis."""
    return fft.irfft(fft.rfft(image)[..., : (lines + 1) // 2], image.shape[-1])


def central_band(shape: tuple[int, ...], ratio: float, box: bool) -> Band:
    """Whole lines, as a 2D scan saves time; or a box, as a 3D scan with two phase axes does."""
    if box:
        return central_lines(shape[-2], ratio**0.5), central_lines(shape[-1], ratio**0.5)
    return shape[-2], central_lines(shape[-1], ratio)


def under_sampled(image: np.ndarray, band: Band) -> np.ndarray:
    """The zero-filled magnitude image."""
    if band[0] < image.shape[-2]:
        image = low_pass(image.swapaxes(-2, -1), band[0]).swapaxes(-2, -1)
    return np.abs(low_pass(image, band[1]))


def _power_of_square(image: np.ndarray, axis: int) -> np.ndarray:
    """A magnitude is not band-limited, but its square is: n lines leave frequencies up to n - 1."""
    spectrum = np.moveaxis(fft.rfft(np.square(image / image.max()), axis=axis), axis, -1)
    return np.mean(np.abs(spectrum) ** 2, axis=tuple(range(image.ndim - 1)), dtype=float) + 1e-30


def share_beyond(image: np.ndarray, axis: int, lines: int) -> float:
    """Of the power beyond the band of `lines`, the share that no magnitude image of that band can have."""
    power = _power_of_square(image, axis)
    return float(power[lines + 1 :].sum() / power[lines // 2 :].sum())


def measure_band(image: np.ndarray, axis: int) -> int | None:
    """The lines that a zero-filled magnitude image was made from, or None where its spectrum has no cliff."""
    power = np.log(_power_of_square(image, axis))
    last = np.arange(4, len(power) - 2)
    if not len(last):
        return None
    beyond = np.maximum.accumulate(power[::-1])[::-1]
    drops = power[last] - beyond[last + 1]
    return int(last[drops.argmax()] + 1) if drops.max() > np.log(CLIFF) else None
