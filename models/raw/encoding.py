"""The encoding A = M F S of Cartesian lines, and the regularised least-squares solve with it.

Once the readout is transformed, each readout position is a problem of its own. Its normal matrix A^H A is the lines'
projector times the coils' Gram matrix, element by element. Images have the shape (batch, readout, phase).
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

SENSE_IMAGE_DEVIATION = 0.3
"""Linear SENSE takes what the lines do not show to be of this size. Its weight is (noise / this)²."""
LEAST_SENSE_WEIGHT = 0.001
FACTORED_AT_ONCE = 2**19
"""This many matrix elements are built and factored together, which keeps them in the cache."""


def line_waves(size: int, frequencies: np.ndarray) -> Tensor:
    """Return the measured columns of the centred unitary Fourier transform, with shape (size, lines)."""
    cycles = np.outer(np.arange(size) - size // 2, frequencies) % size / size
    return torch.from_numpy(np.exp(-2j * np.pi * cycles) / size**0.5).to(torch.complex64)


@dataclass(frozen=True)
class Measured:
    """Measured lines y = A x + noise, with their encoding."""

    lines: Tensor
    """The shape is (batch, coils, readout, lines)."""
    maps: Tensor
    """The coils' sensitivities, of shape (batch, coils, readout, phase), with a norm of one or zero at each voxel."""
    waves: Tensor
    """The rows of `line_waves` for the voxels that the maps span, which may be fewer than the field of view has."""
    noise: Tensor
    """The standard deviation of the complex noise, of shape (batch, 1, 1)."""

    def to(self, device: torch.device) -> Self:
        return type(self)(*(each.to(device) for each in (self.lines, self.maps, self.waves, self.noise)))

    def forward(self, images: Tensor) -> Tensor:
        return (self.maps * images[:, None]) @ self.waves

    def adjoint(self, lines: Tensor) -> Tensor:
        return torch.linalg.vecdot(self.maps, lines @ self.waves.mH, dim=1)

    def gradient(self, images: Tensor) -> Tensor:
        """Return A^H (y - A x), the direction in which the images come to fit the lines."""
        return self.adjoint(self.lines - self.forward(images))


class ExactSolve:
    """Applies (A^H A + weight)^-1. One Cholesky factor for each readout position serves every call."""

    def __init__(self, measured: Measured, weight: Tensor) -> None:
        """`weight` has the shape (batch, 1, 1)."""
        self.weight, (batch, _, rows, size) = weight, measured.maps.shape
        maps = measured.maps.permute(0, 2, 3, 1).flatten(0, 1)
        weights = weight.expand(batch, rows, 1).flatten(0, 1)
        projector = measured.waves @ measured.waves.mH
        # The matrices are built transposed, since LAPACK would otherwise copy the factors at every solve.
        self._factors = maps.new_empty((len(maps), size, size)).mT
        step = max(1, FACTORED_AT_ONCE // size**2)
        for part in (slice(start, start + step) for start in range(0, len(maps), step)):
            normal = (maps[part] @ maps[part].mH).mul_(projector)
            normal.diagonal(dim1=1, dim2=2).add_(weights[part])
            self._factors[part] = torch.linalg.cholesky_ex(normal.mT).L

    def __call__(self, images: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(self._factors, images.flatten(0, 1)[..., None], upper=False)
        return torch.linalg.solve_triangular(self._factors.mH, half, upper=True).reshape(images.shape)


def linear_sense(measured: Measured) -> Tensor:
    """Return the exact regularised least-squares images, for data whose brain is near one."""
    weight = (measured.noise / SENSE_IMAGE_DEVIATION).square().clamp(min=LEAST_SENSE_WEIGHT)
    return ExactSolve(measured, weight)(measured.adjoint(measured.lines))


def iterated_sense(measured: Measured, weight: Tensor, iterations: int) -> Tensor:
    """Approach the minimum of |A x - y|² + weight |x|² by conjugate gradients, for each readout position by itself."""

    def dot(first: Tensor, second: Tensor) -> Tensor:
        return torch.linalg.vecdot(first, second).real[..., None]

    direction = residual = measured.adjoint(measured.lines)
    images, power = torch.zeros_like(residual), dot(residual, residual)
    for _ in range(iterations):
        product = measured.adjoint(measured.forward(direction)) + weight * direction
        step = power / (dot(direction, product) + 1e-20)
        images, residual = images + step * direction, residual - step * product
        earlier, power = power, dot(residual, residual)
        direction = residual + power / (earlier + 1e-20) * direction
    return images
