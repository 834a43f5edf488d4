"""From a few subjects to what scanners deliver: patches of random pose, contrast, lesions and noise."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from models.fields import random_field
from models.recon.network import low_pass
from models.recon.sampling import Band

PATCH = (40, 120)
"""Long along phase encoding, where the missing detail has to be inferred from far around."""
T1_MISSING_SHARE = 0.03
T1_MOVED_SHARE = 0.08
LESION_SHARE = 0.5
DECOYS = 6
PHASE_SHARE = 0.15
OUTSIDE_WEIGHT = 0.1


@dataclass(frozen=True)
class Anatomy:
    volumes: Tensor
    """T1w, T2w and mask, shape (3, slices, readout, phase), with the brain near one."""
    brain: np.ndarray
    """Indices of some voxels in the mask."""
    spacing: np.ndarray

    def window(self, centre: int, slices: int, axes: tuple[int, ...] = (0, 1, 2)) -> Tensor:
        volumes = self.volumes.permute(0, *(axis + 1 for axis in axes))
        levels = np.clip(np.arange(slices) + centre - slices // 2, 0, volumes.shape[1] - 1)
        return torch.stack([volumes[:, level].float() for level in levels], 1)


def _sampled(window: Tensor, points: np.ndarray, mode: str) -> Tensor:
    grid = torch.from_numpy((2 * points + 1) / window.shape[-2:] - 1).float().flip(-1)
    return functional.grid_sample(window[None], grid[None], mode, align_corners=False)[0].clamp(min=0)


def _posed(anatomy: Anatomy, slices: int, rng: np.random.Generator) -> tuple[Tensor, Tensor, Tensor, np.ndarray]:
    """Around a random brain voxel, at a random angle and scale; from any plane where voxels are cubes."""
    isotropic = anatomy.spacing.max() < 1.3 * anatomy.spacing.min()
    axes = rng.permutation(3) if isotropic and rng.random() < 0.4 else np.arange(3)
    centre, spacing = anatomy.brain[rng.integers(len(anatomy.brain))][axes], anatomy.spacing[axes]
    window = anatomy.window(centre[0], slices, tuple(axes))
    window = window.flip(1) if rng.random() < 0.5 else window
    angle, scale, mode = np.pi / 2 * (rng.random() < 0.25), 1.0, "nearest"
    if rng.random() < 0.75:  # The rest keep the sharpness that interpolation would take.
        angle += rng.normal(0, 0.2) if rng.random() < 0.6 else rng.uniform(0, 2 * np.pi)
        scale, mode = float(np.exp(rng.triangular(-0.35, 0, 0.45))), "bicubic"
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * rng.choice([-1, 1], 2)
    offsets = np.stack(np.meshgrid(*(np.arange(size) - size // 2 for size in PATCH), indexing="ij"), -1)
    points = centre[1:] + offsets @ turn.T * scale
    moved = rng.normal(0, 1.5, 2) / spacing[1:] * (rng.random() < T1_MOVED_SHARE)
    t1, t2 = _sampled(window[0], points + moved, mode), _sampled(window[1], points, mode)
    return t1, t2, _sampled(window[2], points, "nearest"), spacing * [1, scale, scale]


def _ellipsoid(shape: torch.Size, centre: np.ndarray, radii: np.ndarray, rng: np.random.Generator) -> Tensor:
    """Each voxel's share of it, with an edge of random softness. Sizes are in voxels."""
    axes = np.ix_(*(np.arange(size) - middle for size, middle in zip(shape, centre, strict=True)))
    distance = np.sqrt(sum(np.square(axis / r, dtype=np.float32) for axis, r in zip(axes, radii, strict=True)))
    return torch.from_numpy(np.clip(0.5 + (1 - distance) * float(radii[1] * rng.uniform(0.5, 3)), 0, 1))


def _t1_contrast(rng: np.random.Generator) -> float:
    return rng.uniform(-0.7, -0.15) if rng.random() < 0.8 else rng.uniform(0.15, 0.6)


def _add_lesions(t1: Tensor, t2: Tensor, mask: Tensor, spacing: np.ndarray, rng: np.random.Generator) -> None:
    """Each shows in T2 alone, in T1 alone or in both, so that only the fast scan can vouch for one."""
    for _ in range(rng.integers(1, 4)):
        radii = np.exp(rng.uniform(np.log(1.2), np.log(6)) + rng.normal(0, 0.15, 3)) / spacing
        share = _ellipsoid(t1.shape, rng.uniform(0, np.array(t1.shape) - 1), radii, rng) * mask
        in_t1, in_t2 = ((True, False), (False, True), (True, True))[rng.choice(3, p=[0.45, 0.3, 0.25])]
        t1 *= 1 + share * in_t1 * _t1_contrast(rng)
        t2 *= 1 + share * in_t2 * (rng.uniform(0.2, 1.2) if rng.random() < 0.85 else rng.uniform(-0.6, -0.2))


def with_decoys(t1: Tensor, weight: Tensor, rng: np.random.Generator) -> Tensor:
    """The T1w with spots in its bright tissue that the T2w does not have. Small ones are the hardest to tell."""
    tissue, spotted = np.argwhere(((weight > OUTSIDE_WEIGHT) & (t1 > 0.6)).numpy()), t1.clone()
    for centre in rng.choice(tissue, DECOYS) if len(tissue) else ():
        radii = np.exp(rng.triangular(np.log(1.1), np.log(1.3), np.log(6)) + rng.normal(0, 0.15, 3))
        radii[0] *= 1 if rng.random() < 0.7 else 0.3  # As in thick slices.
        spotted *= 1 + _ellipsoid(t1.shape, centre + rng.uniform(-0.5, 0.5, 3), radii, rng) * _t1_contrast(rng)
    return spotted


def _noise(like: Tensor, rng: np.random.Generator) -> Tensor:
    return torch.from_numpy(rng.standard_normal(like.shape, np.float32))


def _varied(image: Tensor, rng: np.random.Generator) -> Tensor:
    """Another scanner's contrast, shading and noise."""
    shading = torch.from_numpy(np.exp(rng.normal(0, 0.1) + 0.04 * random_field(rng, PATCH, (1, 2))))
    noise = _noise(image, rng) * rng.uniform(0, 0.012)
    return (image ** float(np.exp(rng.normal(0, 0.15))) * shading + noise * (image > 0.02)).abs().float()


def _scanned(t2: Tensor, band: Band, rng: np.random.Generator) -> Tensor:
    """A scanner takes the magnitude of a complex image, which has a phase and noise of its own."""
    if rng.random() > PHASE_SHARE:
        return low_pass(t2, band).abs()
    phase = torch.from_numpy(random_field(rng, PATCH, 1)) * rng.uniform(0, 0.4)
    parts = torch.stack([t2 * phase.cos(), t2 * phase.sin()])
    return torch.hypot(*low_pass(parts + _noise(parts, rng) * rng.uniform(0, 0.04), band))


def training_patch(anatomy: Anatomy, slices: int, band: Band, rng: np.random.Generator) -> Tensor:
    """T1w, fast scan, T2w and the loss's weight, shape (4, slices, *PATCH)."""
    t1, t2, mask, spacing = _posed(anatomy, slices, rng)
    if rng.random() < LESION_SHARE:
        _add_lesions(t1, t2, mask, spacing, rng)
    t1, t2 = _varied(t1, rng) * (rng.random() > T1_MISSING_SHARE), _varied(t2, rng)
    return torch.stack([t1, _scanned(t2, band, rng), t2, mask.clamp(OUTSIDE_WEIGHT, 1)])
