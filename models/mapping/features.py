"""What a mapping network sees of a scan. Scans have the shape (batch, trains, readout, phase)."""

from dataclasses import dataclass
from functools import lru_cache
from math import dist

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from models.mapping.field_map import at_true_places, blurred, displacement, field_map, follow_field
from models.mapping.separation import WINDOW, carriers, echo_distance, phasor, power, separate, to_image
from models.physics.echoes import echoes, main_echoes
from models.physics.protocol import Protocol

BACKGROUND = 0.05
"""Where the echoes are weaker than this share of the tissue's, there is nothing to map."""
WEAK = 0.05
"""Secondary echoes under this share of the strongest main one are ignored."""
MAX_SECONDARIES = 12


@dataclass(frozen=True)
class _Secondary:
    """A pathway's states are a sum of the main echoes' states, so its phase is the same sum of their phases."""

    exponents: tuple[int, ...]
    turn: complex
    train: int
    reference: int
    """The index of the main echo whose decay is most like its own."""


@lru_cache(16)
def _secondaries(protocol: Protocol) -> tuple[list[_Secondary], list[tuple[int, ...]]]:
    """Return the secondary echoes that stand apart in k-space, and the beats of those in a main echo's window.

    A beat is given by the exponents of the main echoes' phasors whose product it is.
    """
    main, apart, beats = main_echoes(protocol), [], []
    for echo in sorted(echoes(protocol), key=lambda echo: -echo.amplitude):
        if echo.main or echo.amplitude < WEAK * max(each.amplitude for each in main):
            continue
        own = [n for n, each in enumerate(main) if each.train == echo.train]
        states, exponents = np.array([main[n].states for n in own]).reshape(-1, len(echo.states)), np.zeros(len(main))
        exponents[own] = np.linalg.lstsq(states.T, echo.states)[0].round()
        if (exponents[own] @ states != echo.states).any():
            continue
        nearest = min(own, key=lambda n: dist(main[n].position, echo.position))
        if dist(main[nearest].position, echo.position) < WINDOW * echo_distance(protocol):
            exponents[nearest] -= 1
            beats.append(max(tuple(int(sign * each) for each in exponents) for sign in (1, -1)))
        else:
            alike = min(
                own,
                key=lambda n: (
                    abs(main[n].dephasing_time - echo.dephasing_time) + abs(main[n].echo_time - echo.echo_time)
                ),
            )
            turn = complex(np.exp(1j * (echo.phase - exponents @ [each.phase for each in main])))
            apart.append(_Secondary(tuple(map(int, exponents)), turn, echo.train, alike))
    return apart[:MAX_SECONDARIES], list(dict.fromkeys(beats))[:MAX_SECONDARIES]


def _product(phasors: Tensor, exponents: tuple[int, ...]) -> Tensor:
    result = torch.ones_like(phasors[:, 0])
    for number, exponent in enumerate(exponents):
        for _ in range(abs(exponent)):
            result = result * (phasors[:, number] if exponent > 0 else phasors[:, number].conj())
    return result


def tissue_level(magnitudes: Tensor) -> Tensor:
    """Return the brightness of a slice's tissue: the mean of its magnitudes, weighted by their squares."""
    weights = magnitudes.square()
    return (weights * magnitudes).sum((1, 2, 3), keepdim=True) / weights.sum((1, 2, 3), keepdim=True).clamp(min=1e-30)


def scaled(kspace: Tensor) -> Tensor:
    """Zero the outermost lines, which scanners often skip, and scale k-space so that its image is near one."""
    inner = functional.pad(kspace[..., 1:, 2:], (2, 0, 1, 0))
    peak = torch.view_as_real(inner).abs().flatten(1).amax(1).clamp(min=1e-30).view(-1, 1, 1, 1)
    return inner * (kspace[0, 0].numel() / 8 / peak).clamp(max=1e30)


