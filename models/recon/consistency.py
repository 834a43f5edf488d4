"""Data consistency for a magnitude scan that holds the central lines of k-space. Images end in (readout, phase)."""

from typing import NamedTuple

import torch
from torch import Tensor

from models.recon.sampling import Sampling

SIGN_STEPS = 3
DETAIL_GAIN = 4
"""This brings the missing band, which is a few percent of the peak, to the scale of a network's other channels."""


class Estimate(NamedTuple):
    """What a reconstruction network returns."""

    image: Tensor
    half_width: Tensor | None
    """Half the width of the interval around each voxel that holds the true value nine times in ten."""


def missing_band(images: Tensor, sampling: Sampling) -> Tensor:
    """Return the detail of real images that the scan does not measure."""
    return images - sampling.low_pass(images)


def restore_band(estimate: Tensor, fast: Tensor, sampling: Sampling, whole: bool) -> Tensor:
    """Put the measured band back. A magnitude scan has lost the sign of its ringing, so the estimate supplies that.

    An image's phase moves some of what was measured beyond the band of its magnitude. With `whole`, that is kept too.
    """
    smooth = sampling.low_pass(estimate)
    lacking = fast.copysign(smooth) - smooth
    return estimate + (lacking if whole else sampling.low_pass(lacking))


@torch.no_grad()
def measured_band(fast: Tensor, detail: Tensor, sampling: Sampling) -> Tensor:
    """Return the scan with the sign of its ringing: the sign that, with the detail added, leaves no voxel negative.

    Alternating projections find it. Their first steps are soft, or each voxel would keep the sign that it began with.
    """
    steepness, smooth = 2 / (fast + 1e-6), sampling.low_pass((fast + detail).clamp_(min=0))
    for _ in range(SIGN_STEPS - 1):
        measured = sampling.low_pass(fast * (smooth * steepness).tanh_())
        smooth = sampling.low_pass((measured + detail).clamp_(min=0))
    return sampling.low_pass(fast.copysign(smooth))
