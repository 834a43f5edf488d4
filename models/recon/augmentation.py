"""From crops of a few exams to what scanners deliver: patches of random pose, contrast, sharpness, lesions and noise.

All of it is batched, and runs on the device of the crops. Images have the shape (batch, slices, readout, phase).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from models.recon.sampling import Sampling

CROP = (192, 192)
"""A crop of this size holds a patch at any angle and scale."""
PATCH = (40, 128)
"""A patch is long along phase encoding, where the missing detail has to be inferred from far around."""
LESIONS, DECOYS = 3, 6


class Patches(NamedTuple):
    t1: Tensor
    """It may go on past the batch, with the first examples once more, now with decoys."""
    fast: Tensor
    t2: Tensor
    """The T2w without the noise that was added to it, which no network could predict."""
    noisy_t2: Tensor
    """What a full scan would have shown."""
    brain: Tensor


def _bumps(size: int, count: int, device: torch.device) -> Tensor:
    distances = torch.linspace(0, count - 1, size, device=device)[:, None] - torch.arange(count, device=device)
    return functional.normalize(torch.exp(-distances.square().clamp(max=20)), dim=1)


class Dice:
    """Draws random numbers for a batch: one for each example, shaped to broadcast over its images."""

    def __init__(self, generator: torch.Generator, examples: int) -> None:
        self.generator, self.examples, self.device = generator, examples, generator.device

    def uniform(self, low: float = 0.0, high: float = 1.0) -> Tensor:
        return low + (high - low) * torch.rand((self.examples, 1, 1, 1), generator=self.generator, device=self.device)

    def log_uniform(self, low: float, high: float) -> Tensor:
        return self.uniform(math.log(low), math.log(high)).exp()

    def normal(self, deviation: float) -> Tensor:
        return deviation * self.noise(1, 1, 1)

    def chance(self, probability: float) -> Tensor:
        return self.uniform() < probability

    def noise(self, *shape: int) -> Tensor:
        return torch.randn((self.examples, *shape), generator=self.generator, device=self.device)

    def field(self, cells: tuple[int, int]) -> Tensor:
        """Draw a smooth field of unit variance over the patch, from this many independent values along each axis."""
        across, along = (_bumps(size, count, self.device) for size, count in zip(PATCH, cells, strict=True))
        return across @ self.noise(1, *cells) @ along.T


def _coordinates(images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    slices, rows, columns = (torch.arange(size, device=images.device) for size in images.shape[1:])
    return slices[:, None, None], rows[:, None], columns


def _posed(crops: Tensor, spacing_mm: Tensor, dice: Dice) -> tuple[Tensor, Tensor, Tensor]:
    """Cut patches at a random angle and scale, and leave the T1w as far off as a registration may."""
    resampled = dice.chance(0.75)  # The others keep the sharpness that interpolation would take.
    turn = torch.where(dice.chance(0.6), dice.normal(0.2), dice.uniform(0, 2 * math.pi))
    angle = math.pi / 2 * dice.chance(0.3) + turn * resampled
    is_fine = spacing_mm[:, 1, None, None, None] < 0.75
    scale = torch.where(is_fine, dice.log_uniform(0.8, 1.5), dice.log_uniform(0.55, 1.35)) ** resampled
    x, y = (torch.arange(size, device=crops.device) - size // 2 for size in PATCH)
    x, y = (each * scale * (1 - 2 * dice.chance(0.5)) for each in (x[:, None], y))
    points = torch.stack([x * angle.sin() + y * angle.cos(), x * angle.cos() - y * angle.sin()], -1)[:, 0]
    error_mm = dice.noise(1, 1, 3) * torch.where(dice.chance(0.06), 1.0, 0.25 * dice.chance(0.4))
    error = error_mm / spacing_mm[:, None, None]

    def sampled(channel: int, at: Tensor, mode: str) -> Tensor:
        grid = (2 * at + 1) / CROP[0]
        return functional.grid_sample(crops[:, channel].float(), grid, mode, align_corners=False).clamp_(min=0)

    t1 = sampled(0, points + error[..., 1:], "bicubic")
    t1 = t1.lerp(torch.cat([t1[:, 1:], t1[:, -1:]], 1), error[..., :1].abs().clamp(max=1))
    images = torch.stack([t1, sampled(1, points, "bicubic"), sampled(2, points, "nearest")])
    t1, t2, brain = torch.where(dice.chance(0.5), images.flip(2), images)
    return t1, t2, brain


def _blob(like: Tensor, centre: list[Tensor], radius: Tensor, thickness: Tensor, dice: Dice) -> Tensor:
    """Return each voxel's share of an ellipsoid with an edge of random softness. Sizes are in voxels of the plane."""
    z, x, y = (axis - middle for axis, middle in zip(_coordinates(like), centre, strict=True))
    in_plane = (x * dice.normal(0.2).exp()).square() + ((y + x * dice.normal(0.3)) * dice.normal(0.2).exp()).square()
    distance = (in_plane + (z * thickness).square()).sqrt_()
    return (0.5 + (radius - distance) * dice.log_uniform(0.4, 3)).clamp_(0, 1)


