"""Pairs of a T1w and a T2w, painted from a whole-head label map at 1 mm that has FreeSurfer's numbers."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from models.fields import random_field


class Tissue(NamedTuple):
    labels: tuple[int, ...]
    t1: tuple[float, float]
    """The range of its brightness in a T1w, where white matter is one."""
    t2: tuple[float, float]
    """The range of its brightness in a T2w, as the way from white matter (zero) to fluid (one)."""


VENTRICLES = Tissue((4, 5, 14, 15, 43, 44, 72), (0.08, 0.5), (0.9, 1.05))
SULCI = Tissue((24,), (0.1, 0.55), (0.6, 1.0))
TISSUES = (
    Tissue((2, 41, 7, 46, 77, 85, 251, 252, 253, 254, 255, 530), (1.0, 1.0), (0.0, 0.0)),  # White matter.
    Tissue((16, 28, 60, 512), (0.88, 1.0), (0.0, 0.08)),  # Brain stem.
    Tissue((3, 42, 8, 47, 17, 53, 18, 54), (0.55, 0.88), (0.1, 0.36)),  # Cortex.
    Tissue((11, 50, 12, 51, 26, 58), (0.72, 0.92), (0.02, 0.22)),  # Striatum.
    Tissue((10, 49), (0.8, 0.95), (0.02, 0.15)),  # Thalamus.
    Tissue((13, 52), (0.9, 1.02), (-0.18, 0.03)),  # Pallidum.
    VENTRICLES,
    SULCI,
    Tissue((25, 57), (0.55, 0.95), (0.25, 0.7)),  # Lesions of the white matter.
    Tissue((31, 63, 136, 137, 163, 164), (0.4, 0.8), (0.2, 0.8)),  # Choroid plexus and the like.
    Tissue((30, 62, 502, 514), (0.2, 1.3), (-0.4, 0.1)),  # Vessels.
    Tissue((506,), (0.15, 0.45), (0.85, 1.05)),  # Eyes.
    Tissue((507, 508), (0.45, 0.95), (-0.25, 0.2)),  # Muscle and other soft tissue.
    Tissue((509,), (0.4, 0.9), (0.0, 0.7)),  # Mucosa.
    Tissue((511,), (0.7, 1.9), (-0.1, 0.8)),  # Skin and fat.
    Tissue((515,), (0.04, 0.25), (-0.6, -0.35)),  # Compact bone.
    Tissue((516,), (0.4, 1.4), (-0.25, 0.4)),  # Marrow.
)
LABELS = 1024
FIRST_LABEL_OUTSIDE_BRAIN = 500


def _palette(rng: np.random.Generator) -> np.ndarray:
    """Return for each label its brightness in the T1w and the T2w, and whether it is brain and whether fluid."""
    palette, white = np.zeros((LABELS, 4), np.float32), rng.uniform(0.2, 0.45)
    for tissue in TISSUES:
        t1, t2 = (rng.uniform(*span) + rng.normal(0, 0.006, len(tissue.labels)) for span in (tissue.t1, tissue.t2))
        palette[list(tissue.labels), :2] = np.column_stack([0.9 * t1, np.maximum(0.02, white + (1 - white) * t2)])
    palette[1:FIRST_LABEL_OUTSIDE_BRAIN, 2] = 1
    palette[[*VENTRICLES.labels, *SULCI.labels], 3] = 1
    return palette


def _slice_profiles(slices: int, planes: int, step: int, width: float, offset: float) -> np.ndarray:
    """Return the weights (slices, planes) with which slices of a width in millimetres average the 1 mm planes."""
    centres = (np.arange(slices) - (slices - 1) / 2) * step + (planes - 1) / 2 + offset
    weights = np.clip(width / 2 + 0.5 - np.abs(np.arange(planes) - centres[:, None]), 0, 1)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def _with_texture(t1: np.ndarray, t2: np.ndarray, fluid: np.ndarray, step: int, rng: np.random.Generator) -> None:
    """Add, in place, what labels lack: variation within a tissue, vessels in the fluid, and perivascular spaces."""

    def field(size_mm: float) -> np.ndarray:
        return random_field(rng, t1.shape, np.array(t1.shape) * [min(step, size_mm), 1, 1] / size_mm)

    for size_mm in (2.5, 8):
        shared = field(size_mm) * rng.uniform(0, 0.05) * (1 - fluid)
        t1 *= 1 - shared * rng.uniform(0.2, 1) + field(size_mm) * rng.uniform(0, 0.02)
        t2 *= 1 + shared + field(size_mm) * rng.uniform(0, 0.03)
    vessels = np.clip(field(1.8) - rng.uniform(0.3, 1.5), 0, 1) * fluid * rng.uniform(0.3, 0.9)
    t1 += vessels * rng.uniform(0, 0.5)
    t2 *= 1 - vessels
    spaces = np.clip(field(1.3) - rng.uniform(2.2, 3.2), 0, 1) * (1 - fluid)
    t1 *= 1 - spaces * rng.uniform(0, 0.6)
    t2 *= 1 + spaces * rng.uniform(0.3, 1.5)


def paint_slab(labels: np.ndarray, slices: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Paint consecutive slices through the brain, of random direction, thickness and contrast.

    The first axis of `labels` runs from foot to head. The result is the T1w, T2w and brain mask, of shape
    (3, slices, rows, columns), and their voxel size in millimetres.
    """
    labels = np.moveaxis(labels, rng.choice(3, p=[0.6, 0.2, 0.2]), 0)
    step = int(rng.choice([1, 2, 3, 4, 5], p=[0.45, 0.1, 0.2, 0.13, 0.12]))
    sparse = labels[:, ::8, ::8]
    areas = ((sparse > 0) & (sparse < FIRST_LABEL_OUTSIDE_BRAIN)).sum((1, 2))
    planes = slices * step + 4
    chosen = rng.choice(len(labels), p=areas / areas.sum()) + np.arange(planes) - planes // 2
    painted = np.take(_palette(rng), labels[chosen.clip(0, len(labels) - 1)], 0)
    width = max(step * rng.uniform(0.8, 1), rng.uniform(1, 3) if rng.random() < 0.4 else 1.3)
    t1_width, t1_offset = (width, 0.0) if rng.random() < 0.65 else (rng.uniform(1, 5), rng.uniform(-0.7, 0.7))
    t2, brain, fluid = np.moveaxis(np.tensordot(_slice_profiles(slices, planes, step, width, 0), painted, 1), -1, 0)[1:]
    t1 = np.tensordot(_slice_profiles(slices, planes, step, t1_width, t1_offset), painted[..., 0], 1)
    t2 = np.ascontiguousarray(t2)
    _with_texture(t1, t2, fluid, step, rng)
    blur = rng.uniform(0.4, 0.7)  # This rounds the staircase edges of the labels.
    t1, t2 = (ndimage.gaussian_filter(image, blur, axes=(1, 2), radius=2).clip(0) for image in (t1, t2))
    return np.stack([t1, t2, brain > 0.5], dtype=np.float32), np.array([step, 1.0, 1.0])
