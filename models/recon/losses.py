"""What the training of a reconstruction minimises."""

import torch
from torch import Tensor, nn

from models.recon.augmentation import Patches
from models.recon.consistency import missing_band
from models.recon.sampling import Sampling

COVERAGE = 0.9
OUTSIDE_WEIGHT = 0.1
"""The weight of a voxel outside the brain."""
ERROR_FLOOR = 1e-3
"""This is added to a patch's zero-filled squared error, so that nearly empty patches do not dominate."""
INTERVAL_WEIGHT = 0.1


def _mean(images: Tensor) -> Tensor:
    return images.mean((1, 2, 3))


def interval_loss(half_width: Tensor, error: Tensor) -> Tensor:
    """Return the pinball loss, on a logarithmic scale. It is least where the half-width is the error's 90% quantile."""
    excess = (error.abs() + 1e-4).log() - (half_width + 1e-4).log()
    return torch.maximum(COVERAGE * excess, (COVERAGE - 1) * excess)


class PatchLoss(nn.Module):
    """The squared error of reconstructed patches as a share of zero-filling's, and the loss of their intervals.

    Some patches are reconstructed twice, the second time with decoys in the T1w, and the change is penalised.
    Comparing two results cancels the noise and the anatomy, which would drown a few voxels of decoy in the error.
    """

    def __init__(self, model: nn.Module, decoy_weight: float) -> None:
        super().__init__()
        self.model, self.decoy_weight = model, decoy_weight

    def forward(self, patches: Patches, sampling: Sampling) -> Tensor:
        t1, fast, t2, noisy_t2, brain = patches
        count, decoyed, weight = len(fast), len(t1) - len(fast), brain.clamp(min=OUTSIDE_WEIGHT)
        baseline = _mean(missing_band(t2, sampling).square() * weight) + ERROR_FLOOR
        images, half_width = self.model(t1, torch.cat([fast, fast[:decoyed]]), sampling)
        loss = (_mean((images[:count] - t2).square() * weight) / baseline).mean()
        if decoyed:
            change = _mean((images[count:] - images[:decoyed]).square()) / baseline[:decoyed]
            loss = loss + self.decoy_weight * change.mean()
        if half_width is not None:
            misses = interval_loss(half_width[:count], images[:count].detach() - noisy_t2)
            loss = loss + INTERVAL_WEIGHT * (misses * weight).mean()
        return loss


class SliceLoss(nn.Module):
    """The mean squared error over whole slices, as in Xiang et al. (MICCAI 2018)."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, t1: Tensor, t2: Tensor, sampling: Sampling) -> Tensor:
        return (self.model(t1, sampling.zero_filled(t2), sampling).image - t2).square().mean()
