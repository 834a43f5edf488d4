"""A slice as layers of spins, each with its own flip angles."""

from dataclasses import dataclass

import numpy as np

from models.moled.protocol import Protocol

LAYERS = 9
_STEPS = 48


@dataclass(frozen=True)
class Layers:
    positions: np.ndarray
    """In slice thicknesses from the centre."""
    weights: np.ndarray
    flips: np.ndarray
    """Shape (layers, pulses), in radians."""


def sinc_flips(flips: np.ndarray, time_bandwidth: float, positions: np.ndarray) -> np.ndarray:
    """The angle by which Hamming-windowed sinc pulses tip spins at each position, from their spinors."""
    time = (np.arange(_STEPS) + 0.5) / _STEPS - 0.5
    shape = np.sinc(time_bandwidth * time) * (0.54 + 0.46 * np.cos(2 * np.pi * time))
    halves = np.outer(shape / shape.sum(), flips) / 2
    precession = np.exp(2j * np.pi * time_bandwidth * positions / _STEPS)[:, None]
    alpha, beta = np.ones((len(positions), len(flips)), complex), np.zeros((len(positions), len(flips)), complex)
    for cosine, sine in zip(np.cos(halves), 1j * np.sin(halves), strict=True):
        alpha, beta = cosine * alpha + sine * beta, (sine * alpha + cosine * beta) * precession
    centred = beta / precession ** ((_STEPS + 1) / 2)
    return 2 * np.arctan2(np.abs(beta), np.abs(alpha)) * np.sign(centred.imag)


def slice_layers(protocol: Protocol, time_bandwidth: float | None, dephased: bool) -> Layers:
    """With no time-bandwidth product the profile is a box, and one layer will do unless B0 varies across it."""
    flips = np.array([pulse.flip for pulse in protocol.pulses])
    count = LAYERS if time_bandwidth or dephased else 1
    width = 1 + 3.2 / time_bandwidth if time_bandwidth else 1.0  # Takes in the window's transition bands.
    positions = width * ((np.arange(count) + 0.5) / count - 0.5)
    profile = sinc_flips(flips, time_bandwidth, positions) if time_bandwidth else np.tile(flips, (count, 1))
    return Layers(positions, np.full(count, width / count), profile)
