"""Where each voxel of an echo-planar map lies in a T1w.

The head may have moved between the scans, and off-resonance shifts each voxel along phase encoding. Both are fitted,
as a rigid motion and a smooth displacement, so that a polynomial of the T1w explains the map's logarithm.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from models.regions.images import Image, blurred, minimise, tensor, transformed
from models.regions.warping import RADIUS_MM

KNOT_MM = 18
"""The distance between the Gaussian bumps that make up the distortion."""
ROUNDS = ((5.0, False, 20), (2.5, True, 30), (0.8, True, 30))
"""The blur in millimetres, whether the distortion is fitted, and the number of steps of each round."""
MOST_POINTS = 24_000
MISFIT_CM3 = 0.5
"""The map holds about one independent value in this volume, which weighs the misfit against the expected sizes."""
EXPECTED_MOTION_MM, EXPECTED_DISTORTION_MM = 5, 2


@dataclass(frozen=True)
class Placement:
    points: torch.Tensor
    """The place of each voxel in the T1w's world, with shape (i, j, slices, 3)."""
    agreement: float
    """The share of the variance of the map's logarithm that the T1w explains within the brain."""
    motion_mm: float
    """The mean distance that the brain was moved."""
    distortion_mm: float
    """The displacement that 5% of the brain exceed."""


def _bumps(size: int, voxel_mm: float) -> torch.Tensor:
    knots = np.arange(0, (size - 1) * voxel_mm + KNOT_MM, KNOT_MM)
    weights = np.exp(-(((np.arange(size)[:, None] * voxel_mm - knots) / KNOT_MM) ** 2))
    weights[weights < 1e-4] = 0
    return tensor(weights / np.linalg.norm(weights, axis=1, keepdims=True))


def _residual(t1: torch.Tensor, target: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Return what the best cubic polynomial of the T1w leaves of the target."""
    level = t1.clamp(max=1.3) - 0.7
    powers = torch.stack([torch.ones_like(level), level, level**2, level**3])
    with torch.no_grad():  # At the optimum, the misfit does not change with the coefficients.
        normal = (powers * weights) @ powers.T + 1e-3 * torch.eye(4)
        coefficients = torch.linalg.solve(normal, (powers * weights) @ target)
    return target - coefficients @ powers


def place_map(seconds: np.ndarray, affine: np.ndarray, t1: Image, phase_axis: int | None) -> Placement:
    """Align a relaxation map of shape (i, j, slices), which is zero where it has no value.

    The channels of `t1` are the brain, at about one in white matter, and its mask. A map without distortion has no
    `phase_axis`.
    """
    spacing, has_value = np.linalg.norm(affine[:3, :3], axis=0), tensor(seconds > 0)
    logs = tensor(np.log(seconds.clip(0.02, 0.3))) * has_value
    indices = tensor(np.moveaxis(np.indices(seconds.shape), 0, -1))
    world = transformed(affine, indices)
    centre, across = world[has_value > 0].mean(0), tensor(affine[:3, 2])
    along = tensor(np.zeros(3) if phase_axis is None else affine[:3, phase_axis] / spacing[phase_axis])
    bases = [_bumps(size, step) for size, step in zip(seconds.shape, spacing, strict=True)]
    motion, knots = (
        torch.zeros(6, requires_grad=True),
        torch.zeros([each.shape[1] for each in bases], requires_grad=True),
    )

    def distortion() -> torch.Tensor:
        return torch.einsum("ia,ajk->ijk", bases[0], bases[1] @ knots @ bases[2].T)

    def placed(chosen: torch.Tensor | slice) -> torch.Tensor:
        turn = torch.linalg.matrix_exp(torch.linalg.cross(torch.eye(3), motion[None, :3].expand(3, 3) / RADIUS_MM))
        offsets = world.view(-1, 3)[chosen] - centre + distortion().flatten()[chosen, None] * along
        return offsets @ turn.T + centre + motion[3:]

    def misfit(brain: Image, chosen: torch.Tensor, target: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        samples = brain.at(placed(chosen) + torch.tensor([-0.25, 0.25])[:, None, None] * across)[0].mean(0)
        return _residual(samples, target, weights)

    def loss(residual: partial[torch.Tensor], scale: float, count: float) -> torch.Tensor:
        """This is the negative log posterior, with Cauchy errors so that lesions and artefacts weigh little."""
        prior = (motion / EXPECTED_MOTION_MM).square().sum() + (knots / EXPECTED_DISTORTION_MM).square().sum()
        return count * torch.log1p((residual() / scale) ** 2).mean() + prior / 2

    agreement, inside = 0.0, torch.zeros(0, dtype=torch.long)
    for millimetres, is_distorted, steps in ROUNDS:
        widths = np.array([*millimetres / spacing[:2], 0])
        target = (blurred(logs, widths) / blurred(has_value, widths).clamp(1e-3)).flatten()
        brain = Image(t1.values[:1], t1.affine).smoothed(float(np.hypot(millimetres, spacing[0] / 3)))
        with torch.no_grad():
            inside = torch.nonzero((t1.at(placed(slice(None)))[1] > 0.9) & (has_value.flatten() > 0))[:, 0]
        if len(inside) < 200:
            return Placement(world, 0.0, 0.0, 0.0)
        chosen = inside[torch.randperm(len(inside), generator=torch.Generator().manual_seed(0))[:MOST_POINTS]].sort()[0]
        residual = partial(misfit, brain, chosen, target[chosen], torch.ones(len(chosen)))
        scale = 2 * float(residual().detach().abs().median()) + 1e-3
        count = len(inside) * float(spacing.prod()) / 1000 / MISFIT_CM3 * (1 if is_distorted else 0.3)
        minimise(partial(loss, residual, scale, count), [motion, knots] if is_distorted else [motion], steps)
        agreement = 1 - float(residual().detach().var() / target[chosen].var().clamp(1e-9))
    with torch.no_grad():
        points, shifts = placed(slice(None)), distortion().flatten()[inside]
        rigid = points[inside] - world.view(-1, 3)[inside] - shifts[:, None] * along
        return Placement(
            points.view(world.shape), agreement, float(rigid.norm(dim=1).mean()), float(shifts.abs().quantile(0.95))
        )
