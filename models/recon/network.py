"""Reconstruction in one pass of one network, for one ratio, as in Xiang et al. (MICCAI 2018).

Windows have the shape (batch, slices, readout, phase).
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from models.networks.backbone import Backbone
from models.networks.spec import NetworkSpec
from models.recon.consistency import DETAIL_GAIN, Estimate, measured_band, missing_band
from models.recon.sampling import Sampling


@dataclass(frozen=True)
class ReconSpec:
    network: NetworkSpec
    slices: int
    inputs: Literal["both", "t2", "t1"]
    keeps_band: bool
    """Predict only what the scan lacks. The paper's network predicts the whole image."""


class Reconstructor(nn.Module):
    def __init__(self, spec: ReconSpec) -> None:
        super().__init__()
        self.spec, self.slices = spec, spec.slices
        self.inputs = len(self.channels(torch.zeros(1, 2), torch.zeros(1, 2), Sampling.central((1, 2), 1)))
        self.backbone = Backbone(spec.network, self.inputs * spec.slices, spec.slices)

    @property
    def device(self) -> torch.device:
        return self.backbone.device

    def channels(self, t1: Tensor, fast: Tensor, sampling: Sampling) -> list[Tensor]:
        """Return the network's input, slice by slice."""
        channels = [] if self.spec.inputs == "t1" else [fast]
        if self.spec.inputs != "t2":
            channels += [t1, DETAIL_GAIN * missing_band(t1, sampling)] if self.spec.keeps_band else [t1]
        return channels

    def image(self, output: Tensor, fast: Tensor, sampling: Sampling) -> Tensor:
        """Return the image that the network's output stands for, slice by slice."""
        if not self.spec.keeps_band:
            return output
        # Nothing trains the output within the band, so that part must not even decide a sign.
        detail = missing_band(output, sampling) / DETAIL_GAIN
        return detail + measured_band(fast, detail, sampling)

    def forward(self, t1: Tensor, fast: Tensor, sampling: Sampling) -> Estimate:
        output = self.backbone(torch.cat(self.channels(t1, fast, sampling), 1))
        return Estimate(self.image(output, fast, sampling), None)
