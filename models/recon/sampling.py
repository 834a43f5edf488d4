"""Cartesian sampling of k-space, as a linear operator on NumPy arrays and on tensors.

Images have the shape (..., readout, phase). Frequencies are whole cycles per field of view, and the origin of the
Fourier transform is voxel N // 2, as in `models.kspace`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

Array = TypeVar("Array", np.ndarray, "Tensor")
Frequencies = tuple[int, ...]


def central_frequencies(count: int) -> Frequencies:
    """Return the `count` frequencies nearest zero. An even count has one more below zero, as scanners acquire it."""
    return tuple(range(-(count // 2), count - count // 2))


def _fourier_matrix(size: int, frequencies: Frequencies, library: Any) -> Any:
    """Return the measured columns of the unitary Fourier transform, with shape (size, frequencies)."""
    cycles = np.outer(np.arange(size) - size // 2, frequencies) % size / size
    return library.asarray((np.exp(-2j * np.pi * cycles) / np.sqrt(size)).astype(np.complex64))


def _real_waves(size: int, frequencies: Frequencies, library: Any) -> Any:
    """Return an orthonormal basis of the real signals whose frequencies were measured with both signs.

    It is computed by the library that uses it. In bfloat16, a change of its last bit moves a stored model's results.
    """
    measured = {each % size for each in frequencies}
    paired = np.array([each for each in range(size // 2 + 1) if {each, -each % size} <= measured])
    angles = library.asarray(np.outer(np.arange(size), paired) % size, dtype=library.float32) * (2 * np.pi / size)
    waves = library.hstack([library.cos(angles), library.sin(angles[:, 2 * paired % size > 0])])
    return waves / library.linalg.norm(waves, axis=0)


@lru_cache(256)
def _matrix_on(device: Any, build: Callable[..., Any], size: int, frequencies: Frequencies) -> Any:
    """Build a matrix once for each device. NumPy's arrays call their device "cpu", which is no torch device."""
    if isinstance(device, str):
        return build(size, frequencies, np)
    import torch  # Reading a prepared exam's sampling must not load torch.

    with torch.inference_mode(False):
        return build(size, frequencies, torch).to(device)


@dataclass(frozen=True)
class Sampling:
    """The part of each slice's k-space that a scan measured: the operator A = M F S of Fourier encoding.

    S multiplies by the coils' sensitivities, F is the unitary Fourier transform and M keeps the measured points.
    The products with small matrices beat an FFT when few lines are kept. Tensors must be in single precision.
    """

    shape: tuple[int, int]
    """The size of a slice along readout and phase encoding."""
    samples: Frequencies
    """The measured frequencies along the readout. Only a 3D scan can save time by leaving some out."""
    lines: Frequencies
    """The measured frequencies along phase encoding, in any pattern."""

    def __post_init__(self) -> None:
        for size, frequencies in zip(self.shape, (self.samples, self.lines), strict=True):
            if not frequencies or len(set(frequencies) & set(central_frequencies(size))) < len(frequencies):
                raise ValueError(f"frequencies must be distinct and fit a grid of {size} voxels, not {frequencies}")

    @classmethod
    def central(cls, shape: tuple[int, ...], lines: int, samples: int | None = None) -> Self:
        """Return the sampling of this many central lines of images of `shape`, each whole or cut to `samples`."""
        return cls((shape[-2], shape[-1]), central_frequencies(samples or shape[-2]), central_frequencies(lines))

    @classmethod
    def at_ratio(cls, shape: tuple[int, ...], ratio: float, box: bool = False) -> Self:
        """Return the central 1 / `ratio` of a grid: whole lines, or a box as a 3D scan with two phase axes takes."""
        if box:
            return cls.central(shape, central_lines(shape[-1], ratio**0.5), central_lines(shape[-2], ratio**0.5))
        return cls.central(shape, central_lines(shape[-1], ratio))

    @property
    def counts(self) -> tuple[int, int]:
        """The number of measured frequencies along readout and phase encoding."""
        return len(self.samples), len(self.lines)

    @property
    def is_box(self) -> bool:
        """Whether the readout is cut too."""
        return len(self.samples) < self.shape[0]

    def _matrices(self, build: Callable[..., Any], like: Array) -> tuple[Any, Any]:
        return (
            _matrix_on(like.device, build, self.shape[0], self.samples),
            _matrix_on(like.device, build, self.shape[1], self.lines),
        )

    def forward(self, images: Array, coils: Array | None = None) -> Array:
        """Return the measured k-space of real or complex images, with shape (..., samples, lines).

        With sensitivities of shape (..., coils, readout, phase), the result has shape (..., coils, samples, lines).
        """
        readout, phase = self._matrices(_fourier_matrix, images)
        seen = images if coils is None else images[..., None, :, :] * coils
        return readout.T @ ((seen + 0j) @ phase)

    def adjoint(self, kspace: Array, coils: Array | None = None) -> Array:
        """Return the complex zero-filled images of measured k-space, combined over the coils if there are any."""
        readout, phase = self._matrices(_fourier_matrix, kspace)
        images = readout.conj() @ kspace @ phase.conj().T
        return images if coils is None else (images * coils.conj()).sum(-3)

    def low_pass(self, images: Array) -> Array:
        """Project real images onto the frequencies that were measured with both signs, in real arithmetic.

        For an odd number of central lines this equals `adjoint(forward(images))`.
        """
        readout, phase = self._matrices(_real_waves, images)
        spectrum = images @ phase
        return (readout @ (readout.T @ spectrum) if self.is_box else spectrum) @ phase.T

    def zero_filled(self, images: Array) -> Array:
        """Return the magnitude images that a scanner makes of real images from these central lines."""
        return abs(self.low_pass(images))


Band = tuple[int, int]
"""How many central lines of k-space a scan holds along each axis of its slices."""


def central_lines(size: int, ratio: float) -> int:
    """Return the largest odd number of lines within 1 / `ratio` of `size`. An odd band keeps a real image real."""
    return max(1, (int(size / ratio) - 1) // 2 * 2 + 1)
