"""The signal of any series of instantaneous pulses and readouts, such as a whole Pulseq file.

`signal` is far faster, but it needs one shot with Cartesian trains. Here each spin is followed through the series.
In-plane gradients and B0 only turn its phase. Gradients across the slice and T2' spread its magnetisation over
configurations, each with a dephasing (k_slice, tau), as in an extended phase graph.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from models.physics.pathways import CRUSHED_CYCLES, MAX_PATHWAYS
from models.physics.protocol import Pulse, Readout, UnsupportedSequenceError
from models.physics.signal import Phantom, phasors

NEGLIGIBLE = 1e-6
"""A configuration is dropped when it holds less than this share of M0 in every spin."""
SPINS_AT_ONCE = 2048
_RESOLUTION = np.array([1e-2, 1e-7])
"""Configurations are merged when they agree to this many cycles across the slice, and seconds."""


@dataclass(frozen=True)
class PlayedPulse:
    pulse: Pulse
    k: np.ndarray
    """The gradient moments in cycles per metre that have been played up to its centre, with shape (3,)."""


class _Spins:
    """The magnetisation of some spins, in units of their M0, as it stands just after the latest pulse."""

    def __init__(self, maps: dict[str, np.ndarray], thickness: float) -> None:
        self.position, self.b0, self.b1 = np.stack([maps["x"], maps["y"]]), maps["b0"], maps["b1"]
        self.r1, self.r2, self.r2_prime = (1 / maps[name].astype(np.float32) for name in ("t1", "t2", "t2_prime"))
        self.weight = (maps["m0"] * np.exp(1j * maps["receive_phase"])).astype(np.complex64)
        self.thickness = thickness
        self.time, self.k = 0.0, np.zeros(3)
        # Row c of `transverse` has the dephasing `dephasing[c]`. `longitudinal` holds both signs of each of its own.
        self.dephasing, self.stored_dephasing = np.zeros((0, 2)), np.zeros((1, 2))
        self.transverse = np.zeros((0, len(self.b0)), np.complex64)
        self.longitudinal = np.ones((1, len(self.b0)), np.complex64)
        self._patterns: dict[bytes, np.ndarray] = {}

    def _precession(self, elapsed: np.ndarray, moments: np.ndarray) -> np.ndarray:
        """Return the factor of T2, B0 and in-plane gradients on transverse magnetisation, as (times, spins)."""
        turns = np.outer(elapsed, self.b0) + moments[:, :2] @ self.position
        return phasors(turns) * np.exp(np.outer(-elapsed.astype(np.float32), self.r2))

    def apply(self, played: PlayedPulse) -> None:
        """Relax and precess up to a pulse, and then rotate by it, with the equations of `pathways`."""
        elapsed, moment = played.pulse.time - self.time, played.k - self.k
        self.time, self.k = played.pulse.time, played.k
        moved = self.dephasing + np.array([moment[2] * self.thickness, elapsed * self.r2_prime.any()])
        dephasing = np.concatenate([np.zeros((1, 2)), moved, -moved, self.stored_dephasing])
        _, first, row = np.unique(np.rint(dephasing / _RESOLUTION), axis=0, return_index=True, return_inverse=True)
        if len(first) > MAX_PATHWAYS:
            raise UnsupportedSequenceError(f"more than the limit of {MAX_PATHWAYS:,} coherence pathways")
        m, z = np.zeros((2, len(first), len(self.b0)), np.complex64)
        np.add.at(m, row[1 : len(moved) + 1], self.transverse * self._precession(np.array([elapsed]), moment[None]))
        recovery = np.exp(-np.float32(elapsed) * self.r1)
        np.add.at(z, row[2 * len(moved) + 1 :], self.longitudinal * recovery)
        z[row[0]] += 1 - recovery

        flip, turn = (played.pulse.flip * self.b1).astype(np.float32), np.complex64(np.exp(1j * played.pulse.phase))
        mirrored = m[::-1].conj()  # The sorted dephasings are symmetric about zero.
        transverse = (
            np.cos(flip / 2) ** 2 * m + (turn * np.sin(flip / 2)) ** 2 * mirrored - 1j * turn * np.sin(flip) * z
        )
        longitudinal = np.cos(flip) * z + 0.5j * np.sin(flip) * (turn * mirrored - m / turn)
        live, stored = (np.abs(each).max(1) > NEGLIGIBLE for each in (transverse, longitudinal))
        stored |= stored[::-1].copy()
        self.transverse, self.dephasing = transverse[live], dephasing[first][live]
        self.longitudinal, self.stored_dephasing = longitudinal[stored], dephasing[first][stored]

    def _pattern(self, readout: Readout, side: int) -> np.ndarray:
        """Return how the signal changes along a readout, before (-1) or after (1) its spin echo: (samples, spins).

        The lines of a train share a few such patterns.
        """
        elapsed, moments = readout.times - readout.times[0], readout.k - readout.k[0]
        key = np.rint(np.concatenate([[side], 1e9 * elapsed, 1e4 * moments[:, :2].ravel()])).astype(int).tobytes()
        if key not in self._patterns:
            if len(self._patterns) > 16:
                self._patterns.clear()
            decay = np.exp(np.outer(-side * elapsed.astype(np.float32), self.r2_prime))
            self._patterns[key] = self._precession(elapsed, moments) * decay
        return self._patterns[key]

    def read(self, readout: Readout) -> np.ndarray:
        """Return the spins' summed signal at each sample of a readout."""
        elapsed, moment = readout.times - self.time, readout.k[0] - self.k
        is_visible = np.abs(self.dephasing[:, 0] + moment[2] * self.thickness) <= CRUSHED_CYCLES
        start = self.weight * self._precession(elapsed[:1], moment[None])[0]
        tau = (self.dephasing[is_visible, 1:] + elapsed).astype(np.float32)
        is_before = (tau < 0) & self.r2_prime.any()
        signal = np.zeros(len(elapsed), np.complex64)
        # Configurations that pass their spin echo at the same sample are summed before the readout is applied.
        crossing = is_before.sum(1)
        for sample in np.unique(crossing):
            group = crossing == sample
            for side, part in ((-1, slice(0, sample)), (1, slice(sample, len(signal)))):
                if part.start < part.stop:
                    decay = np.exp(-side * tau[group, :1] * self.r2_prime)
                    summed = (self.transverse[np.flatnonzero(is_visible)[group]] * decay).sum(0)
                    signal[part] += self._pattern(readout, side)[part] @ (start * summed)
        return signal * np.exp(-1j * readout.receiver_phase)


def play(
    pulses: Sequence[PlayedPulse],
    readouts: Sequence[Readout],
    phantom: Phantom,
    field_of_view: tuple[float, float],
    thickness: float,
) -> list[np.ndarray]:
    """Return the complex signal of each readout. The spins start relaxed, and the slice profile is ideal."""
    present = phantom.m0 != 0
    names = ("m0", "t1", "t2", "t2_prime", "b0", "b1", "receive_phase")
    maps = {name: np.broadcast_to(getattr(phantom, name), present.shape)[present] for name in names}
    shape = np.array(present.shape)
    maps["x"], maps["y"] = ((np.argwhere(present) - shape // 2) * field_of_view / shape).T
    times = [*(each.pulse.time for each in pulses), *(each.times[0] for each in readouts)]
    signals = [np.zeros(len(each.times), np.complex64) for each in readouts]
    for first in range(0, len(maps["m0"]), SPINS_AT_ONCE):
        spins = _Spins({name: values[first : first + SPINS_AT_ONCE] for name, values in maps.items()}, thickness)
        for event in np.argsort(times):
            if event < len(pulses):
                spins.apply(pulses[event])
            else:
                signals[event - len(pulses)] += spins.read(readouts[event - len(pulses)])
    return signals
