"""T1-guided reconstruction of T2. Windows have the shape (batch, slices, readout, phase)."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from models.networks.backbone import Backbone
from models.networks.spec import NetworkSpec
from models.recon.sampling import Band

DETAIL_GAIN = 4
"""Brings the missing band, which is a few percent of the peak, to the scale of the other channels."""
SIGN_STEPS = 3


@dataclass(frozen=True)
class ReconSpec:
    network: NetworkSpec
    slices: int
    inputs: Literal["both", "t2", "t1"]
    keeps_band: bool
    """Predict only what the scan lacks. The paper's network predicts the whole image."""


@lru_cache(32)
@torch.inference_mode(False)
def _waves(size: int, lines: int, device: torch.device) -> Tensor:
    """An orthonormal basis of the band. Projecting on it beats an FFT at these sizes, most of all at odd ones."""
    angles = torch.outer(torch.arange(size), torch.arange((lines + 1) // 2)) % size * (2 * torch.pi / size)
    return functional.normalize(torch.cat([angles.cos(), angles[:, 1:].sin()], 1), dim=0).to(device)


def low_pass(images: Tensor, band: Band) -> Tensor:
    if band[0] < images.shape[-2]:
        waves = _waves(images.shape[-2], band[0], images.device)
        images = waves @ (waves.T @ images)
    waves = _waves(images.shape[-1], band[1], images.device)
    return images @ waves @ waves.T


def restore_band(estimate: Tensor, fast: Tensor, band: Band) -> Tensor:
    """Data consistency. A magnitude scan has lost the sign of its ringing, so the estimate supplies that."""
    smooth = low_pass(estimate, band)
    return estimate + low_pass(fast.copysign(smooth) - smooth, band)


@torch.no_grad()
def _signed(fast: Tensor, detail: Tensor, band: Band) -> Tensor:
    """The scan with the sign of its ringing: that which, with the detail added, makes an image nowhere negative.

    Alternating projections find it. Their first steps are soft, or each voxel would keep the sign that it began with.
    """
    steepness, smooth = 2 / (fast + 1e-6), low_pass((fast + detail).clamp_(min=0), band)
    for _ in range(SIGN_STEPS - 1):
        measured = low_pass(fast * (smooth * steepness).tanh_(), band)
        smooth = low_pass((measured + detail).clamp_(min=0), band)
    return fast.copysign(smooth)


class Reconstructor(nn.Module):
    def __init__(self, spec: ReconSpec) -> None:
        super().__init__()
        self.spec = spec
        self.inputs = len(self.channels(torch.zeros(1, 2), torch.zeros(1, 2), (1, 1)))
        self.backbone = Backbone(spec.network, self.inputs * spec.slices, spec.slices)

    def channels(self, t1: Tensor, fast: Tensor, band: Band) -> list[Tensor]:
        """The network's input, slice by slice."""
        channels = [] if self.spec.inputs == "t1" else [fast]
        if self.spec.inputs != "t2":
            channels += [t1, DETAIL_GAIN * (t1 - low_pass(t1, band))] if self.spec.keeps_band else [t1]
        return channels

    def image(self, output: Tensor, fast: Tensor, band: Band) -> Tensor:
        """What the network's output stands for, slice by slice."""
        if not self.spec.keeps_band:
            return output
        # Nothing trains the output within the band, so that part must not even decide a sign.
        detail = (output - low_pass(output, band)) / DETAIL_GAIN
        return detail + low_pass(_signed(fast, detail, band), band)

    def forward(self, t1: Tensor, fast: Tensor, band: Band) -> Tensor:
        return self.image(self.backbone(torch.cat(self.channels(t1, fast, band), 1)), fast, band)


class ReconLoss(nn.Module):
    """Mean squared error, weighted by voxel; and `caution` times the squared change that decoys in the T1w make.

    Comparing two results cancels the noise and the anatomy, which would drown a few voxels of decoy in the error.
    """

    def __init__(self, model: Reconstructor, caution: float = 0.0) -> None:
        super().__init__()
        self.model, self.caution = model, caution

    def forward(self, t1: Tensor, fast: Tensor, band: Tensor, t2: Tensor, weight: Tensor) -> Tensor:
        """`t1` may go on past the batch, with its first examples again, now with decoys."""
        count, repeated = len(fast), len(t1) - len(fast)
        results = self.model(t1, torch.cat([fast, fast[:repeated]]), (int(band[0]), int(band[1])))
        error = ((results[:count] - t2).square() * weight).mean()
        return error + self.caution * (results[count:] - results[:repeated]).square().mean() if repeated else error
