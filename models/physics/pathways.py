"""Coherence pathways. With instantaneous pulses, their sum is the exact solution of the Bloch equations.

A pulse of flip a and phase p takes transverse m and longitudinal z to

    m' = cos^2(a/2) m + e^(2ip) sin^2(a/2) m* - i e^(ip) sin(a) z
    z' = cos(a) z - (i/2) e^(-ip) sin(a) m + (i/2) e^(ip) sin(a) m*

A pathway starts from unmodulated z at one pulse, and spends each later interval as m (+1), m* (-1) or z (0).
"""

from dataclasses import dataclass

import numpy as np

from models.physics.encoding import Encoding
from models.physics.protocol import Protocol, Train, UnsupportedSequenceError

MAX_PATHWAYS = 20_000
CRUSHED_CYCLES = 0.5
"""A pathway left with more dephasing than this across the slice gives no signal."""

KEEP, SWAP, TIP, STORE, NOT_YET = range(5)
"""A pulse multiplies a pathway by cos^2(a/2), sin^2(a/2), sin(a) or cos(a), or by one before the pathway starts."""
# Both are indexed [state before + 1, state after + 1].
_FACTOR_KINDS = np.array([[KEEP, TIP, SWAP], [TIP, STORE, TIP], [SWAP, TIP, KEEP]])
_PHASE_FACTORS = np.array([[1, 0.5j, 1], [1j, 1, -1j], [1, -0.5j, 1]])


@dataclass(frozen=True)
class Pathways:
    """The uncrushed pathways that are transverse during one train, as they stand at its first sample."""

    states: np.ndarray
    """The state after each pulse, with shape (pathways, pulses)."""
    origin: np.ndarray
    """The index of the pulse at which each pathway starts."""
    factors: np.ndarray
    """Which of `KEEP` to `NOT_YET` each pulse applies, with shape (pathways, pulses)."""
    constant: np.ndarray
    """The complex part of the amplitude that all spins share. It includes the pulses' phases."""
    transverse_time: np.ndarray
    """The seconds spent in the transverse plane, during which T2 acts."""
    stored_time: np.ndarray
    """The seconds spent along z, during which T1 acts."""
    dephasing_time: np.ndarray
    """The seconds for which B0 and T2' have acted. This is negative until the pathway's spin echo."""
    k: np.ndarray
    """The net (k_read, k_phase) in cycles per metre, with shape (pathways, 2)."""
    twist: np.ndarray
    """The sum over pulses of flip^2 (state before + state after). Times `Layers.twists`, it is a layer's phase."""

    def where(self, chosen: np.ndarray) -> "Pathways":
        """Return the pathways that a mask or an array of indices selects."""
        return Pathways(**{name: values[chosen] for name, values in vars(self).items()})

    def flip_factors(self, flips: np.ndarray) -> np.ndarray:
        """Return the product of the pulses' factors as (cases, pathways), for flip angles of shape (cases, pulses)."""
        halves = flips / 2
        table = np.stack([np.cos(halves) ** 2, np.sin(halves) ** 2, np.sin(flips), np.cos(flips), flips**0], -1)
        return table[:, np.arange(self.factors.shape[1]), self.factors].prod(-1)

    def peak_amplitude(self, flips: np.ndarray) -> np.ndarray:
        """Return each pathway's largest amplitude before relaxation, over flip angles of shape (cases, pulses)."""
        return np.abs(self.flip_factors(flips)).max(0) * np.abs(self.constant)


def _uncrushed_states(dephasing: np.ndarray) -> np.ndarray:
    """Grow all pathways pulse by pulse, and drop those that the remaining gradients cannot rephase.

    `dephasing` holds the cycles across the slice that are played after each pulse.
    """
    states = np.zeros((1, 0), np.int8)
    for interval in range(len(dephasing)):
        choices = [1] if interval == len(dephasing) - 1 else [-1, 0, 1]
        states = np.column_stack([states.repeat(len(choices), 0), np.tile(choices, len(states))])
        reach = np.abs(dephasing[interval + 1 :]).sum() + CRUSHED_CYCLES
        states = states[(np.abs(states @ dephasing[: interval + 1]) <= reach) | ~states.any(1)]
        if len(states) > MAX_PATHWAYS:
            raise UnsupportedSequenceError(
                f"too many coherence pathways: {len(states):,} after pulse {interval + 1}, "
                f"and the limit is {MAX_PATHWAYS:,}"
            )
    return states


def expand(protocol: Protocol, train: Train, encoding: Encoding) -> Pathways:
    """Return every coherence pathway that gives signal during a train."""
    pulses = [pulse for pulse in protocol.pulses if pulse.time < train.start]
    edges = np.array([*(pulse.time for pulse in pulses), train.start])
    durations, moments = np.diff(edges), np.diff(encoding.at(edges), axis=0)
    states = _uncrushed_states(moments[:, 2] * protocol.slice_thickness)
    before = np.pad(states[:, :-1], ((0, 0), (1, 0)))
    started = np.logical_or.accumulate(states != 0, axis=1)
    net_moments = states @ moments
    angle = (states - before) @ np.array([pulse.phase for pulse in pulses]) - 2 * np.pi * net_moments[:, 3]
    return Pathways(
        states=states,
        origin=started.argmax(1),
        factors=np.where(started, _FACTOR_KINDS[before + 1, states + 1], NOT_YET),
        constant=_PHASE_FACTORS[before + 1, states + 1].prod(1) * np.exp(1j * angle),
        transverse_time=np.abs(states) @ durations,
        stored_time=(started & (states == 0)) @ durations,
        dephasing_time=states @ durations,
        k=net_moments[:, :2],
        twist=(states + before) @ np.array([pulse.flip**2 for pulse in pulses]),
    )
