"""The spatial encoding that gradients leave on an object in rigid motion.

A spin at r(t) = R(w (t - t0)) r + v (t - t0) gathers from each moment dk the phase, in cycles,
(R^T dk) . r + dk . v (t - t0). So rotation turns the moments, and translation adds a phase common to all spins.
"""

from dataclasses import dataclass

import numpy as np

from models.physics.protocol import Protocol, Train


@dataclass(frozen=True)
class Motion:
    """In-plane motion at constant speed. The object has its nominal pose midway through the trains."""

    velocity: tuple[float, float] = (0.0, 0.0)
    """The speed along readout and phase, in metres per second."""
    rotation: float = 0.0
    """The angular speed in radians per second, from the readout axis towards the phase axis."""


STILL = Motion()


class Encoding:
    """The gradient moments that a protocol has played up to any time, as a moving object sees them.

    Each value holds k_read, k_phase and k_slice in cycles per metre, and the phase from translation in cycles.
    """

    def __init__(self, protocol: Protocol, motion: Motion = STILL) -> None:
        times = [np.array([gradient.time for gradient in protocol.gradients])]
        moments = [np.array([(g.read, g.phase, g.slice) for g in protocol.gradients]).reshape(-1, 3)]
        for train in protocol.trains:
            sampled = train.times().ravel()
            times.append((sampled[1:] + sampled[:-1]) / 2)
            moments.append(np.pad(np.diff(train.trajectory().reshape(-1, 2), axis=0), ((0, 0), (0, 1))))
        order = np.argsort(np.concatenate(times), kind="stable")
        self._times = np.concatenate(times)[order]
        read, phase, through_slice = np.concatenate(moments)[order].T
        elapsed = self._times - (protocol.trains[0].start + protocol.trains[-1].end) / 2
        rotated = (read + 1j * phase) * np.exp(-1j * motion.rotation * elapsed)
        translation_phase = (read * motion.velocity[0] + phase * motion.velocity[1]) * elapsed
        steps = np.stack([rotated.real, rotated.imag, through_slice, translation_phase], -1)
        self._sums = np.concatenate([np.zeros((1, 4)), steps.cumsum(0)])

    def at(self, times: np.ndarray) -> np.ndarray:
        """Return the encoding accumulated before each time, with shape (*times.shape, 4)."""
        return self._sums[np.searchsorted(self._times, times)]

    def within(self, train: Train) -> np.ndarray:
        """Return the encoding from a train's first sample to each of its samples, with shape (lines, samples, 4)."""
        values = self.at(train.times())
        return values - values[0, 0]
