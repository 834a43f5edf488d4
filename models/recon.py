"""T1-guided reconstruction of T2. Windows have the shape (batch, slices, readout, phase)."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from models.networks.backbone import Backbone
from models.networks.spec import NetworkSpec

DETAIL_GAIN = 4
"""Brings the missing band, which is a few percent of the peak, to the scale of the other channels."""


@dataclass(frozen=True)
class ReconSpec:
    network: NetworkSpec
    slices: int
    inputs: Literal["both", "t2", "t1"]
    keeps_band: bool
    """Predict only what the scan lacks. The paper's network predicts the whole image."""


def low_pass(images: Tensor, lines: int) -> Tensor:
    return torch.fft.irfft(torch.fft.rfft(images)[..., : (lines + 1) // 2], images.shape[-1])


def restore_band(estimate: Tensor, fast: Tensor, lines: int) -> Tensor:
    """Data consistency. A magnitude scan has lost the sign of its ringing, so the estimate supplies that."""
    smooth = low_pass(estimate, lines)
    return estimate + low_pass(torch.where(smooth < 0, -fast, fast) - smooth, lines)


class Reconstructor(nn.Module):
    def __init__(self, spec: ReconSpec) -> None:
        super().__init__()
        self.spec = spec
        channels = len(self._channels(torch.zeros(1, 2), torch.zeros(1, 2), 1))
        self.backbone = Backbone(spec.network, channels * spec.slices, spec.slices)

    def _channels(self, t1: Tensor, fast: Tensor, lines: int) -> list[Tensor]:
        channels = [] if self.spec.inputs == "t1" else [fast]
        if self.spec.inputs != "t2":
            channels += [t1, DETAIL_GAIN * (t1 - low_pass(t1, lines))] if self.spec.keeps_band else [t1]
        return channels

    def forward(self, t1: Tensor, fast: Tensor, lines: int) -> Tensor:
        output = self.backbone(torch.cat(self._channels(t1, fast, lines), 1))
        return restore_band(fast + output / DETAIL_GAIN, fast, lines) if self.spec.keeps_band else output


class ReconLoss(nn.Module):
    """Mean squared error, weighted by voxel."""

    def __init__(self, model: Reconstructor) -> None:
        super().__init__()
        self.model = model

    def forward(self, t1: Tensor, fast: Tensor, lines: Tensor, t2: Tensor, weight: Tensor) -> Tensor:
        return ((self.model(t1, fast, int(lines)) - t2).square() * weight).mean()
