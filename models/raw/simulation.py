"""Raw data to train on, made from magnitude patches: random coil arrays, phase, noise and errors of the coil maps.

A patch stands for a strip of a slice that spans the whole field of view along phase encoding. All of it is batched,
and runs on the device of the patches.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from models.raw.coils import MAX_VIRTUAL_COILS
from models.raw.encoding import Measured, line_waves
from models.raw.lines import random_lines
from models.recon.augmentation import Dice, Patches

COIL_COUNTS = (1, 2, 4, 4, 6, 8, 8, 8, 10, 12, 12, 12, 12, 16, 16, 20, 32)
UNGUIDED_SHARE = 0.25
_COARSENESS = 4
"""Coil fields are computed at every fourth voxel."""


class Examples(NamedTuple):
    """Images have the shape (batch, readout, phase)."""

    measured: Measured
    t1: Tensor
    """It may go on past the batch, with the first examples once more, now with decoys."""
    t2: Tensor
    full_scan: Tensor
    """The T2w with the noise that a full scan would have, which the intervals are to cover."""
    brain: Tensor


def loop_fields(points: Tensor, centres: Tensor, normals: Tensor, radii: Tensor) -> Tensor:
    """Return the magnetic fields of circular loops, as vectors along the last axis. The arguments broadcast.

    B = (3 (n.r) r + (2 a² - r²) n) / (r² + a²)^2.5 is exact on a loop's axis and far from it, and smooth in between.
    """
    offsets = points - centres
    squared, along = offsets.square().sum(-1, keepdim=True), (offsets * normals).sum(-1, keepdim=True)
    softened = squared + radii**2
    return (3 * along * offsets + (2 * radii**2 - squared) * normals) * softened.rsqrt() / softened.square()


def _coil_array(count: int, shape: tuple[int, ...], dice: Dice) -> Tensor:
    """Draw loops on a helmet around the head, and return their sensitivities in a strip, as (batch, coils, *shape).

    Lengths are in fields of view. The loops' places, sizes and tilts, the slice's height and its direction to the main
    field all vary.
    """

    def each(low: float, high: float) -> Tensor:
        return low + (high - low) * torch.rand(
            (dice.examples, count, 1, 1), generator=dice.generator, device=dice.device
        )

    rows, columns = (torch.linspace(-0.5, 0.5, size // _COARSENESS + 1, device=dice.device) for size in shape)
    x = dice.uniform(-0.3, 0.3) + rows[:, None] * dice.uniform(0.4, 1) * shape[0] / shape[1]
    points = torch.stack(torch.broadcast_tensors(x, columns, dice.normal(0.12)), -1)
    turns = torch.arange(count, device=dice.device)[:, None, None] + each(-1, 1) * dice.uniform(0, 0.7)
    azimuth, elevation = 2 * math.pi * (turns / count + dice.uniform()), each(-1, 1) * dice.uniform(0, 0.8)
    outwards = torch.stack([azimuth.cos() * elevation.cos(), azimuth.sin() * elevation.cos(), elevation.sin()], -1)
    centres = outwards * torch.stack([dice.uniform(0.5, 0.8) for _ in range(3)], -1)
    normals = functional.normalize(outwards + 0.2 * dice.noise(count, 1, 1, 3), dim=-1)
    radii = dice.log_uniform(0.1, 0.35) * each(0.8, 1.2)
    fields = loop_fields(points, centres, normals, radii[..., None])
    fields = torch.where(dice.chance(0.2)[..., None], fields.roll(1, -1), fields)  # The main field lies in the plane.
    delay = (points - centres).norm(dim=-1) * dice.uniform(-6, 6)  # At 3 T the wavelength is about a field of view.
    coarse = torch.complex(fields[..., 0], -fields[..., 1]) * torch.polar(radii.square(), delay + each(0, 2 * math.pi))
    coupling = torch.view_as_complex(dice.noise(count, count, 2)) * dice.uniform(0, 0.4)[:, 0] / count**0.5
    coarse = coarse.flatten(2) + coupling @ coarse.flatten(2)
    if count > MAX_VIRTUAL_COILS:
        coarse = torch.linalg.eigh(coarse @ coarse.mH).eigenvectors[..., -MAX_VIRTUAL_COILS:].mH @ coarse
    parts = (each.unflatten(2, (len(rows), len(columns))) for each in (coarse.real, coarse.imag))
    return torch.complex(*(functional.interpolate(each, shape, mode="bilinear", align_corners=True) for each in parts))


def _phase(t2: Tensor, brain: Tensor, dice: Dice) -> Tensor:
    """Draw a phase in radians: smooth in most, and in some rough as near air, or tied to tissue as in fat and fluid."""
    smooth = dice.field((2, 4)) * dice.uniform(0, 1) + dice.uniform(0, 2 * math.pi)
    rough = dice.field((5, 14)) * dice.log_uniform(0.02, 0.4) + dice.field((14, 44)) * dice.log_uniform(0.01, 0.15)
    of_tissue = t2 * dice.normal(0.12) + (1 - brain) * dice.normal(0.4)
    return smooth + rough * dice.chance(0.45) + of_tissue * dice.chance(0.25)


def _head(like: Tensor, dice: Dice) -> Tensor:
    """Mark a band across the strip, so that air lies on both sides of the anatomy, as it does in a slice."""
    x, y = (torch.linspace(-1, 1, size, device=like.device) for size in like.shape[-2:])
    left, right = (dice.uniform(0.5, 1.05) + dice.normal(0.08) * x[:, None] for _ in range(2))
    return (torch.minimum(y + left, right - y) * like.shape[-1] / 4).clamp(0, 1)


def _complex_noise(dice: Dice, *shape: int) -> Tensor:
    return torch.view_as_complex(dice.noise(*shape, 2)) / 2**0.5


def _normalised(maps: Tensor) -> Tensor:
    return maps * _power(maps).rsqrt()


def _power(maps: Tensor) -> Tensor:
    return (maps.real.square() + maps.imag.square()).sum(1, keepdim=True) + 1e-20


def _estimated(maps: Tensor, t2: Tensor, reach: int, dice: Dice) -> Tensor:
    """Return maps as a calibration would find them: a little wrong, and zero from some way outside the object."""
    smooth = torch.stack([dice.field((2, 6))[:, 0] for _ in range(4)], 1).flatten(2) + 0j
    errors = (_complex_noise(dice, maps.shape[1], 4) @ smooth).reshape(maps.shape) / (4 * maps.shape[1]) ** 0.5
    near = (t2 > 0.02).float()
    for window in ((2 * reach + 1, 1), (1, 2 * reach + 1)):
        near = functional.max_pool2d(near, window, 1, (window[0] // 2, window[1] // 2))
    return _normalised(maps + errors * dice.log_uniform(0.001, 0.03)) * torch.maximum(near, dice.chance(0.2))


def without_some_guides(t1: Tensor, dice: Dice) -> Tensor:
    """Blank the T1w of some examples, and of their repetitions with decoys, so that one model serves both cases."""
    is_guided = ~dice.chance(UNGUIDED_SHARE)[:, 0]
    return t1 * torch.cat([is_guided, is_guided])[: len(t1)]


def simulated_examples(patches: Patches, rng: np.random.Generator, generator: torch.Generator) -> Examples:
    """Scan patches of one slice each. The lines and the number of coils are the same throughout a batch."""
    dice, shape, count = Dice(generator, len(patches.t2)), tuple(patches.t2.shape[-2:]), int(rng.choice(COIL_COUNTS))
    head, fields = _head(patches.t2, dice), _coil_array(count, shape, dice)
    brightness = _power(fields).log() / 2
    shading = ((brightness - brightness.mean((2, 3), keepdim=True)) * dice.uniform(-0.5, 0.8).clamp(min=0)).exp()
    scale = head * shading.clamp(0.3, 2) * dice.uniform(0.8, 1.1)
    t2, maps = patches.t2 * scale, _normalised(fields)
    noise = dice.log_uniform(0.004, 0.035) * (1 + 4 * dice.chance(0.5 if count == 1 else 0.06))
    waves = line_waves(shape[1], random_lines(shape[1], count, rng)).to(dice.device)
    lines = (maps * torch.polar(t2, _phase(t2, patches.brain, dice))) @ waves
    lines += _complex_noise(dice, *lines.shape[1:]) * noise * dice.normal(0.15).exp()
    maps = _estimated(maps, t2, int(rng.integers(2, 14)), dice) if count > 1 else torch.ones_like(maps)
    full_scan = (t2 + _complex_noise(dice, *t2.shape[1:]) * noise).abs()
    t1 = without_some_guides((patches.t1 * torch.cat([head, head])[: len(patches.t1)])[:, 0], dice)
    brain = patches.brain * (head == 1)
    return Examples(Measured(lines, maps, waves, noise[:, 0]), t1, t2[:, 0], full_scan[:, 0], brain[:, 0])


def measured_examples(
    strips: tuple[Tensor, ...], acquired: np.ndarray, rng: np.random.Generator, generator: torch.Generator
) -> Examples:
    """Under-sample strips of a real full scan, which has the frequencies `acquired`.

    `strips` holds the coil images, the maps, the T1w, the brain mask and the noise.
    """
    coil_images, maps, t1, brain, noise = strips
    size = t1.shape[-1]
    waves = line_waves(size, np.intersect1d(random_lines(size, maps.shape[1], rng), acquired)).to(t1.device)
    t2, t1 = torch.linalg.vecdot(maps, coil_images, dim=1).abs(), without_some_guides(t1, Dice(generator, len(t1)))
    return Examples(Measured(coil_images @ waves, maps, waves, noise), t1, t2, t2, brain)
