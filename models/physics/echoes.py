"""Where and when a protocol's echoes form, and so which maps it encodes."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from models.physics.encoding import Encoding
from models.physics.pathways import expand
from models.physics.protocol import Protocol

MAP_NAMES = {"t2": "T2", "t2star": "T2*"}
MIN_SPREAD = 0.01
"""A decay is encoded when it acts on the echoes for times that differ by this many seconds."""


@dataclass(frozen=True)
class Echo:
    train: int
    pulse: int
    """The pulse that excited it."""
    main: bool
    """Left alone by the other excitations, and inverted by every refocusing pulse."""
    position: tuple[float, float]
    """Samples from the centre of k-space."""
    echo_time: float
    dephasing_time: float
    """Signed time for which B0 and T2' have acted."""
    amplitude: float
    """Of M0, at the nominal flip angles and without relaxation."""
    phase: float
    """Without off-resonance."""
    states: tuple[int, ...]
    """Its pathway: after each pulse, transverse (1), conjugated (-1) or stored (0)."""


@lru_cache(16)
def echoes(protocol: Protocol) -> tuple[Echo, ...]:
    """The echoes whose centre a train samples, by train and then by echo time."""
    found = []
    encoding = Encoding(protocol)
    for number, train in enumerate(protocol.trains):
        paths = expand(protocol, train, encoding)
        pulses = protocol.pulses[: paths.states.shape[1]]
        flips = np.array([pulse.flip for pulse in pulses])
        inversions = np.array([(-1) ** sum(p.refocusing for p in pulses[i + 1 :]) for i in range(len(pulses))])
        untouched = np.cumprod([1, *np.cos(flips)])
        amplitudes = paths.peak_amplitude(flips[None]) * np.abs(untouched[paths.origin])
        read, phase = (train.in_k_order(axis) for axis in np.moveaxis(train.trajectory(), -1, 0))
        elapsed = train.in_k_order(train.times()) - train.start
        for path, origin in enumerate(paths.origin):
            line = -(paths.k[path, 1] + phase[0, 0]) / abs(train.blip) if train.blip else 0.0
            if amplitudes[path] < 1e-6 or not 0 <= round(line) < train.lines:
                continue
            sample = -(paths.k[path, 0] + read[0, round(line)]) / train.read_step
            if not 0 <= round(sample) < train.samples:
                continue
            since = elapsed[round(sample), round(line)]
            main = not pulses[origin].refocusing and (paths.states[path] == inversions)[origin:].all()
            echo = Echo(
                train=number,
                pulse=int(origin),
                main=bool(main),
                position=(float(sample - train.samples // 2), float(line - train.lines // 2)),
                echo_time=float(paths.transverse_time[path] + since),
                dephasing_time=float(paths.dephasing_time[path] + since),
                amplitude=float(amplitudes[path]),
                phase=float(np.angle(paths.constant[path])),
                states=tuple(paths.states[path].tolist()),
            )
            found.append(echo)
    return tuple(sorted(found, key=lambda echo: (echo.train, echo.echo_time)))


def main_echoes(protocol: Protocol) -> tuple[Echo, ...]:
    return tuple(echo for echo in echoes(protocol) if echo.main)


def decay_times(protocol: Protocol) -> dict[str, list[float]]:
    """How long each map acts on the main echoes, which decay as exp(-(TE - |tau|) / T2 - |tau| / T2*)."""
    main = main_echoes(protocol)
    return {
        "t2": [echo.echo_time - abs(echo.dephasing_time) for echo in main],
        "t2star": [abs(echo.dephasing_time) for echo in main],
    }


def encoded_maps(protocol: Protocol) -> tuple[str, ...]:
    return tuple(name for name, times in decay_times(protocol).items() if times and np.ptp(times) > MIN_SPREAD)


def stays_distorted(protocol: Protocol) -> bool:
    """Echoes that all form near their spin echo say nothing of B0, so its distortion cannot be undone."""
    return "t2star" not in encoded_maps(protocol)
