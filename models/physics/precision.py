"""The Cramer-Rao bound: the best precision with which a protocol can measure T2 and T2*, by any unbiased method.

In uniform tissue, each train's image is a sum of plane waves, one for each echo e that the train samples:

    image(r) = sum_e a_e exp(2 pi i k_e . r) + noise
    a_e = M0 A_e(B1, T1) exp(i phase - 2 pi i B0 tau_e - (TE_e - |tau_e|) / T2 - |tau_e| / T2*)

The voxels of a square region of side D give the Fisher information Re(J^H G J) / s^2. J holds the derivatives of a_e
by the six unknowns, G_ef = sinc(D (k_e - k_f)) is the overlap of two echoes, and s is the noise of the region's mean.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from models.physics.echoes import MAP_NAMES, sampled_pathways, varying_decays
from models.physics.noise import sample_noise
from models.physics.protocol import Protocol

T1 = 1.0
"""The T1 in seconds, which is taken as known. It acts only between the pulses of one shot."""
R2_PRIME = 7.0
"""The tissue has 1 / T2* = 1 / T2 + this rate, in 1/s. The fit does not know that."""
TYPICAL_T2 = 0.08
MAX_ENCODED_BOUND = 0.1
"""A protocol encodes a map if its relative bound is below this, for `TYPICAL_T2` and the default `Region`."""
_STEP = 1e-5


@dataclass(frozen=True)
class Region:
    """A square of uniform tissue, as thick as the slice."""

    side: float = 0.01
    """Its side in metres."""
    noise: float = 0.01
    """The noise level, as `models.physics.noise` defines it."""


DEFAULT_REGION = Region()


def t2star_of(t2: np.ndarray) -> np.ndarray:
    """Return the T2* of the tissue that the bound is computed for. Both times are in seconds."""
    return 1 / (1 / t2 + R2_PRIME)


def _unmodulated_z(flips: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return the unmodulated longitudinal magnetisation just before each pulse, starting from equilibrium."""
    z = [1.0]
    for flip, gap in zip(flips, np.diff(times), strict=False):
        z.append(1 - (1 - z[-1] * np.cos(flip)) * np.exp(-gap / T1))
    return np.array(z)


def _whitened_derivatives(protocol: Protocol, number: int, t2: np.ndarray, region: Region) -> np.ndarray:
    """Return one train's G^(1/2) J / s, with shape (tissues, echoes, 6).

    The unknowns are log T2, log T2*, log M0, the phase, B0 in units of 10 rad/s, and log B1.
    """
    pathways, positions, into_train = sampled_pathways(protocol)[number]
    train, pulses = protocol.trains[number], protocol.pulses[: pathways.states.shape[1]]
    flips = np.outer([1 - _STEP, 1, 1 + _STEP], [pulse.flip for pulse in pulses])
    z = np.array([_unmodulated_z(each, np.array([pulse.time for pulse in pulses])) for each in flips])
    lower, nominal, higher = pathways.flip_factors(flips) * z[:, pathways.origin]
    tau = pathways.dephasing_time + into_train
    t2_decay = np.outer(1 / t2, pathways.transverse_time + into_train - np.abs(tau))
    t2star_decay = np.outer(1 / t2star_of(t2), np.abs(tau))
    weight = pathways.constant * np.exp(-t2_decay - t2star_decay - pathways.stored_time / T1)
    echo = nominal * weight
    by_b1 = (higher - lower) / (2 * _STEP) * weight
    derivatives = np.stack([t2_decay * echo, t2star_decay * echo, echo, 1j * echo, -10j * tau * echo, by_b1], -1)

    k = positions * [train.read_step, abs(train.blip)]
    values, vectors = np.linalg.eigh(np.sinc(region.side * (k[:, None] - k)).prod(-1))
    voxels = region.side**2 / np.prod(protocol.spacing_mm) * 1e6
    noise_of_mean = sample_noise(protocol, region.noise)[number] / np.sqrt(np.prod(protocol.matrix) * voxels)
    return (vectors * np.sqrt(values.clip(0) * (values > 1e-12))).T @ derivatives / noise_of_mean


def relative_bounds(protocol: Protocol, t2: np.ndarray, region: Region = DEFAULT_REGION) -> dict[str, np.ndarray]:
    """Return, for each map and each T2 in seconds, the least standard deviation of an estimate over the true value.

    The other map, M0, the phase, B0 and B1 are unknown too. The bound of a map that they can mimic is infinite.
    """
    trains = [_whitened_derivatives(protocol, number, t2, region) for number in range(len(protocol.trains))]
    derivatives = np.concatenate([part for each in trains for part in (each.real, each.imag)], 1)
    bounds = {}
    for column, name in enumerate(MAP_NAMES):
        # The information on one unknown is the part of its derivative that the others cannot explain.
        own, others = derivatives[..., [column]], np.delete(derivatives, column, -1)
        information = np.square(own - others @ (np.linalg.pinv(others, 1e-8) @ own)).sum((1, 2))
        bounds[name] = np.where(information > 1e-6, 1 / np.sqrt(information.clip(1e-6)), np.inf)
    return bounds


@lru_cache(16)
def encoded_maps(protocol: Protocol) -> tuple[str, ...]:
    """Return the maps whose decay differs between the main echoes, and whose bound is below `MAX_ENCODED_BOUND`."""
    bounds = relative_bounds(protocol, np.array([TYPICAL_T2]))
    return tuple(name for name in varying_decays(protocol) if bounds[name][0] < MAX_ENCODED_BOUND)


def trainable_maps(protocol: Protocol) -> tuple[str, ...]:
    """Return the maps that a network may be trained to give: the encoded ones, or else the only decay that varies.

    Such a lone decay is measured weakly, but it cannot be mistaken for the other one.
    """
    varying = varying_decays(protocol)
    return encoded_maps(protocol) or (varying if len(varying) == 1 else ())
