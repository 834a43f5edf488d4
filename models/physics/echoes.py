"""Where and when a protocol's echoes form, and how T2 and T2* weight them."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from models.physics.encoding import Encoding
from models.physics.pathways import Pathways, expand
from models.physics.protocol import Protocol, Train

MAP_NAMES = {"t2": "T2", "t2star": "T2*"}
MIN_DECAY_TIME_SPREAD = 0.01
"""A decay varies when it acts on the echoes for times that differ by this many seconds."""


@dataclass(frozen=True)
class Echo:
    """The point in a train at which one coherence pathway passes through the centre of its own k-space."""

    train: int
    """The index of the train that samples it."""
    pulse: int
    """The index of the pulse that excited it."""
    main: bool
    """Whether later excitations leave it alone and every refocusing pulse inverts it."""
    position: tuple[float, float]
    """Its distance in samples from the centre of k-space, along readout and phase."""
    echo_time: float
    """The seconds that it has spent in the transverse plane."""
    dephasing_time: float
    """The seconds for which B0 and T2' have acted on it. This is negative before its spin echo."""
    amplitude: float
    """Its share of M0, at the nominal flip angles and without relaxation."""
    phase: float
    """Its phase in radians, without off-resonance."""
    states: tuple[int, ...]
    """Its state after each pulse: transverse (1), transverse and conjugated (-1), or longitudinal (0)."""


class SampledPathways(NamedTuple):
    """The pathways that form an echo within one train."""

    pathways: Pathways
    positions: np.ndarray
    """Where each echo forms, in samples from the centre of k-space, with shape (pathways, 2)."""
    into_train: np.ndarray
    """The seconds from the train's first sample to each echo."""


def _sampled_by(train: Train, pathways: Pathways) -> SampledPathways:
    read, phase = (train.in_k_order(axis) for axis in np.moveaxis(train.trajectory(), -1, 0))
    line = -(pathways.k[:, 1] + phase[0, 0]) / (abs(train.blip) or np.inf)
    row = np.rint(line).astype(int)
    sample = -(pathways.k[:, 0] + read[0].take(row, mode="clip")) / train.read_step
    column = np.rint(sample).astype(int)
    inside = (row >= 0) & (row < train.lines) & (column >= 0) & (column < train.samples)
    positions = np.column_stack([sample - train.samples // 2, line - train.lines // 2])
    times = train.in_k_order(train.times())[column[inside], row[inside]]
    return SampledPathways(pathways.where(inside), positions[inside], times - train.start)


@lru_cache(16)
def sampled_pathways(protocol: Protocol) -> tuple[SampledPathways, ...]:
    """Return, for each train, the pathways that pass through the centre of their k-space while it samples."""
    encoding = Encoding(protocol)
    return tuple(_sampled_by(train, expand(protocol, train, encoding)) for train in protocol.trains)


@lru_cache(16)
def echoes(protocol: Protocol) -> tuple[Echo, ...]:
    """Return the echoes whose centre a train samples, sorted by train and then by echo time."""
    found = []
    for number, (pathways, positions, into_train) in enumerate(sampled_pathways(protocol)):
        pulses = protocol.pulses[: pathways.states.shape[1]]
        flips = np.array([pulse.flip for pulse in pulses])
        main_states = np.array([(-1) ** sum(p.refocusing for p in pulses[i + 1 :]) for i in range(len(pulses))])
        still_longitudinal = np.cumprod([1, *np.cos(flips)])
        amplitudes = pathways.peak_amplitude(flips[None]) * np.abs(still_longitudinal[pathways.origin])
        for path in np.flatnonzero(amplitudes >= 1e-6):
            origin = pathways.origin[path]
            main = not pulses[origin].refocusing and (pathways.states[path] == main_states)[origin:].all()
            echo = Echo(
                train=number,
                pulse=int(origin),
                main=bool(main),
                position=(float(positions[path, 0]), float(positions[path, 1])),
                echo_time=float(pathways.transverse_time[path] + into_train[path]),
                dephasing_time=float(pathways.dephasing_time[path] + into_train[path]),
                amplitude=float(amplitudes[path]),
                phase=float(np.angle(pathways.constant[path])),
                states=tuple(pathways.states[path].tolist()),
            )
            found.append(echo)
    return tuple(sorted(found, key=lambda echo: (echo.train, echo.echo_time)))


def main_echoes(protocol: Protocol) -> tuple[Echo, ...]:
    """Return the echoes that the sequence was designed for: one for each excitation in each train."""
    return tuple(echo for echo in echoes(protocol) if echo.main)


def decay_times(protocol: Protocol) -> dict[str, list[float]]:
    """Return, for T2 and for T2*, how many seconds that decay acts on each main echo.

    An echo with echo time TE and dephasing time tau is weighted by exp(-(TE - |tau|) / T2 - |tau| / T2*).
    """
    main = main_echoes(protocol)
    return {
        "t2": [echo.echo_time - abs(echo.dephasing_time) for echo in main],
        "t2star": [abs(echo.dephasing_time) for echo in main],
    }


def varying_decays(protocol: Protocol) -> tuple[str, ...]:
    """Return the maps whose decay differs between the main echoes. `precision` says whether that measures them."""
    return tuple(
        name for name, times in decay_times(protocol).items() if times and np.ptp(times) > MIN_DECAY_TIME_SPREAD
    )


def stays_distorted(protocol: Protocol) -> bool:
    """Say whether maps keep the scan's B0 distortion.

    Echoes that all form near their spin echo say nothing about B0, so its distortion cannot be undone.
    """
    return "t2star" not in varying_decays(protocol)
