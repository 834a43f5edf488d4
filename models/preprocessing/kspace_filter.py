"""Finding the window that a scanner laid over the measured lines, and dividing it out.

Scanners taper the edge of k-space against ringing, and no sidecar says so. The fine texture of a head has nearly the
same power in every direction, and a fast scan is sharp along its readout. So the power at (kx, ky), over the power at
the same distance along the readout, is the window's square. Volumes are indexed [slice, readout, phase].
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Literal

import numpy as np
from scipy import fft, ndimage

from models.compiled import compiled

Window = Literal["none", "cosine", "Fermi", "Gaussian"]

TEXTURE_CYCLES_PER_MM = (0.13, 0.35)
"""The readout frequencies that are compared. Below them lies the head's outline, which has a direction."""
MILDEST_GAIN = 0.7
"""A window that leaves the outermost lines more than this cannot be told from the anatomy's own direction."""
LEAST_GAIN = 0.04
"""Lines that were damped further than this are lost in the rounding of a 12-bit image."""
RISE_MM, RISE_SPREAD_MM = 0.5, 0.4
"""The logarithm of an unfiltered head's response rises by so much for each cycle per millimetre, give or take."""
RISE_WIDTH = 0.1
"""The rise keeps its slope over about so many cycles per millimetre."""
LINE_SPREAD, TILT_SPREAD, LEVEL_SPREAD = 0.05, 0.05, 0.1
"""How far that logarithm strays besides: from line to line, from centre to edge, and as a whole."""
FLAT_TOP_COST = 6
"""A flat top could mimic the anatomy's rise, so such a window has to lower the chi-square by this much."""
HIGHEST_RINGING = 0.15
"""Ringing stays under this share of its line's peak."""
MOST_SLICES = 24


@dataclass(frozen=True)
class KspaceFilter:
    window: Window
    """The family that fits best. Hann, Hamming and Tukey windows are all "cosine"."""
    gains: np.ndarray
    """The window at the frequencies 0, 1, 2 and so on, as far as they can be restored."""
    misfit: float
    """The root mean square of what the window leaves unexplained, as a share of the gain at the centre."""
    leak: float
    """The amplitude just beyond the band, as a share of what the readout leads one to expect there."""


@compiled(fastmath=True)
def _smoothest_signs(rows: np.ndarray, taps: np.ndarray, result: np.ndarray) -> None:
    """Choose the signs that leave the least energy after a five-tap filter, by Viterbi's algorithm.

    A state holds the signs of the last four voxels, with the latest in bit 0.
    """
    size = rows.shape[1]
    cost, following, dropped = np.empty(16), np.empty(16), np.zeros((size, 16), np.uint8)
    signs = np.array([[1.0 - 2 * (state >> age & 1) for state in range(16)] for age in range(4)])
    for number in range(len(rows)):
        row = rows[number]
        limit = HIGHEST_RINGING * row.max()
        if limit == 0:
            continue
        cost[:] = 0
        for at in range(size):
            oldest = taps[4] * row[at - 4]
            for state in range(16):
                recent = 0.0
                for age in range(4):
                    recent += taps[age] * signs[age, state] * row[at - age]
                positive = cost[state >> 1] + (recent + oldest) ** 2
                negative = cost[state >> 1 | 8] + (recent - oldest) ** 2
                dropped[at, state] = negative < positive
                following[state] = 1e30 if state & 1 and row[at] > limit else min(positive, negative)
            cost, following = following, cost
        state = int(cost.argmin())
        for at in range(size - 1, -1, -1):
            result[number, at] = signs[0, state] * row[at]
            state = state >> 1 | 8 * dropped[at, state]


def restore_signs(image: np.ndarray, lines: int) -> np.ndarray:
    """Return a magnitude image with its negative ringing unfolded, so that it is band-limited again."""
    # Zeros at the band's Chebyshev nodes make a filter that passes only what lies outside the band.
    nodes = 1 - np.sin(np.pi * lines / image.shape[-1] / 2) ** 2 * (1 + np.array([-1, 1]) * 0.5**0.5)
    taps = np.convolve([1, -2 * nodes[0], 1], [1, -2 * nodes[1], 1])
    rows = np.ascontiguousarray(image, np.float32).reshape(-1, image.shape[-1])
    signed = np.zeros_like(rows)
    _smoothest_signs(rows, taps, signed)
    return signed.reshape(image.shape)