def echo_features(kspace: Tensor, protocol: Protocol) -> Tensor:
    """Return channels that change with neither the scan's scale nor its global phase.

    Main echoes give their log magnitudes, the phase between them, and the fine detail that their windows leave out.
    Secondary echoes give the flip angle, which is otherwise confounded with decay; those that hide under a main
    echo give the phase of their beat with it.
    """
    parts, trains = separate(scaled(kspace), protocol), [echo.train for echo in main_echoes(protocol)]
    powers = power(parts.echoes)
    magnitudes, local = powers.sqrt(), powers.mean(1, keepdim=True).sqrt()
    level = tissue_level(local).clamp(min=1e-12)
    floor = 0.02 * level
    phasors = parts.echoes * (1 / (magnitudes + 0.2 * floor))
    steps = phasors[:, 1:] * phasors[:, :-1].conj() * carriers(-parts.positions.diff(dim=1), kspace.shape)
    steps = steps * (steps * magnitudes[:, 1:]).sum((2, 3), keepdim=True).sgn().conj()
    detail = parts.rest[:, trains] * phasors.conj() * (2 / (local + 5 * floor))
    channels = [(local / level + 0.02).log(), 2 * ((magnitudes + floor) / (local + floor)).log()]
    channels += [steps.real, steps.imag, detail.real, detail.imag]

    beats = [torch.view_as_real(_product(phasors, each)).movedim(-1, 1) for each in _secondaries(protocol)[1]]
    channels += [*beats, *_flip_angle_channels(parts.rest, phasors, magnitudes, floor, protocol)]
    return torch.cat([*channels, displacement(parts.echoes, level, protocol)], 1)


def _flip_angle_channels(
    rest: Tensor, phasors: Tensor, magnitudes: Tensor, floor: Tensor, protocol: Protocol
) -> list[Tensor]:
    """Return the smoothed ratio of each secondary echo to a main one, which rises with the flip angle."""
    if not (apart := _secondaries(protocol)[0]):
        return []
    signals = [(rest[:, each.train] * (each.turn * _product(phasors, each.exponents)).conj()).real for each in apart]
    weights = magnitudes[:, [each.reference for each in apart]]
    sums = torch.stack([torch.stack(signals, 1) * weights, weights.square() + floor.square()])
    return [8 * torch.div(*blurred(sums, width)) for width in (0.03, 0.1)]


def aligned_features(kspace: Tensor, protocol: Protocol) -> Tensor:
    """Return channels like those of `echo_features`, with each echo followed along a field map and moved back by it.

    Steep B0 then leaves an echo in its window, and trains of opposite blips overlie each other. Further channels give
    the field's slopes, and how much of each train's outermost echoes was sampled.
    """
    main, kspace = main_echoes(protocol), scaled(kspace)
    trains, first = [echo.train for echo in main], separate(kspace, protocol).echoes
    level = tissue_level(power(first).mean(1, keepdim=True).sqrt()).clamp(min=1e-12)
    b0, floor = field_map(kspace, first, level, protocol), 0.02 * level
    followed = follow_field(kspace, b0, protocol)
    echoes = followed.echoes * phasor(followed.field_phases)
    rest = to_image(kspace).index_add(1, torch.tensor(trains, device=kspace.device), -echoes)
    magnitudes = power(echoes).sqrt()
    phasors = echoes * (1 / (magnitudes + 0.2 * floor))
    detail = rest[:, trains] * phasors.conj() * (2 / (magnitudes + 15 * floor))
    logs = ((at_true_places(magnitudes, followed.moved) * followed.stretch + floor) / level).log()
    channels = [logs.mean(1, keepdim=True), 2 * (logs - logs.mean(1, keepdim=True))]
    channels += [at_true_places(part, followed.moved) for part in (detail.real, detail.imag)]
    for exponents in _secondaries(protocol)[1]:
        beat = torch.view_as_real(_product(phasors, exponents)).movedim(-1, 1)
        channels.append(at_true_places(beat, followed.moved[:, np.flatnonzero(exponents)[:1]]))
    channels += _flip_angle_channels(rest, phasors, magnitudes, floor, protocol)
    outermost = [number for number, echo in enumerate(main) if abs(echo.position[1]) > protocol.matrix[1] / 4]
    slopes = [(slope / 8).tanh() for slope in torch.gradient(b0, dim=(-2, -1))]
    return torch.cat([*channels, *slopes, 1 - followed.sampled[:, outermost]], 1)


def complex_features(kspace: Tensor) -> Tensor:
    """Return the papers' input: the real and imaginary image over its peak."""
    image = to_image(scaled(kspace))
    image = image / power(image).amax((1, 2, 3), keepdim=True).sqrt().clamp(min=1e-30)
    return torch.cat([image.real, image.imag], 1)


def has_signal(kspace: Tensor, protocol: Protocol) -> Tensor:
    """Mark where there is signal, as (batch, 1, readout, phase). All slices set the level, so an empty one stays so."""
    whole = separate(kspace / kspace.abs().max().clamp(min=1e-30), protocol)
    local = power(whole.echoes).mean(1, keepdim=True).sqrt()
    return local > BACKGROUND * tissue_level(local.transpose(0, 1))
