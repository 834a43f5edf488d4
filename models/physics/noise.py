"""Thermal noise, in units of M0.

A sample's signal grows with the volume of the spins, and its noise with the square root of the bandwidth, 1 / dwell.
So an image of voxel volume V, which is sampled for a total time T, has noise in proportion to 1 / (V sqrt(T)).
A noise level is the standard deviation of the real or imaginary part of the reference image, where M0 is one.
"""

import numpy as np

from models.physics.protocol import Protocol

REFERENCE_VOXEL_MM3 = 12.0
REFERENCE_SAMPLING_TIME = 0.04
"""The reference image is sampled for this many seconds. With its voxel, it is close to a train of `se-moled`."""


def sample_noise(protocol: Protocol, level: float) -> np.ndarray:
    """Return, for each train, the standard deviation of the real or imaginary part of one k-space sample.

    The unit is that of k-space on `protocol.matrix` whose `to_image` is in units of M0.
    """
    voxel_mm3 = np.prod(protocol.spacing_mm) * 1e3 * protocol.slice_thickness
    dwells = np.array([train.dwell for train in protocol.trains])
    return level * REFERENCE_VOXEL_MM3 / voxel_mm3 * np.sqrt(REFERENCE_SAMPLING_TIME / dwells)