def _texture_power(image: np.ndarray, readout_mm: float) -> np.ndarray:
    """Return the power spectrum [kx, ky] of the head's texture, up to a smooth factor that depends on kx only."""
    width = 2 / readout_mm
    texture = image - ndimage.gaussian_filter1d(image, width, axis=1)
    # Every line through the head counts alike, or the few that run along the skull would decide.
    strength = np.sqrt(ndimage.gaussian_filter1d(np.mean(texture**2, axis=2), width, axis=1))
    brightness = image.mean(axis=2)
    through_head = brightness > 0.6 * np.percentile(brightness[brightness >= brightness.mean()], 75)
    weights = ndimage.gaussian_filter1d(through_head.astype(np.float32), 1.5 * width, axis=1)
    weights /= strength + 1e-6 * strength.max() + 1e-30
    power = np.mean(np.abs(fft.rfft2(texture * weights[..., None])) ** 2, axis=0, dtype=float)
    high_pass = 1 - np.exp(-2 * (np.pi * width * fft.fftfreq(len(power))) ** 2)
    power = (power + np.roll(power[::-1], 1, axis=0) + 1e-30) / np.maximum(high_pass, 1e-3)[:, None] ** 2
    return power[: len(power) // 2]


def _response(image: np.ndarray, spacing: np.ndarray, lines: int, samples: int) -> np.ndarray:
    """Return the amplitude at each phase-encoding frequency, relative to what the readout leads one to expect."""
    power = np.log(_texture_power(image, spacing[1]))
    along_readout, along_phase = (np.arange(power.shape[n]) / (image.shape[n + 1] * spacing[n + 1]) for n in (0, 1))
    lowest, highest = TEXTURE_CYCLES_PER_MM
    shrink = min(1, 0.7 * along_readout[min(samples // 2, len(power) - 1)] / highest)
    rows = (along_readout > lowest * shrink) & (along_readout < highest * shrink)
    central = slice(max(1, lines // 16), max(3, lines // 6))  # Line 0 holds the midline, which is no texture.
    expected = np.interp(
        np.hypot(along_readout[rows, None], along_phase),
        np.hypot(along_readout[3:], along_phase[central].mean()),
        ndimage.gaussian_filter1d(power[3:, central].mean(axis=1), 2),
    )
    return np.exp((power[rows] - expected).mean(axis=0) / 2)


def _windows(position: np.ndarray) -> Iterator[tuple[Window, bool, np.ndarray]]:
    """Yield each window in use, with whether its top is flat. Positions run from 0 to 1 at the band's edge."""
    yield "none", False, np.ones_like(position)
    for start, end, pedestal in product(np.arange(0, 0.85, 0.1), np.arange(0.9, 1.8, 0.025), (0, 0.04, 0.08, 0.16)):
        taper = np.cos(np.pi / 2 * np.clip((position - start) / (end - start), 0, 1)) ** 2
        yield "cosine", bool(start), pedestal + (1 - pedestal) * taper
    for radius, width in product(np.arange(0.6, 1.06, 0.01), np.geomspace(0.015, 0.2, 16)):
        yield "Fermi", True, (1 + np.exp(-radius / width)) / (1 + np.exp((position - radius) / width))
    for rate in np.arange(0.3, 5, 0.05):
        yield "Gaussian", False, np.exp(-rate * position**2)


def _anatomy_covariance(position: np.ndarray, frequency: np.ndarray) -> np.ndarray:
    """Return the covariance between lines of what the anatomy adds to the logarithm of the response."""
    closeness = np.exp(-0.5 * ((frequency[:, None] - frequency) / RISE_WIDTH) ** 2)
    return np.asarray(
        LINE_SPREAD**2 * max(1, len(position) / 16) * np.eye(len(position))
        + LEVEL_SPREAD**2
        + TILT_SPREAD**2 * np.outer(position, position)
        + RISE_SPREAD_MM**2 * np.outer(frequency, frequency) * closeness
    )


def estimate_filter(image: np.ndarray, spacing: np.ndarray, lines: int, samples: int) -> KspaceFilter:
    """Fit a window to a zero-filled magnitude volume that holds `lines` central lines of `samples` points each."""
    slices = image[:: len(image) // MOST_SLICES + 1]
    response = _response(restore_signs(slices / slices.max(), lines), spacing, lines, samples)
    count = (lines + 1) // 2
    outside = response[count + 1 : count + 3 + count // 4]
    floor = float(np.median(outside)) if outside.size else 0.0
    position, frequency = np.arange(count) / (lines / 2), np.arange(count) / (image.shape[2] * spacing[2])
    names, flat_tops, windows = zip(*_windows(position), strict=True)
    risen = windows * np.exp(RISE_MM * frequency)
    shown = np.hypot(risen, floor)[:, 1:]
    residuals = np.log(response[1:count] / shown)
    precision = np.linalg.inv(_anatomy_covariance(position[1:], frequency[1:]))
    best = int(np.argmin(np.sum(residuals @ precision * residuals, axis=1) + FLAT_TOP_COST * np.array(flat_tops)))
    if risen[best, -1] > MILDEST_GAIN:
        best = 0
    misfit = float(np.std(response[1:count] - shown[best]))
    return KspaceFilter(names[best], windows[best][windows[best] > max(LEAST_GAIN, floor) * bool(best)], misfit, floor)


def remove_filter(image: np.ndarray, lines: int, gains: np.ndarray) -> np.ndarray:
    """Return the magnitude image that the lines which have `gains` would have given without the window."""
    result = np.empty(image.shape, np.float32)
    for number, plane in enumerate(image):
        spectrum = fft.rfft(restore_signs(plane, lines))[:, : len(gains)] / gains.astype(np.float32)
        result[number] = np.abs(fft.irfft(spectrum, image.shape[-1]))
    return result
