"""One slice of a Cartesian scan, already transformed along the readout. All Fourier transforms are unitary."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from models.kspace import to_image

MIN_CALIBRATION_LINES = 8


@dataclass(frozen=True)
class Lines:
    """Lines of k-space. Each readout position is a problem of its own."""

    values: np.ndarray
    """Complex, with shape (coils, readout positions, lines)."""
    frequencies: np.ndarray
    """The lines' frequencies in cycles per field of view, ascending."""

    def only(self, frequencies: np.ndarray) -> Self:
        """Keep those of these frequencies that were measured."""
        kept = np.isin(self.frequencies, frequencies)
        return replace(self, values=self.values[..., kept], frequencies=self.frequencies[kept])

    def mixed(self, matrix: np.ndarray) -> Self:
        """Return the lines of virtual coils, given a matrix of shape (virtual coils, coils)."""
        return replace(self, values=np.tensordot(matrix.astype(np.complex64), self.values, 1))

    def coil_images(self, size: int) -> np.ndarray:
        """Return the zero-filled images, with shape (coils, readout, size)."""
        kspace = np.zeros((*self.values.shape[:2], size), np.complex64)
        kspace[..., size // 2 + self.frequencies] = self.values
        return to_image(kspace, (-1,)) * np.float32(size**0.5)

    def root_sum_of_squares(self, size: int) -> np.ndarray:
        """Return the zero-filled magnitude image, with shape (readout, size)."""
        return np.linalg.norm(self.coil_images(size), axis=0)


def central_run(frequencies: np.ndarray) -> np.ndarray:
    """Return the consecutive frequencies around zero. There are none if zero itself is missing."""
    runs = np.split(frequencies, np.flatnonzero(np.diff(frequencies) > 1) + 1)
    return next((run for run in runs if 0 in run), frequencies[:0])


@dataclass(frozen=True)
class RawSlice:
    image: Lines
    calibration: Lines
    """Consecutive central lines: a part of the image's, or those of a separate scan with another contrast."""
    size: int
    """The number of voxels along phase encoding, with any oversampling."""
