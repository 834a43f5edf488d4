"""From a template slice to one sample's tissue: pose, contrast, texture and lesions."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from models.fields import random_field

T2_RANGE = (0.005, 0.65)
"""Simulated T2 values lie between these, in seconds."""
TYPICAL_T2 = 0.075
HEAD_FIELD_OF_VIEW_MM = 220


@dataclass(frozen=True)
class Tissue:
    """One slice of tissue on the simulation's grid: density, T2 in seconds, R2' in 1/s, and masks of fat and brain."""

    m0: np.ndarray
    t2: np.ndarray
    r2_prime: np.ndarray
    fat: np.ndarray
    brain: np.ndarray

    @property
    def t1(self) -> np.ndarray:
        """The T1 in seconds. Templates have none, so it rises with T2, from 1 s in white matter to 4 s in fluid."""
        return np.where(self.fat, np.float32(0.38), (self.t2 / 0.065) ** 0.6)


def pose(
    rng: np.random.Generator,
    maps: np.ndarray,
    spacing_mm: np.ndarray,
    grid: tuple[int, int],
    field_of_view_mm: np.ndarray,
) -> Tissue:
    """Place a template slice in the field of view, with a random rotation, mirroring, size and position.

    `maps` has shape (5, x, y), and holds m0, t2, r2_prime, fat and brain with voxels of `spacing_mm`.
    """
    angle = rng.normal(0, 0.25) + np.pi / 2 * rng.choice(4, p=[0.35, 0.15, 0.35, 0.15])
    # A protocol with a small field of view is for small heads.
    zoom = rng.uniform(0.85, 1.12) * min(1, field_of_view_mm.max() / HEAD_FIELD_OF_VIEW_MM)
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * [rng.choice([-1, 1]), 1]
    matrix = rotation * (field_of_view_mm / grid) / zoom / spacing_mm[:, None]
    centre = np.array(grid) * (0.5 + rng.uniform(-0.04, 0.04, 2))
    offset = np.array(maps.shape[1:]) / 2 - matrix @ centre

    def resampled(values: np.ndarray, order: int) -> np.ndarray:
        return ndimage.affine_transform(values, matrix, offset, grid, order=order)

    m0, t2, r2_prime, fat, brain = maps
    density = resampled(m0, 1)
    divisor = np.maximum(density, 1e-6)
    # Rates mix by proton density, so that the background lends nothing to the edge.
    rate = (resampled(m0 / t2, 1) / divisor).clip(1 / T2_RANGE[1], 1 / T2_RANGE[0])
    region = resampled(fat + 2 * brain, 0)
    return Tissue(density * (density > 0.01), 1 / rate, resampled(m0 * r2_prime, 1) / divisor, region == 1, region >= 2)


def _patches(rng: np.random.Generator, tissue: Tissue) -> np.ndarray:
    """Draw irregular regions within the brain, and return the share of each voxel that they cover."""
    field = random_field(rng, tissue.m0.shape, np.exp(rng.uniform(np.log(5), np.log(40))))
    return np.clip((field - rng.uniform(1, 2.2)) * rng.uniform(2, 12), 0, 1) * tissue.brain


def _log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def vary_contrast(rng: np.random.Generator, tissue: Tissue) -> Tissue:
    """Draw a new contrast and texture, so that a network cannot guess values from anatomy and must read the echoes."""

    def texture(strength: float) -> np.ndarray:
        scales = (rng.uniform(2, 10), rng.uniform(15, 90))
        fields = [rng.uniform(0, strength / n) * random_field(rng, tissue.m0.shape, s) for n, s in enumerate(scales, 1)]
        return np.exp(fields[0] + fields[1])

    relative = tissue.t2 / TYPICAL_T2
    new_contrast = np.where(relative < 1, relative ** rng.uniform(0.5, 1.6), relative ** rng.uniform(0.5, 1.4))
    t2 = (TYPICAL_T2 * _log_uniform(rng, 0.55, 1.8) * new_contrast * texture(0.2)).clip(0.012, T2_RANGE[1])
    r2_prime = tissue.r2_prime * rng.uniform(0, 1.5) + rng.uniform(0, 0.4) / t2 + rng.uniform(0, 2)
    r2_prime = r2_prime * texture(0.4) + _patches(rng, tissue) * rng.uniform(0, 25)
    return replace(tissue, m0=tissue.m0 ** rng.uniform(0.4, 1.4) * texture(0.12), t2=t2, r2_prime=r2_prime)


def add_lesions(rng: np.random.Generator, tissue: Tissue) -> Tissue:
    """Add one to three kinds of lesion to the brain, each with its own density, T2 and R2'."""
    for _ in range(rng.integers(1, 4)):
        share = _patches(rng, tissue)
        tissue = replace(
            tissue,
            m0=tissue.m0 * (1 + share * rng.uniform(-0.3, 0.3)),
            t2=1 / ((1 - share) / tissue.t2 + share / _log_uniform(rng, 0.018, 0.4)),
            r2_prime=(1 - share) * tissue.r2_prime + share * _log_uniform(rng, 0.5, 20),
        )
    return tissue


def random_tubes(rng: np.random.Generator, grid: tuple[int, int]) -> Tissue:
    """Draw uniform discs, in air or in a bath. Sites validate on such phantoms, which heads alone would not teach."""
    x, y = np.ix_(*(np.linspace(-0.5, 0.5, size, endpoint=False) for size in grid))
    m0, t2, r2_prime = np.zeros(grid, np.float32), np.full(grid, TYPICAL_T2, np.float32), np.zeros(grid, np.float32)
    outer_radius, size, variation = rng.uniform(0.28, 0.44), _log_uniform(rng, 0.025, 0.09), rng.uniform(0, 0.5)
    discs = [(np.zeros(2), outer_radius)] if rng.random() < 0.5 else []
    first_tube = len(discs)
    for centre in rng.uniform(-outer_radius, outer_radius, (rng.integers(20, 80), 2)):
        radius = size * rng.uniform(0.85, 1.15)
        apart = all(
            np.hypot(*(centre - other)) > 1.1 * (radius + other_radius) for other, other_radius in discs[first_tube:]
        )
        if apart and (np.hypot(*centre) + radius < outer_radius or not discs):
            discs.append((centre, radius))
    for centre, radius in discs:
        inside, time = np.hypot(x - centre[0], y - centre[1]) < radius, _log_uniform(rng, 0.015, 0.5)
        m0[inside], t2[inside] = 1 - variation * rng.random(), time
        r2_prime[inside] = variation * rng.random() / time
    return Tissue(m0, t2, r2_prime, np.zeros(grid, bool), m0 > 0)
