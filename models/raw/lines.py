"""Patterns of phase-encoding lines, as ascending frequencies in cycles per field of view."""

import math

import numpy as np

from models.raw.patterns import Pattern
from models.recon.sampling import central_frequencies, central_lines

CALIBRATION_LINES = 24
SPREAD_REACH = 3.2
"""Spread lines reach this many times as far out as the same number of central ones."""
TRAINED_RATIOS = (1.5, 13.0)


def _spread(size: int, count: int, reach: float, power: float = 2.0, offset: float = 0.0) -> np.ndarray:
    """Return lines that are neighbours at the centre and lie ever further apart."""
    steps = np.arange(count) - count // 2 + offset
    extra = max(0.0, min(reach * count, size - 1) - count) / 2
    return np.unique(np.floor(0.5 + steps + np.sign(steps) * extra * np.abs(2 * steps / count) ** power).astype(int))


def _on_grid(size: int, lines: np.ndarray) -> np.ndarray:
    return np.intersect1d(lines, central_frequencies(size))


def pattern_lines(pattern: Pattern, size: int, ratio: float) -> np.ndarray:
    """Return about `size / ratio` lines. Only 'integrated' has more, since it adds its calibration lines."""
    count, every = central_lines(size, ratio), np.arange(size) - size // 2
    if pattern in ("spread", "centre"):
        return _on_grid(size, _spread(size, count, SPREAD_REACH if pattern == "spread" else 1))
    regular = _on_grid(size, np.round(every * ratio).astype(int))
    return regular if pattern == "regular" else np.union1d(regular, central_frequencies(min(size, CALIBRATION_LINES)))


def random_lines(size: int, coils: int, rng: np.random.Generator) -> np.ndarray:
    """Draw lines to train on: any of the patterns, or random ones, and some with partial Fourier."""
    ratio = math.exp(rng.uniform(*np.log((4, 10) if rng.random() < 0.65 else TRAINED_RATIOS)))
    count, every, kind = round(size / ratio), np.arange(size) - size // 2, rng.random()
    if kind < 0.1:
        lines = _spread(size, count, 1)
    elif kind < 0.65:
        offset = rng.uniform(-0.4, 0.4) * (rng.random() < 0.5)
        lines = _spread(size, count, rng.uniform(1.5, 5), rng.uniform(1.5, 3), offset)
    elif kind < 0.8:
        odds = 1 / (1 + np.abs(every) / rng.uniform(1, size / 6)) ** 2
        lines = np.union1d(rng.choice(every, count, False, odds / odds.sum()), np.arange(-1, 2))
    else:
        step = int(np.clip(round(ratio * rng.uniform(0.5, 1.1)), 2, 10))
        is_separate = rng.random() < 0.35 and step <= coils
        central = every[:0] if is_separate else central_frequencies(int(size * rng.uniform(0.04, 0.14)))
        lines = np.union1d(every[(every + rng.integers(step)) % step == 0], central)
    if rng.random() < 0.15:
        lines = lines[lines * rng.choice([-1, 1]) < size * rng.uniform(0.1, 0.35)]
    return _on_grid(size, lines)


def central_gap(frequencies: np.ndarray, reach: int) -> int:
    """Return the widest step between neighbouring lines within `reach` of k = 0, which the coils have to bridge."""
    padded = np.concatenate([[min(frequencies[0], -reach) - 1], frequencies, [max(frequencies[-1], reach) + 1]])
    return int(np.diff(padded)[(padded[1:] > -reach) & (padded[:-1] < reach)].max())
