"""Non-linear registration of a brain to a template of the same contrast.

An affine fit comes first. A displacement field then climbs the local correlation, with its steps and the field itself
smoothed by Gaussians, as in greedy registration.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from models.regions.images import Image, blurred, grid_points, minimise, tensor, transformed

RADIUS_MM = 60
"""A change of one in the affine matrix moves the cortex by about this distance."""
LEVELS = ((6.0, 30), (3.5, 30), (2.0, 16))
"""The voxel size in millimetres and the number of steps of each level."""
WINDOW, STEP_SMOOTHING, FIELD_SMOOTHING = 1.7, 2.0, 0.6
"""The standard deviations, in voxels, of the correlation's window and of the two smoothings."""
STEP = 0.3
"""The length of a typical step, in voxels."""
FLAT = 1e-3
"""A local variance below this is noise. The brain's brightness is about one."""


@dataclass(frozen=True)
class Warp:
    matrix: np.ndarray
    displacement: Image
    """Three channels of millimetres, which are added before the matrix is applied."""
    agreement: float
    """The mean local correlation of the two brains after registration."""

    def __call__(self, points: torch.Tensor) -> torch.Tensor:
        """Return the template's points that correspond to these of the subject."""
        return transformed(self.matrix, points + self.displacement.at(points, "border").movedim(0, -1))


def _brain_points(image: Image) -> np.ndarray:
    return transformed(image.affine, 2.0 * torch.nonzero(image.values[0, ::2, ::2, ::2] > 0)).numpy()


def _box(points: np.ndarray, millimetres: float) -> tuple[np.ndarray, torch.Tensor]:
    """Return the matrix and the points of an upright grid around a brain."""
    affine = np.diag([*[millimetres] * 3, 1.0])
    affine[:3, 3] = points.min(axis=0) - 3 * millimetres
    return affine, grid_points(affine, (np.ptp(points, axis=0) // millimetres + 7).astype(int))


def _fit_affine(subject: Image, template: Image, brain: np.ndarray) -> np.ndarray:
    centre, target = brain.mean(axis=0), _brain_points(template).mean(axis=0)
    change, shift = torch.zeros(3, 3, requires_grad=True), tensor(target).clone().requires_grad_()

    def loss(offsets: torch.Tensor, fixed: torch.Tensor, moving: Image) -> torch.Tensor:
        moved = moving.at(offsets + offsets @ change.T / RADIUS_MM + shift)[0]
        return -1000 * torch.corrcoef(torch.stack([fixed, moved]))[0, 1]

    for millimetres in (8.0, 5.0):
        points = _box(brain, millimetres)[1].view(-1, 3)
        points = points[subject.covers(points) > 0.99]
        fixed, moving = subject.smoothed(millimetres / 2).at(points)[0], template.smoothed(millimetres / 2)
        minimise(partial(loss, points - tensor(centre), fixed, moving), [change, shift], 30)
    matrix = np.eye(4)
    matrix[:3, :3] += change.detach().numpy() / RADIUS_MM
    matrix[:3, 3] = shift.detach().numpy() - matrix[:3, :3] @ centre
    return matrix


def register(subject: Image, template: Image) -> Warp:
    """Register two brains, each of which is zero outside its mask and about one in white matter."""
    brain = _brain_points(subject)
    matrix = _fit_affine(subject, template, brain)
    field, agreement = Image(torch.zeros(3, 1, 1, 1), np.eye(4)), 0.0
    for millimetres, steps in LEVELS:
        affine, points = _box(brain, millimetres)
        fixed = subject.smoothed(millimetres / 2.5).at(points)[0]
        covered = subject.covers(points)
        moving = Image(template.smoothed(millimetres / 2.5).values, np.linalg.solve(matrix, template.affine))
        mean, square = blurred(torch.stack([fixed, fixed**2]), WINDOW)
        variance = square - mean**2 + FLAT
        shifts, momentum = field.at(points, "border"), torch.zeros(())
        for _ in range(steps):
            moved = moving.at(points + shifts.movedim(0, -1))[0] * covered
            other_mean, other_square, product = blurred(torch.stack([moved, moved**2, moved * fixed]), WINDOW)
            other_variance, covariance = other_square - other_mean**2 + FLAT, product - mean * other_mean
            correlation = covariance / (variance * other_variance).sqrt()
            # This is the correlation's derivative by the voxel at the centre of its window.
            slope = (fixed - mean - covariance / other_variance * (moved - other_mean)) / (
                variance * other_variance
            ).sqrt()
            force = blurred(torch.stack(torch.gradient(moved)) * (slope * covered**8), STEP_SMOOTHING)
            if not momentum.ndim:
                scale = STEP * millimetres / force[:, fixed > 0.3].square().sum(0).mean().sqrt().clamp(1e-6)
            momentum = (0.5 * momentum + scale * force).clamp_(-millimetres / 2, millimetres / 2)
            shifts = blurred(shifts + momentum, FIELD_SMOOTHING)
        field, agreement = Image(shifts, affine), float(correlation[fixed > 0.3].mean())
    return Warp(matrix, field, agreement)