def _t1_lesion_contrast(dice: Dice) -> Tensor:
    return torch.where(dice.chance(0.8), dice.uniform(-0.7, -0.12), dice.uniform(0.15, 0.6))


def _with_lesions(t1: Tensor, t2: Tensor, brain: Tensor, thickness: Tensor, dice: Dice) -> tuple[Tensor, Tensor]:
    """Add lesions that show in the T2w alone, in the T1w alone or in both: only the fast scan can vouch for one."""
    affected, texture = dice.chance(0.5), dice.field((7, 20))
    for number in range(LESIONS):
        radius = dice.log_uniform(1.2, 7 if number else 24)
        centre = [dice.uniform(0, size - 1) for size in t1.shape[1:]]
        share = _blob(t1, centre, radius * (1 + 0.2 * texture), thickness, dice) * brain * (affected & dice.chance(0.7))
        kind = dice.uniform()
        t1 = t1 * (1 + share * (_t1_lesion_contrast(dice) * (kind > 0.35)))
        level = torch.where(dice.chance(0.88), dice.uniform(0.65, 1.15), dice.uniform(0.05, 0.3)) * (1 + 0.08 * texture)
        t2 = t2.lerp(level, share * (dice.uniform(0.3, 1) * (kind < 0.75)))
    return t1, t2


def _with_decoys(t1: Tensor, brain: Tensor, dice: Dice) -> Tensor:
    """Give the T1w spots in its bright tissue that the T2w does not have. Small ones are the hardest to tell."""
    level = (t1 * brain).mean((1, 2, 3), keepdim=True) / brain.mean((1, 2, 3), keepdim=True).clamp(min=1e-3)
    places = torch.multinomial((brain * (t1 > level)).flatten(1) + 1e-9, DECOYS, generator=dice.generator)
    thickness = torch.where(dice.chance(0.7), 1.0, 3.3)
    for place in places.T:
        voxel = torch.unravel_index(place[:, None, None, None], t1.shape[1:])
        radius = 1.1 * (6 / 1.1) ** (dice.uniform() * dice.uniform().sqrt())
        spot = _blob(t1, [index + dice.uniform(-0.5, 0.5) for index in voxel], radius, thickness, dice)
        t1 = t1 * (1 + spot * _t1_lesion_contrast(dice))
    return t1


def _other_contrast(image: Tensor, strength: float, dice: Dice) -> Tensor:
    """Apply a random rising curve, as another sequence or field strength would, and a coil's shading."""
    strengths = strength * dice.chance(0.8)
    image = (image + 1e-6) ** (dice.normal(0.35) * strengths).exp()
    for waves in (2, 3):
        image = image + dice.uniform(-0.45, 0.45) * strengths * torch.sin(waves * math.pi * image) / (waves * math.pi)
    return image * (dice.normal(0.15) + dice.uniform(0, 0.12) * dice.field((2, 3))).exp()


def _with_contrast_agent(t1: Tensor, dice: Dice) -> Tensor:
    """Give some T1w images bright vessels in their dark spaces. The brain is then darker, since they set the scale."""
    vessels = (dice.field((16, 50)) - dice.uniform(0.6, 1.6)).clamp(0, 1) * (0.8 - t1).clamp(min=0) * dice.uniform(0, 4)
    return torch.where(dice.chance(0.1), (t1 + vessels) * dice.uniform(0.55, 1), t1)


