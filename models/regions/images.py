"""Images that can be sampled at any world point, differentiably. The world is RAS millimetres."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
import torch
from torch.nn.functional import grid_sample


def tensor(values: object) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(values, np.float32))


def transformed(matrix: np.ndarray, points: torch.Tensor) -> torch.Tensor:
    """Apply a 4x4 matrix to points of shape (..., 3)."""
    return points @ tensor(matrix[:3, :3].T) + tensor(matrix[:3, 3])


def grid_points(affine: np.ndarray, shape: Sequence[int]) -> torch.Tensor:
    """Return the world position of each voxel, with shape (*shape, 3)."""
    return transformed(affine, tensor(np.moveaxis(np.indices(shape, np.float32), 0, -1)))


@lru_cache(64)
def _gaussian(size: int, width: float) -> torch.Tensor:
    weights = np.exp(-0.5 * ((np.arange(size)[:, None] - np.arange(size)) / max(width, 1e-3)) ** 2)
    weights[weights < 1e-5] = 0  # Denormal numbers are slow.
    return tensor(weights / weights.sum(axis=1, keepdims=True))


def blurred(values: torch.Tensor, widths: float | np.ndarray) -> torch.Tensor:
    """Smooth the last three axes by Gaussians with these standard deviations, in voxels."""
    sides = values.shape[-3:]
    first, second, third = map(_gaussian, sides, np.broadcast_to(widths, 3).tolist())
    return (first @ (second @ (values @ third.T)).flatten(-2)).unflatten(-1, sides[1:])


@dataclass(frozen=True)
class Image:
    values: torch.Tensor
    """Its shape is (channels, i, j, k)."""
    affine: np.ndarray

    @classmethod
    def of(cls, affine: np.ndarray, *channels: np.ndarray) -> Self:
        return cls(torch.stack([tensor(channel) for channel in channels]), affine)

    def smoothed(self, millimetres: float) -> Self:
        return type(self)(blurred(self.values, millimetres / np.linalg.norm(self.affine[:3, :3], axis=0)), self.affine)

    def at(self, points: torch.Tensor, outside: str = "zeros") -> torch.Tensor:
        """Return trilinear samples of shape (channels, ...). With `outside="border"` the edge continues outwards."""
        sides = np.array(self.values.shape[1:])
        to_unit_cube = np.diag([*2 / sides, 1.0])
        to_unit_cube[:3, 3] = 1 / sides - 1
        places = transformed((to_unit_cube @ np.linalg.inv(self.affine))[[2, 1, 0, 3]], points)  # torch counts from k.
        samples = grid_sample(self.values[None], places.view(1, 1, 1, -1, 3), padding_mode=outside, align_corners=False)
        return samples.view(-1, *points.shape[:-1])

    def covers(self, points: torch.Tensor) -> torch.Tensor:
        """Return one within the field of view, falling to zero across its outermost voxels."""
        return type(self)(torch.ones_like(self.values[:1]), self.affine).at(points)[0]


def minimise(loss: Callable[[], torch.Tensor], parameters: Sequence[torch.Tensor], steps: int) -> None:
    """Change the parameters in place, by L-BFGS."""
    optimiser = torch.optim.LBFGS(parameters, max_iter=steps, history_size=20, line_search_fn="strong_wolfe")

    def closure() -> torch.Tensor:
        optimiser.zero_grad()
        (value := loss()).backward()
        return value

    optimiser.step(closure)
