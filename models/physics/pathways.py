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
"""A pulse's real factor on a pathway: cos^2(a/2), sin^2(a/2), sin(a), cos(a), or none before its start."""
# Both are indexed [state before + 1, state after + 1].
_FACTORS = np.array([[KEEP, TIP, SWAP], [TIP, STORE, TIP], [SWAP, TIP, KEEP]])
_CONSTANTS = np.array([[1, 0.5j, 1], [1j, 1, -1j], [1, -0.5j, 1]])


@dataclass(frozen=True)
class Pathways:
    """The uncrushed pathways that are transverse during one train, as they stand at its first sample."""

    states: np.ndarray
    """Shape (pathways, pulses): the state after each pulse."""
    origin: np.ndarray
    factors: np.ndarray
    constant: np.ndarray
    """The part of the amplitude that all spins share, with the pulses' phases."""
    transverse_time: np.ndarray
    stored_time: np.ndarray
    dephasing_time: np.ndarray
    """Signed: negative until the pathway's spin echo."""
    k: np.ndarray
    twist: np.ndarray
    """The squares of the flip angles, summed with the sign of the states on both sides of each pulse."""

    def where(self, chosen: np.ndarray) -> "Pathways":
        return Pathways(**{name: values[chosen] for name, values in vars(self).items()})

    def peak_amplitude(self, flips: np.ndarray) -> np.ndarray:
        """Each pathway's largest amplitude before relaxation, over rows of flip angles."""
        halves = flips / 2
        table = np.stack([np.cos(halves) ** 2, np.sin(halves) ** 2, np.sin(flips), np.cos(flips), flips**0], -1)
        products = table[:, np.arange(self.factors.shape[1]), self.factors].prod(-1)
        return np.abs(products).max(0) * np.abs(self.constant)


def _uncrushed_states(dephasing: np.ndarray) -> np.ndarray:
    """Grow all histories pulse by pulse, dropping those that the gradients still to come cannot rephase."""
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
    pulses = [pulse for pulse in protocol.pulses if pulse.time < train.start]
    edges = np.array([*(pulse.time for pulse in pulses), train.start])
    durations, moments = np.diff(edges), np.diff(encoding.at(edges), axis=0)
    states = _uncrushed_states(moments[:, 2] * protocol.slice_thickness)
    before = np.pad(states[:, :-1], ((0, 0), (1, 0)))
    started = np.logical_or.accumulate(states != 0, axis=1)
    gathered = states @ moments
    angle = (states - before) @ np.array([pulse.phase for pulse in pulses]) - 2 * np.pi * gathered[:, 3]
    return Pathways(
        states=states,
        origin=started.argmax(1),
        factors=np.where(started, _FACTORS[before + 1, states + 1], NOT_YET),
        constant=_CONSTANTS[before + 1, states + 1].prod(1) * np.exp(1j * angle),
        transverse_time=np.abs(states) @ durations,
        stored_time=(started & (states == 0)) @ durations,
        dephasing_time=states @ durations,
        k=gathered[:, :2],
        twist=(states + before) @ np.array([pulse.flip**2 for pulse in pulses]),
    )
