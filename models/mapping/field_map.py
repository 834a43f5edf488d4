"""B0 from the phase between echoes, and the distortion that it causes along phase encoding."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from models.mapping.separation import carriers, follow_echoes, power, to_image
from models.physics.echoes import Echo, main_echoes, stays_distorted
from models.physics.protocol import Protocol

CELL = 4
"""The field is solved for on cells of this many voxels a side."""
ITERATIONS = 10
ALIGNING_STEPS = 6
FOLLOWED_ECHOES = (1, 1, 2, 4, 4)
"""Each pass of `field_map` uses this many echoes, beginning with those that B0 moves least."""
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


def paces(protocol: Protocol) -> list[float]:
    """Return, for each train, by how many voxels one Hz of off-resonance moves its image along the phase axis."""
    voxel = protocol.field_of_view[1] / protocol.matrix[1]
    return [train.line_time / train.blip / voxel if train.blip else 0.0 for train in protocol.trains]


def _field_from_phases(steps: Tensor, gaps: Tensor, keeps_slope: bool = True) -> Tensor:
    """Return B0 in Hz, less its mean, from images whose phase it has turned for `gaps` seconds."""
    turns = torch.stack([steps.roll(-1, axis) * steps.roll(1, axis).conj() for axis in (-2, -1)])
    turns = torch.complex(_cells(turns.real), _cells(turns.imag))
    weights = power(turns) ** 0.25
    slopes = (weights * turns.angle() / gaps).sum(2) / weights.sum(2).clamp(min=1e-12) * (-CELL / 4 / math.pi)
    trust = weights.sum(2) / (weights.sum(2) + 0.1)
    if not keeps_slope:
        slopes = slopes - (slopes * trust**4).sum((2, 3), keepdim=True) / (trust**4).sum((2, 3), keepdim=True).clamp(
            min=1e-12
        )
    hertz, tissue = _integrated(slopes, trust), trust.mean(0) ** 4
    hertz = hertz - (hertz * tissue).sum((1, 2), keepdim=True) / tissue.sum((1, 2), keepdim=True).clamp(min=1e-12)
    return _spread(hertz, 0.015)[:, None]


def _field_from_steps(echoes: Tensor, level: Tensor, main: Sequence[Echo]) -> Tensor:
    """Return B0 in Hz, less its mean, from the phase between successive echoes. It lies where the echoes show it."""
    gaps = torch.tensor([echo.dephasing_time for echo in main], device=echoes.device).diff().view(-1, 1, 1)
    nominal = torch.tensor([echo.position for echo in main], device=echoes.device)
    steps = echoes[:, 1:] * echoes[:, :-1].conj() * carriers(-nominal.diff(dim=0), echoes.shape) * (1 / level.square())
    return _field_from_phases(steps, gaps)


def _field_from_one_echo(image: Tensor, level: Tensor, echo: Echo) -> Tensor:
    """Return the local structure of B0 from one echo's own phase, which also holds the smooth phase of the receiver."""
    plain = image * carriers(-level.new_tensor([echo.position]), image.shape) * (1 / level)
    return _field_from_phases(plain, level.new_tensor(echo.dephasing_time), keeps_slope=False)


def _steps_show_b0(main: Sequence[Echo]) -> bool:
    return len(main) > 1 and all(abs(a.dephasing_time - b.dephasing_time) >= MIN_GAP for a, b in pairwise(main))


def displacement(echoes: Tensor, level: Tensor, protocol: Protocol) -> Tensor:
    """Return by how many voxels B0 has moved each voxel of the image, with shape (batch, 1, readout, phase).

    The field's mean cannot be told from the pulses' phases, and is taken as zero: scanners tune to it.
    The result is zero where the protocol does not encode B0, or where its trains are distorted differently.
    """
    main, distinct = main_echoes(protocol), set(paces(protocol)) - {0}
    if stays_distorted(protocol) or len(distinct) != 1 or not _steps_show_b0(main):
        return torch.zeros_like(echoes[:, :1].real)
    return _field_from_steps(echoes, level, main) * distinct.pop()


def _plane_from_opposite_blips(echoes: Tensor, field: Tensor, protocol: Protocol) -> Tensor:
    """Return the plane that has to be added to a field for two echoes of opposite blips to overlie each other.

    The phase between echoes leaves that plane open, since errors of the pulses and gradients add one as well.
    Its slope along readout is left alone, since the shear that this causes is easily mistaken for shading.
    """
    main, pace = main_echoes(protocol), paces(protocol)
    pairs = [(a, b) for a in main for b in main if pace[a.train] > 0 > pace[b.train]]
    if not pairs:
        return torch.zeros_like(field)
    alike = min(pairs, key=lambda p: abs(p[0].echo_time - p[1].echo_time) + sum(abs(e.dephasing_time) for e in p))
    images = power(echoes[:, [main.index(echo) for echo in alike]]).sqrt()
    images = images * (images.sum((2, 3), keepdim=True) / images.square().sum((2, 3), keepdim=True).clamp(min=1e-30))
    images, rates = images / (images + 0.7), field.new_tensor([pace[echo.train] for echo in alike]).view(2, 1, 1)
    ones = torch.ones_like(field[0, 0])
    basis = torch.stack([ones, ones * torch.linspace(-1, 1, field.shape[-1], device=field.device)])
    sparse, terms = basis[:, ::CELL].flatten(1), field.new_zeros(len(field), 2)
    for _ in range(ALIGNING_STEPS):  # Gauss-Newton, on one column of each cell.
        trial = field[..., ::CELL, :] + (terms @ sparse).view_as(field[..., ::CELL, :])
        moved = at_true_places(images[..., ::CELL, :], trial * rates)
        jacobian = (torch.gradient(moved, dim=-1)[0] * rates).diff(dim=1).flatten(2) * sparse
        normal = jacobian @ jacobian.mT + 1e-6 * torch.eye(2, device=field.device)
        terms = (terms - torch.linalg.solve(normal, jacobian @ moved.diff(dim=1).flatten(1)[..., None])[..., 0]).clamp(
            -150, 150
        )
    return (terms @ basis.flatten(1)).view_as(field)


