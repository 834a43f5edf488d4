"""B0 from the phase between echoes, and the distortion that it causes along phase encoding."""

import math
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional

from models.mapping.separation import carriers, power
from models.physics.echoes import main_echoes, stays_distorted
from models.physics.protocol import Protocol

CELL = 4
"""The field is solved for on cells of this many voxels a side."""
ITERATIONS = 10
MIN_GAP = 0.003
"""Echoes nearer in dephasing time than this say too little of B0."""


@lru_cache(16)
@torch.inference_mode(False)
def _gaussian(size: int, width: float, device: torch.device) -> Tensor:
    """Return the weights (voxels, cells) of a Gaussian whose sigma is `width` of the field of view."""
    distance = (torch.arange(size)[:, None] - (torch.arange(size // CELL) * CELL + (CELL - 1) / 2)) / (width * size)
    return functional.normalize(torch.exp(-distance.square().clamp(max=40) / 2), 1, dim=1).to(device)


def _cells(values: Tensor) -> Tensor:
    return functional.avg_pool2d(values.flatten(0, -3), CELL).unflatten(0, values.shape[:-2])


def _spread(cells: Tensor, width: float) -> Tensor:
    read, phase = (_gaussian(size * CELL, width, cells.device) for size in cells.shape[-2:])
    return read @ cells @ phase.T


def blurred(values: Tensor, width: float) -> Tensor:
    """Smooth images with a Gaussian whose sigma is `width` of the field of view."""
    return _spread(_cells(values), width)


@lru_cache(8)
@torch.inference_mode(False)
def _modes(size: int, device: torch.device) -> tuple[Tensor, ...]:
    """Return the central difference along an axis, and the eigenvalues and eigenvectors of its Laplacian."""
    identity = torch.eye(size, device=device)
    forward = identity.diff(dim=0)
    return torch.gradient(identity, dim=0)[0], *torch.linalg.eigh(forward.T @ forward)


def _integrated(slopes: Tensor, trust: Tensor) -> Tensor:
    """Return the field that has these (2, batch, x, y) slopes where they are trusted, by repeated Poisson solves."""
    (along_x, x_values, x_modes), (along_y, y_values, y_modes) = (_modes(n, slopes.device) for n in slopes.shape[-2:])
    inverse = 1 / (x_values[:, None] + y_values + 1e-4)
    field = torch.zeros_like(slopes[0])
    for _ in range(ITERATIONS):
        missing = trust * (slopes - torch.stack([along_x @ field, field @ along_y.T]))
        source = along_x.T @ missing[0] + missing[1] @ along_y
        field = field + x_modes @ (x_modes.T @ source @ y_modes * inverse) @ y_modes.T
    return field


def displacement(echoes: Tensor, level: Tensor, protocol: Protocol) -> Tensor:
    """Return by how many voxels B0 has moved each voxel of the image, with shape (batch, 1, readout, phase).

    The field's mean cannot be told from the pulses' phases, and is taken as zero: scanners tune to it.
    The result is zero where the protocol does not encode B0, or where its trains are distorted differently.
    """
    main, paces = main_echoes(protocol), {train.line_time / train.blip for train in protocol.trains if train.blip}
    gaps = torch.tensor([echo.dephasing_time for echo in main], device=echoes.device).diff().view(-1, 1, 1)
    if stays_distorted(protocol) or len(paces) != 1 or (gaps.abs() < MIN_GAP).any():
        return torch.zeros_like(echoes[:, :1].real)
    nominal = torch.tensor([echo.position for echo in main], device=echoes.device)
    steps = echoes[:, 1:] * echoes[:, :-1].conj() * carriers(-nominal.diff(dim=0), echoes.shape) * (1 / level.square())
    turns = torch.stack([steps.roll(-1, axis) * steps.roll(1, axis).conj() for axis in (-2, -1)])
    turns = torch.complex(_cells(turns.real), _cells(turns.imag))
    weights = power(turns) ** 0.25
    slopes = (weights * turns.angle() / gaps).sum(2) / weights.sum(2).clamp(min=1e-12) * (-CELL / 4 / math.pi)
    trust = weights.sum(2) / (weights.sum(2) + 0.1)
    hertz, tissue = _integrated(slopes, trust), trust.mean(0) ** 4
    hertz = hertz - (hertz * tissue).sum((1, 2), keepdim=True) / tissue.sum((1, 2), keepdim=True).clamp(min=1e-12)
    return _spread(hertz, 0.015)[:, None] * (paces.pop() * echoes.shape[-1] / protocol.field_of_view[1])


def _looked_up(values: Tensor, positions: Tensor) -> Tensor:
    """Interpolate linearly along the last axis."""
    positions = positions.clamp(0, values.shape[-1] - 1.001).expand_as(values)
    lower = positions.long()
    return values.gather(-1, lower).lerp(values.gather(-1, lower + 1), positions - lower)


def undistorted(images: Tensor, moved: Tensor) -> Tensor:
    """Move voxels back along the phase axis. `moved` is known where they ended up, so this needs an iteration."""
    home = torch.arange(images.shape[-1], device=images.device)
    positions = home + moved
    for _ in range(2):
        positions = home + _looked_up(moved, positions)
    return _looked_up(images, positions)
