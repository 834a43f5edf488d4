"""Where and when a protocol's echoes form, and so which maps it encodes."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from models.physics.encoding import Encoding
from models.physics.pathways import expand
from models.physics.protocol import Protocol

MAP_NAMES = {"t2": "T2", "t2star": "T2*"}
MIN_DECAY_TIME_SPREAD = 0.01
"""A decay is encoded when it acts on the echoes for times that differ by this many seconds."""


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


@lru_cache(16)
def echoes(protocol: Protocol) -> tuple[Echo, ...]:
    """Return the echoes whose centre a train samples, sorted by train and then by echo time."""
    found = []
    encoding = Encoding(protocol)
    for number, train in enumerate(protocol.trains):
        pathways = expand(protocol, train, encoding)
        pulses = protocol.pulses[: pathways.states.shape[1]]
        flips = np.array([pulse.flip for pulse in pulses])
        main_states = np.array([(-1) ** sum(p.refocusing for p in pulses[i + 1 :]) for i in range(len(pulses))])
        still_longitudinal = np.cumprod([1, *np.cos(flips)])
        amplitudes = pathways.peak_amplitude(flips[None]) * np.abs(still_longitudinal[pathways.origin])
        read, phase = (train.in_k_order(axis) for axis in np.moveaxis(train.trajectory(), -1, 0))
        elapsed = train.in_k_order(train.times()) - train.start
        for path, origin in enumerate(pathways.origin):
            line = -(pathways.k[path, 1] + phase[0, 0]) / abs(train.blip) if train.blip else 0.0
            if amplitudes[path] < 1e-6 or not 0 <= round(line) < train.lines:
                continue
            sample = -(pathways.k[path, 0] + read[0, round(line)]) / train.read_step
            if not 0 <= round(sample) < train.samples:
                continue
            into_train = elapsed[round(sample), round(line)]
            main = not pulses[origin].refocusing and (pathways.states[path] == main_states)[origin:].all()
            echo = Echo(
                train=number,
                pulse=int(origin),
                main=bool(main),
                position=(float(sample - train.samples // 2), float(line - train.lines // 2)),
                echo_time=float(pathways.transverse_time[path] + into_train),
                dephasing_time=float(pathways.dephasing_time[path] + into_train),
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


def encoded_maps(protocol: Protocol) -> tuple[str, ...]:
    """Return the names of the maps whose decay differs enough between the main echoes to be measured."""
    return tuple(
        name for name, times in decay_times(protocol).items() if times and np.ptp(times) > MIN_DECAY_TIME_SPREAD
    )


def stays_distorted(protocol: Protocol) -> bool:
    """Say whether maps keep the scan's B0 distortion.

    Echoes that all form near their spin echo say nothing about B0, so its distortion cannot be undone.
    """
    return "t2star" not in encoded_maps(protocol)
