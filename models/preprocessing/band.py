"""How many lines of k-space a magnitude image was made from, as its spectrum shows it.

A magnitude is not band-limited, since taking it folds the negative ringing over. Its spectrum still falls steeply at
the edge of the band. Its square is band-limited exactly, whatever the image's phase: n lines leave frequencies up to
n - 1. That second edge is sharper, but a k-space filter sinks it into the rounding noise.
"""

import numpy as np
from scipy import fft

CLIFF = 4
"""Anatomy never loses this factor of power over a few neighbouring frequencies."""
LOWEST_EDGE = 4
"""Below this frequency the head's outline makes cliffs of its own."""
NEAR_END = 0.8
"""Beyond this share of the spectrum, a rise of the power hides no edge."""
MOST_LINES = 2048
"""So many lines of the image give its spectrum precisely enough."""


def power_spectrum(image: np.ndarray, axis: int, exponent: int = 1) -> np.ndarray:
    """Return the mean power of `image ** exponent` at each frequency along one axis, from zero upwards."""
    lines = np.moveaxis(image, axis, -1)
    step = max(1, int((lines[..., 0].size / MOST_LINES) ** 0.5))
    lines = lines[::step, ::step] / image.max()
    return np.mean(np.abs(fft.rfft(lines**exponent)) ** 2, axis=(0, 1), dtype=float) + 1e-30


def _falls(power: np.ndarray, gaps: np.ndarray | int) -> np.ndarray:
    """Return by what factor each frequency stands above everything that lies a gap or more beyond it."""
    beyond = np.append(np.maximum.accumulate(power[::-1])[::-1][:-1], np.inf)
    falls = power / beyond[np.minimum(np.arange(len(power)) + gaps, len(power) - 1)]
    falls[:LOWEST_EDGE] = 0
    return np.asarray(falls)


def _band_of_square(image: np.ndarray, axis: int) -> int | None:
    """Return the number of lines if the square's spectrum drops at one step onto the flat floor of rounding noise."""
    power = power_spectrum(image, axis, 2)
    falls = _falls(power, 1)
    last = int(falls.argmax())
    floor = power[last + 1 :]
    return last + 1 if falls[last] > 2 * CLIFF and floor.max() < CLIFF * np.median(floor) else None


def _band_of_magnitude(image: np.ndarray, axis: int) -> int | None:
    """Return the number of lines at the steepest fall of the spectrum, if it has a cliff."""
    power = power_spectrum(image, axis)
    # Folded ringing leaves a peak at twice the band's edge, which on a twice interpolated grid is the spectrum's end.
    last = int(NEAR_END * len(power))
    power[last:] = np.minimum.accumulate(power[last:])
    gaps = 2 + np.arange(len(power)) // 12  # A filter or a phase ramp spreads the edge over a share of the band.
    falls = _falls(power, gaps)
    if falls[start := int(falls.argmax())] < CLIFF:
        return None
    return 2 * (start + int(_falls(power, 1)[start : start + gaps[start]].argmax())) + 1


def measure_band(image: np.ndarray, axis: int) -> int | None:
    """Return the number of central lines along an axis of a magnitude volume, or None if it is not zero-filled."""
    return _band_of_square(image, axis) or _band_of_magnitude(image, axis)


def share_beyond(image: np.ndarray, axis: int, lines: int) -> float:
    """Return the share of the squared image's fine detail that no magnitude image of so many lines can have."""
    power = power_spectrum(image, axis, 2)
    return float(power[lines + 1 :].sum() / power[lines // 2 :].sum())


def interpolate_magnitude(image: np.ndarray, axis: int, size: int, lines: int) -> np.ndarray:
    """Return the magnitude image that zero-filling to `size` voxels along an axis gives. Voxel 0 stays in place."""
    stored = image.shape[axis]
    exponent = 2 if stored >= 2 * lines - 1 else 1  # On such a grid the square has no aliasing, so this is exact.
    spectrum = fft.rfft(np.moveaxis(image, axis, -1) ** exponent, norm="forward")
    if stored % 2 == 0:
        spectrum[..., -1] /= 2  # On a finer grid the Nyquist frequency has two signs.
    return np.moveaxis(np.abs(fft.irfft(spectrum, size, norm="forward")) ** (1 / exponent), -1, axis)
