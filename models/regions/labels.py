"""The label that fills most of each voxel of a map."""

from collections.abc import Callable

import numpy as np
import torch

from models.regions.images import tensor, transformed

_OFFSETS = [(0, 0, 0), (-0.25, -0.25, -0.375), (0.25, 0.25, -0.125), (-0.25, 0.25, 0.125), (0.25, -0.25, 0.375)]
"""The points within a voxel that vote for its label, in voxels. The first settles a tie."""


def labels_at(labels: np.ndarray, affine: np.ndarray, points: torch.Tensor) -> np.ndarray:
    """Return the nearest label to each world point, or zero outside the grid."""
    indices = transformed(np.linalg.inv(affine), points).round().long().numpy()
    inside = np.asarray(((indices >= 0) & (indices < labels.shape)).all(axis=-1))
    return np.asarray(labels[tuple(np.moveaxis(indices * inside[..., None], -1, 0))] * inside)


def majority(label_of: Callable[[torch.Tensor], np.ndarray], centres: torch.Tensor, affine: np.ndarray) -> np.ndarray:
    """Return the commonest label within each voxel, given its centre and the grid's matrix for its extent."""
    votes = np.stack([label_of(centres + tensor(affine[:3, :3] @ offset)) for offset in _OFFSETS])
    support = np.stack([(votes == vote).sum(axis=0) for vote in votes])
    return np.asarray(np.take_along_axis(votes, support.argmax(axis=0)[None], 0)[0])
