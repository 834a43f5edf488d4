"""Heads painted from label maps. They have the sulci and deep nuclei of real people, which an average atlas lacks."""

import numpy as np
from scipy import ndimage

from tasks.synthesis.heads import TISSUES, TissueValues

_VALUES = {
    (2, 41, 7, 46, 77, 85, 251, 252, 253, 254, 255, 530, 16, 512): TISSUES["white"],
    (3, 42, 8, 47, 17, 53, 18, 54): TISSUES["grey"],
    (4, 5, 14, 15, 43, 44, 72, 24, 506): TISSUES["fluid"],  # The last is the eyes.
    (10, 49, 28, 60): TissueValues(0.76, 1.1, 0.068, 0.18),  # Thalamus.
    (11, 50, 26, 58): TissueValues(0.82, 1.3, 0.074, 0.13),  # Caudate nucleus.
    (12, 51): TissueValues(0.80, 1.2, 0.060, 0.09),  # Putamen.
    (13, 52): TissueValues(0.74, 0.9, 0.045, 0.05),  # Globus pallidus.
    (25, 57): TISSUES["lesion"],
    (31, 63, 136, 137, 163, 164): TissueValues(0.85, 1.8, 0.130, 0.10),  # Choroid plexus.
    (30, 62, 502, 514): TissueValues(0.45, 1.7, 0.050, 0.03),  # Vessels, which lose signal to flow.
    (507, 508, 509): TISSUES["skin"],
    (515,): TISSUES["skull"],
    (511, 516): TISSUES["fat"],
}
"""The typical values at 3 T of each group of labels."""
_FAT = (511, 516)
_FIRST_LABEL_OUTSIDE_BRAIN = 500
_LABELS = 1024
SLICE_PLANES = 3
"""A slice averages this many planes of 1 mm, so that it has partial volumes."""


def paint_slices(labels: np.ndarray, seed: int, step_mm: int) -> np.ndarray:
    """Paint the axial slices of a label map whose first axis runs from foot to head.

    The shape is (slices, 5, x, y), as `pose` takes them. Each head draws its own values around the typical ones.
    """
    rng, table = np.random.default_rng([seed, 153]), np.zeros((5, _LABELS), np.float32)
    for group, typical in _VALUES.items():
        m0, _, t2, t2_prime = np.exp(rng.normal(0, [0.04, 0, 0.08, 0.25])) * typical
        table[:3, list(group)] = np.array([[m0], [m0 / t2], [m0 / t2_prime]])  # Rates mix by their protons.
    table[3, list(_FAT)], table[4, 1:_FIRST_LABEL_OUTSIDE_BRAIN] = 1, 1
    has_brain = np.flatnonzero(table[4, labels[:, ::4, ::4]].any((1, 2)))
    slices = []
    for lowest in has_brain[::step_mm]:
        mean = np.take(table, labels[lowest : lowest + SLICE_PLANES], 1).mean(1)
        m0, r2, r2_prime = ndimage.gaussian_filter(mean[:3], 0.5, axes=(1, 2), radius=1)
        t2 = np.divide(m0, r2, out=np.full_like(m0, 0.05), where=m0 > 0)
        slices.append(np.stack([m0, t2, r2_prime / np.maximum(m0, 1e-6), mean[3] > 0.5, mean[4] > 0.5]))
    return np.stack(slices)