def _frequencies(device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the frequencies of a patch's real FFT, in cycles per voxel."""
    return torch.fft.fftfreq(PATCH[0], device=device)[:, None], torch.fft.rfftfreq(PATCH[1], device=device)


def _other_sharpness(image: Tensor, blur_share: float, widest: float, dice: Dice) -> Tensor:
    """Blur some images along a random direction, as reslicing thick slices does, and sharpen some a little."""
    across, along = _frequencies(image.device)
    angle = math.pi / 2 * dice.chance(0.5) + dice.normal(0.2)
    directed = (across * angle.cos() + along * angle.sin()).square() * dice.uniform(0, widest).square()
    isotropic = (across.square() + along.square()) * dice.uniform(-0.12, 0.25)
    response = torch.exp(-2 * math.pi**2 * (directed * dice.chance(blur_share) + isotropic * dice.chance(0.4)))
    return torch.fft.irfft2(torch.fft.rfft2(image) * response, PATCH).clamp_(min=0)


def _noise(like: Tensor, deviation: Tensor, dice: Dice) -> Tensor:
    """Draw complex noise: white, or as smooth as it is on an interpolated grid."""
    across, along = (torch.fft.fftfreq(size, device=like.device) for size in PATCH)
    response = torch.exp(-(across[:, None].square() + along.square()) * dice.uniform(-8, 14).clamp(min=0))
    response = response * deviation / response.square().mean((2, 3), keepdim=True).sqrt()
    return torch.fft.ifft2(torch.view_as_complex(dice.noise(*like.shape[1:], 2)) * response, norm="ortho")


def _fast_scan(signal: Tensor, sampling: Sampling, dice: Dice) -> Tensor:
    """Take the magnitude of the central lines, with a smooth phase and what is left of a k-space filter in some."""
    phase = dice.field((2, 3)) * (dice.uniform(0, 0.9) * dice.chance(0.2))
    position_in_band = torch.linspace(-1, 1, len(sampling.lines), device=signal.device)
    leftover = 1 + dice.normal(0.08) * dice.chance(0.2) * position_in_band.square()
    return sampling.adjoint(sampling.forward(signal * torch.complex(phase.cos(), phase.sin())) * leftover).abs()


def training_patches(
    crops: Tensor, spacing_mm: Tensor, sampling: Sampling, decoyed: int, generator: torch.Generator
) -> Patches:
    """Make patches from crops of the T1w, T2w and brain mask, of shape (batch, 3, slices, *CROP).

    The first `decoyed` T1w patches are repeated at the end, with decoys.
    """
    dice = Dice(generator, len(crops))
    t1, t2, brain = _posed(crops, spacing_mm, dice)
    thickness = (spacing_mm[:, 0] / spacing_mm[:, 1])[:, None, None, None]
    t1, t2 = _with_lesions(t1, t2, brain, thickness, dice)
    stripped = dice.chance(0.25)
    t1_brain = torch.where(dice.chance(0.25), brain.roll((1, 2), (2, 3)), brain)  # Each may have had its own mask.
    t1_support = (t1 > 0.003) * torch.where(stripped | dice.chance(0.04), t1_brain, 1)
    t2_support = (t2 > 0.003) * torch.where(stripped, brain, 1)
    t1 = _other_sharpness(_with_contrast_agent(_other_contrast(t1, 1.0, dice), dice), 0.25, 1.6, dice)
    t2 = _other_sharpness(_other_contrast(t2, 0.5, dice), 0.12, 1.2, dice) * t2_support
    t1 = (
        t1 + dice.noise(*t1.shape[1:]) * dice.log_uniform(0.002, 0.02) * (1 + 3 * dice.chance(0.08))
    ).abs() * t1_support
    t1 = torch.where(dice.chance(0.015), t1.flip(2, 3), t1) * ~dice.chance(0.025)  # Some are useless, and some absent.
    signal = t2 + _noise(t2, dice.log_uniform(0.003, 0.03) * (1 + 2 * dice.chance(0.08)), dice) * t2_support
    if decoyed:
        t1 = torch.cat([t1, _with_decoys(t1[:decoyed], brain[:decoyed], Dice(generator, decoyed))])
    return Patches(t1, _fast_scan(signal, sampling, dice), t2, signal.abs(), brain)
