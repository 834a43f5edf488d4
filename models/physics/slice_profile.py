"""A slice as layers of spins, each with its own flip angles."""

from dataclasses import dataclass

import numpy as np

from models.physics.protocol import Protocol

LAYERS = 9
_STEPS = 48
"""A shaped pulse is integrated as this many hard pulses."""


@dataclass(frozen=True)
class Layers:
    """The layers of a slice.

    A balanced, symmetric pulse acts on a layer as a rotation about z (the twist), a flip, and the same twist again.
    """

    positions: np.ndarray
    """Each layer's distance from the centre, in slice thicknesses."""
    weights: np.ndarray
    """Each layer's width, in slice thicknesses."""
    flips: np.ndarray
    """The flip angles in radians, with shape (layers, B1 values, pulses)."""
    twists: np.ndarray
    """Each layer's twist in radians, divided by the square of the flip angle at the slice's centre."""


def _sinc_spinors(flips: np.ndarray, time_bandwidth: float, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the Cayley-Klein parameters of Hamming-windowed sinc pulses, with shape (positions, *flips.shape)."""
    time = (np.arange(_STEPS) + 0.5) / _STEPS - 0.5
    shape = np.sinc(time_bandwidth * time) * (0.54 + 0.46 * np.cos(2 * np.pi * time))
    halves = np.multiply.outer(shape / shape.sum(), flips) / 2
    precession = np.exp(2j * np.pi * time_bandwidth * positions / _STEPS).reshape(-1, *[1] * flips.ndim)
    alpha, beta = np.ones(1, complex), np.zeros(1, complex)
    for cosine, sine in zip(np.cos(halves), 1j * np.sin(halves), strict=True):
        alpha, beta = cosine * alpha + sine * beta, (sine * alpha + cosine * beta) * precession
    return alpha, beta / precession ** ((_STEPS + 1) / 2)


def slice_layers(protocol: Protocol, time_bandwidth: float | None, dephased: bool, b1: np.ndarray) -> Layers:
    """Divide the slice into layers, and tabulate their flip angles for each factor in `b1`.

    Without a time-bandwidth product the profile is a box. One layer is then enough, unless the slice is `dephased`
    by a B0 that varies across it.
    """
    nominal = np.array([pulse.flip for pulse in protocol.pulses])
    count = LAYERS if time_bandwidth or dephased else 1
    width = 1 + 3.2 / time_bandwidth if time_bandwidth else 1.0  # This includes the transition bands.
    positions, weights = width * ((np.arange(count) + 0.5) / count - 0.5), np.full(count, width / count)
    if not time_bandwidth:
        return Layers(positions, weights, np.tile(np.outer(b1, nominal), (count, 1, 1)), np.zeros(count))
    alpha, beta = _sinc_spinors(np.outer([*b1, 1], nominal), time_bandwidth, positions)
    flips = 2 * np.arctan2(beta.imag, np.abs(alpha))
    return Layers(positions, weights, flips[:, :-1], np.angle(alpha[:, -1, 0]) / nominal[0] ** 2)