def _continued_outwards(field: Tensor, brightness: Tensor) -> Tensor:
    """Replace a field where there is no signal by a wide mean of it. Noise there would fold the head into the air."""
    weight = blurred(brightness / (brightness + 0.04), 0.015).square()
    outside = blurred(weight * field, 0.06) / blurred(weight, 0.06).clamp(min=1e-12)
    return outside.lerp(field, (4 * weight).clamp(max=1))


def field_map(kspace: Tensor, echoes: Tensor, level: Tensor, protocol: Protocol) -> Tensor:
    """Return B0 in Hz at the spins' true places, as (batch, 1, readout, phase), or zero if the protocol hides it.

    Each pass follows the echoes further into steep fields. Without opposite blips, the mean is taken as zero.
    """
    main = main_echoes(protocol)
    by_train = [[n for n, echo in enumerate(main) if echo.train == train] for train in range(len(protocol.trains))]
    numbers = next((each for each in by_train if _steps_show_b0([main[n] for n in each])), None)
    if numbers is None or stays_distorted(protocol):
        return torch.zeros_like(echoes[:, :1].real)
    own, train = sorted((main[n] for n in numbers), key=lambda echo: abs(echo.dephasing_time)), main[numbers[0]].train
    image, seen = to_image(kspace[:, train, None]), torch.zeros_like(echoes[:, :1].real)
    for count in FOLLOWED_ECHOES:
        followed = follow_echoes(image, seen, own[:count], protocol)
        if count > 1:
            seen = seen + _field_from_steps(followed, level, own[:count])
        elif abs(own[0].dephasing_time) >= MIN_GAP:
            seen = seen + _field_from_one_echo(followed, level, own[0])
    pace, seen = (
        paces(protocol)[train],
        _continued_outwards(seen, power(echoes[:, numbers]).mean(1, keepdim=True) / level.square()),
    )
    seen = seen + _plane_from_opposite_blips(echoes, undistorted(seen, seen * pace), protocol)
    return undistorted(seen, seen * pace)


class Followed(NamedTuple):
    """The main echoes, separated along a field map. Each tensor has the shape (batch, echoes, readout, phase)."""

    echoes: Tensor
    """Each echo's image where its train shows it, with its carrier wave but without B0's phase."""
    field_phases: Tensor
    """The phase in radians that B0 had given it."""
    moved: Tensor
    """By how many voxels B0 has moved it, known at the spins' true places."""
    stretch: Tensor
    """The factor by which that has stretched it, and so dimmed it."""
    sampled: Tensor
    """The share of it that was sampled: a slope of B0 can move an echo past the edge of k-space."""


def follow_field(kspace: Tensor, b0: Tensor, protocol: Protocol) -> Followed:
    """Separate the main echoes of all trains, given B0 in Hz at the spins' true places."""
    main, lines = main_echoes(protocol), b0.shape[-1]
    trains = [echo.train for echo in main]
    dephasing, nominal = b0.new_tensor([(echo.dephasing_time, echo.position[1]) for echo in main]).T[..., None, None]
    moved = b0.new_tensor(paces(protocol)).view(-1, 1, 1) * b0
    seen = undistorted(b0.expand_as(moved), -moved)[:, trains]
    stretch = (1 + torch.gradient(moved, dim=-1)[0]).clamp(0.3, 3)[:, trains]
    line = nominal - dephasing * torch.gradient(b0, dim=-1)[0] * lines / stretch
    echoes = follow_echoes(to_image(kspace)[:, trains], seen, main, protocol)
    return Followed(
        echoes, -2 * math.pi * dephasing * seen, moved[:, trains], stretch, ((lines / 2 - line.abs()) / 3).sigmoid()
    )


def at_true_places(images: Tensor, moved: Tensor) -> Tensor:
    """Move voxels back along the phase axis, where `moved` is known at their true places."""
    return _looked_up(images, torch.arange(images.shape[-1], device=images.device) + moved)


def _looked_up(values: Tensor, positions: Tensor) -> Tensor:
    """Interpolate linearly along the last axis."""
    positions = positions.clamp(0, values.shape[-1] - 1.001).expand(values.shape)
    lower = positions.long()
    return values.gather(-1, lower).lerp(values.gather(-1, lower + 1), (positions - lower).to(values.dtype))


def undistorted(images: Tensor, moved: Tensor) -> Tensor:
    """Move voxels back along the phase axis. `moved` is known where they ended up, so this needs an iteration."""
    home = torch.arange(images.shape[-1], device=images.device)
    positions = home + moved
    for _ in range(2):
        positions = home + _looked_up(moved, positions)
    return _looked_up(images, positions)
