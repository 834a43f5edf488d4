"""Tissue classes from the intensities of a T1w."""

import numpy as np

FLUID, GREY_MATTER, WHITE_MATTER = range(3)
LEAST_PRIOR = 0.02
"""A template is never certain of a subject, so clear intensities can overrule it."""


def fluid_limit(values: np.ndarray) -> float:
    """Return the intensity that parts the darkest of three classes in a T1w's brain from the next, by k-means."""
    values = np.sort(values[:: len(values) // 200_000 + 1])
    values = values[: round(0.995 * len(values))]  # Vessels and fat are brighter than any brain tissue.
    means = values[-1] * np.array([0.3, 0.65, 0.95])
    for _ in range(30):
        classes = np.split(values, np.searchsorted(values, (means[1:] + means[:-1]) / 2))
        means = np.array([each.mean() if len(each) else mean for each, mean in zip(classes, means, strict=True)])
    return float(means[:2].mean())


def classify(values: np.ndarray, grey: np.ndarray, white: np.ndarray) -> np.ndarray:
    """Return the likeliest class of each voxel, given its intensity and a template's probabilities of two classes.

    The classes are Gaussians of one width, fitted by expectation-maximisation. Where a T1w has little contrast, as a
    spin echo does, the template decides.
    """
    priors = np.stack([1 - grey - white, grey, white]).clip(LEAST_PRIOR)
    values, weights = values.clip(max=np.percentile(values[::7], 99)), priors**2
    for _ in range(8):
        weights = weights / weights.sum(axis=0)
        squares = (values - (weights @ values / weights.sum(axis=1))[:, None]) ** 2
        variance = (weights * squares).sum() / len(values) + 1e-6
        weights = priors * np.exp((squares.min(axis=0) - squares) / (2 * variance))
    return np.asarray(weights.argmax(axis=0))
