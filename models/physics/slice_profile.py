"""A slice as layers of spins, each with its own flip angles."""

from dataclasses import dataclass

import numpy as np

from models.physics.protocol import Protocol

LAYERS = 9
_STEPS = 48


@dataclass(frozen=True)
class Layers:
    """A balanced, symmetric pulse acts on a layer as a twist about z, a flip, and the same twist again."""

    positions: np.ndarray
    """In slice thicknesses from the centre."""
    weights: np.ndarray
    flips: np.ndarray
    """Shape (layers, B1 values, pulses), in radians."""
    twists: np.ndarray
    """Over the square of the flip angle at the slice's centre. It cancels across a refocusing pulse."""


def _sinc_spinors(flips: np.ndarray, time_bandwidth: float, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cayley-Klein parameters of Hamming-windowed sinc pulses, shape (positions, *flips.shape)."""
    time = (np.arange(_STEPS) + 0.5) / _STEPS - 0.5
    shape = np.sinc(time_bandwidth * time) * (0.54 + 0.46 * np.cos(2 * np.pi * time))
    halves = np.multiply.outer(shape / shape.sum(), flips) / 2
    precession = np.exp(2j * np.pi * time_bandwidth * positions / _STEPS).reshape(-1, *[1] * flips.ndim)
    alpha, beta = np.ones(1, complex), np.zeros(1, complex)
    for cosine, sine in zip(np.cos(halves), 1j * np.sin(halves), strict=True):
        alpha, beta = cosine * alpha + sine * beta, (sine * alpha + cosine * beta) * precession
    return alpha, beta / precession ** ((_STEPS + 1) / 2)


def slice_layers(protocol: Protocol, time_bandwidth: float | None, dephased: bool, b1: np.ndarray) -> Layers:
    """With no time-bandwidth product the profile is a box, and one layer will do unless B0 varies across it."""
    nominal = np.array([pulse.flip for pulse in protocol.pulses])
    count = LAYERS if time_bandwidth or dephased else 1
    width = 1 + 3.2 / time_bandwidth if time_bandwidth else 1.0  # Takes in the window's transition bands.
    positions, weights = width * ((np.arange(count) + 0.5) / count - 0.5), np.full(count, width / count)
    if not time_bandwidth:
        return Layers(positions, weights, np.tile(np.outer(b1, nominal), (count, 1, 1)), np.zeros(count))
    alpha, beta = _sinc_spinors(np.outer([*b1, 1], nominal), time_bandwidth, positions)
    flips = 2 * np.arctan2(beta.imag, np.abs(alpha))
    return Layers(positions, weights, flips[:, :-1], np.angle(alpha[:, -1, 0]) / nominal[0] ** 2)
