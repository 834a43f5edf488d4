"""Taking overlapping echoes apart in k-space. Scans have the shape (batch, trains, readout, phase)."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from math import dist

import torch
from torch import Tensor
from torch.nn import functional

from models.physics.echoes import Echo, decay_times, main_echoes, varying_decays
from models.physics.protocol import Protocol

WINDOW = 0.42
"""The radius of an echo's window is this share of the distance between the two nearest echoes."""
SEARCH = 0.4
"""How far an echo is looked for from its nominal place, in the same unit."""


@dataclass(frozen=True)
class Separated:
    echoes: Tensor
    """Each main echo's low-resolution image, still on its carrier wave: (batch, echoes, readout, phase)."""
    rest: Tensor
    """What lies outside all the windows, by train."""
    positions: Tensor
    """Where each main echo was found, in samples from the centre of k-space, with shape (batch, echoes, 2)."""


def echo_distance(protocol: Protocol) -> float:
    """Return the distance in samples between the two nearest main echoes of one train."""
    pairs = combinations(main_echoes(protocol), 2)
    distances = [dist(a.position, b.position) for a, b in pairs if a.train == b.train]
    return min(distances, default=min(protocol.matrix) / 2)


def _offsets(size: int, device: torch.device) -> Tensor:
    return torch.arange(size, device=device) - size // 2


def _squared_distance(positions: Tensor, shape: torch.Size) -> Tensor:
    read, phase = (_offsets(shape[axis - 2], positions.device) - positions[..., axis, None] for axis in (0, 1))
    return read[..., :, None] ** 2 + phase[..., None, :] ** 2


def _smoothed(spectrum: Tensor) -> Tensor:
    for _ in range(2):
        spectrum = functional.avg_pool2d(spectrum, 3, stride=1, padding=1)
    return spectrum


def _peaks(spectra: Tensor, main: Sequence[Echo], protocol: Protocol) -> tuple[Tensor, Tensor]:
    nominal = torch.tensor([echo.position for echo in main], device=spectra.device)
    near = _squared_distance(nominal, spectra.shape) <= (SEARCH * echo_distance(protocol)) ** 2
    heights, flat = (spectra * near).flatten(2).max(-1)
    rows, columns = spectra.shape[-2:]
    return torch.stack([flat // columns - rows // 2, flat % columns - columns // 2], -1), heights


def locate_echoes(spectrum: Tensor, protocol: Protocol) -> tuple[Tensor, Tensor]:
    """Return the position and the height of the peak of k-space power near each main echo's nominal place."""
    main = main_echoes(protocol)
    return _peaks(_smoothed(spectrum)[:, [echo.train for echo in main]], main, protocol)


def follow_echoes(images: Tensor, b0: Tensor, main: Sequence[Echo], protocol: Protocol) -> Tensor:
    """Separate echoes after taking B0's phase off each, so that a slope of B0 cannot move one out of its window.

    `images` and `b0` have a channel for each echo, or one for all: its train's image, and B0 in Hz as that shows it.
    """
    angles = 2 * torch.pi * b0.new_tensor([echo.dephasing_time for echo in main]).view(-1, 1, 1) * b0
    kspace = to_kspace(images * phasor(angles))
    positions, _ = _peaks(power(kspace), main, protocol)
    return to_image(kspace * echo_window(positions, kspace.shape, protocol))


def phasor(angles: Tensor) -> Tensor:
    """Return exp(i angles), several times faster than the complex exponential does."""
    return torch.complex(angles.cos(), angles.sin())


def to_image(kspace: Tensor) -> Tensor:
    plane = (-2, -1)
    return torch.fft.fftshift(torch.fft.ifft2(torch.fft.ifftshift(kspace, plane)), plane)


def to_kspace(images: Tensor) -> Tensor:
    plane = (-2, -1)
    return torch.fft.fftshift(torch.fft.fft2(torch.fft.ifftshift(images, plane)), plane)


def echo_window(positions: Tensor, shape: torch.Size, protocol: Protocol) -> Tensor:
    """Return the soft round window of k-space around each of the positions."""
    spread = _squared_distance(positions, shape) / (WINDOW * echo_distance(protocol)) ** 2
    return torch.exp(-spread.square().clamp(max=30))


def separate(kspace: Tensor, protocol: Protocol) -> Separated:
    """Cut each main echo out of k-space with a window at its measured place."""
    trains = [echo.train for echo in main_echoes(protocol)]
    positions, _ = locate_echoes(power(kspace), protocol)
    echoes = to_image(kspace[:, trains] * echo_window(positions, kspace.shape, protocol))
    rest = to_image(kspace).index_add(1, torch.tensor(trains, device=kspace.device), -echoes)
    return Separated(echoes, rest, positions)


def carriers(positions: Tensor, shape: torch.Size) -> Tensor:
    """Return the waves that echoes at these places of k-space put on an image."""
    read, phase = (
        torch.exp(2j * torch.pi / size * positions[..., axis, None] * _offsets(size, positions.device))
        for axis, size in enumerate(shape[-2:])
    )
    return read[..., :, None] * phase[..., None, :]


def power(values: Tensor) -> Tensor:
    """Return the squared magnitude, several times faster than through `abs`."""
    return (values * values.conj()).real


def fit_echoes(kspace: Tensor, protocol: Protocol) -> Tensor:
    """Return the baseline's maps in seconds: a weighted log-linear fit to the separated echoes at nominal flips."""
    main, maps, times = main_echoes(protocol), varying_decays(protocol), decay_times(protocol)
    design = torch.tensor([[1.0] * len(main), *(times[name] for name in maps)], device=kspace.device).T.double()
    magnitudes = separate(kspace, protocol).echoes.abs().movedim(1, -1).double()
    magnitudes = (magnitudes / magnitudes.amax((1, 2, 3), keepdim=True).clamp(min=1e-30)).clamp(min=1e-4)
    logs = (magnitudes / torch.tensor([echo.amplitude for echo in main], device=kspace.device)).log()
    weighted = magnitudes[..., None] ** 2 * design
    solution = torch.linalg.solve(weighted.mT @ design, (weighted * logs[..., None]).sum(-2))
    return (1 / (-solution[..., 1:]).clamp(1 / 0.65, 1 / 0.005)).movedim(-1, 1).float()
