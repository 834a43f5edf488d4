"""What the training of the unrolled reconstruction minimises."""

import torch
from torch import Tensor, nn

from models.raw.cascade import RawCascade
from models.raw.encoding import Measured
from models.raw.simulation import Examples
from models.recon.losses import INTERVAL_WEIGHT, OUTSIDE_WEIGHT, interval_loss

ERROR_FLOOR = 1e-4
"""This is added to each strip's squared error, so that nearly empty strips do not dominate."""


class StripLoss(nn.Module):
    """The mean of log(1 + error / floor) over the strips, which is their PSNR turned round, and their intervals' loss.

    The logarithm gives easy and hard samplings the same weight. Strips that come twice, the second time with decoys
    in the T1w, are penalised for the change between their two results.
    """

    def __init__(self, model: RawCascade, decoy_weight: float) -> None:
        super().__init__()
        self.model, self.decoy_weight = model, decoy_weight

    def forward(self, examples: Examples) -> Tensor:
        measured, t1, t2, full_scan, brain = examples
        count, decoyed, weight = len(t2), len(t1) - len(t2), brain.clamp(min=OUTSIDE_WEIGHT)
        lines, maps, noise = (
            torch.cat([each, each[:decoyed]]) for each in (measured.lines, measured.maps, measured.noise)
        )
        solution = self.model(Measured(lines, maps, measured.waves, noise), t1)
        images = solution.image.abs()
        errors = ((images[:count] - t2).square() * weight).mean((1, 2)) + ERROR_FLOOR
        loss = (errors / ERROR_FLOOR).log().mean()
        if decoyed:
            changes = (images[count:] - images[:decoyed]).square().mean((1, 2))
            loss = loss + self.decoy_weight * (changes / errors[:decoyed].detach()).mean()
        misses = interval_loss(solution.half_width[:count], images[:count].detach() - full_scan)
        return loss + INTERVAL_WEIGHT * (misses * weight).mean()
