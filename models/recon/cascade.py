"""The default reconstruction: a cascade of networks with data consistency after each, for any number of lines.

Windows have the shape (batch, slices, readout, phase), with the brain near one. With P the projection on the measured
band, each stage refines the missing detail, d <- d + (1 - P)(a + g (1 - P) T1w), from its two outputs a and g.
The image is then P(fast, with its sign restored) + d, so no stage can alter what was measured.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from models.networks.backbone import has_bfloat16
from models.networks.cascade import SpreadHead, Stage
from models.networks.spec import NetworkSpec
from models.recon.consistency import DETAIL_GAIN, Estimate, measured_band, missing_band
from models.recon.sampling import Sampling

TYPICAL_HALF_WIDTH = 0.05
BRIGHTEST_T1 = 2.0
"""Fat and enhanced vessels are clipped here. Their ringing would otherwise drown the brain's detail."""
REGRESSION_CELL = 4
"""The local regression is computed in cells of this many voxels a side, and smoothed over about three cells."""


def local_regression(fast: Tensor, blurred_t1: Tensor) -> tuple[Tensor, Tensor]:
    """Regress the fast scan's gradients on those of the equally blurred T1w, and return the slope and correlation.

    The slope times the T1w's detail is a first guess of the T2w's detail that does not depend on the T1w's contrast.
    """
    pair = torch.stack([fast, blurred_t1])
    (fast_x, t1_x), (fast_y, t1_y) = (pair[..., 1:, 1:] - each for each in (pair[..., :-1, 1:], pair[..., 1:, :-1]))
    products = [fast_x * t1_x + fast_y * t1_y, t1_x * t1_x + t1_y * t1_y, fast_x * fast_x + fast_y * fast_y]
    moments = functional.avg_pool2d(torch.cat(products, 1), REGRESSION_CELL, ceil_mode=True)
    for _ in range(2):
        moments = functional.avg_pool2d(moments, 3, 1, 1, count_include_pad=False)
    covariance, t1_power, fast_power = moments.chunk(3, 1)
    slope = (covariance / (t1_power + 2e-5)).clamp(-5, 5)
    correlation = covariance * (t1_power * fast_power + 1e-10).rsqrt()
    maps = functional.interpolate(torch.cat([slope, correlation], 1), fast.shape[-2:], mode="bilinear")
    return maps[:, : fast.shape[1]], maps[:, fast.shape[1] :]


class Cascade(nn.Module):
    calibration: Tensor
    """The factor on the half-widths that made them cover 90% of the brain at the end of the training."""

    def __init__(self, network: NetworkSpec, slices: int) -> None:
        super().__init__()
        self.slices, self.multiple = slices, 2 ** len(network.widths)
        inputs = [5 * slices + 1] + [2 * slices + 1] * (network.depth - 1)
        self.stages = nn.ModuleList(Stage(n, 2 * slices, network.widths, not i) for i, n in enumerate(inputs))
        self.spread = SpreadHead(network.widths[0], slices)
        self.register_buffer("calibration", torch.ones(()))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    @property
    def device(self) -> torch.device:
        return self.calibration.device

    def _precision(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=has_bfloat16(self.device))

    def _stacked(self, channels: list[Tensor]) -> Tensor:
        images = torch.cat(channels, 1)
        height, width = images.shape[-2:]
        if height % self.multiple or width % self.multiple:
            images = functional.pad(images, (0, -width % self.multiple, 0, -height % self.multiple))
        precision = torch.bfloat16 if has_bfloat16(self.device) else torch.float32
        return images.to(precision, memory_format=torch.channels_last)

    def forward(self, t1: Tensor, fast: Tensor, sampling: Sampling) -> Estimate:
        height, width = fast.shape[-2:]
        t1 = t1.clamp(max=BRIGHTEST_T1)
        blurred_t1 = sampling.low_pass(t1)
        t1_detail = DETAIL_GAIN * (t1 - blurred_t1)
        slope, correlation = local_regression(fast, blurred_t1.abs())
        blur = torch.full_like(fast[:, :1], math.log(width / len(sampling.lines) / 6))
        channels = [2 * fast - 1, 2 * t1 - 1, t1_detail, slope * t1_detail, correlation, blur]
        detail, features = torch.zeros_like(fast), None
        for stage in self.stages:
            stacked = self._stacked(channels)
            with self._precision():
                outputs, features = stage(stacked, features)
            added, gate = (
                outputs[..., :height, :width].to(fast.dtype, memory_format=torch.contiguous_format).chunk(2, 1)
            )
            update = torch.addcmul(added, gate, t1_detail)
            detail = detail + missing_band(update, sampling) / DETAIL_GAIN
            image = measured_band(fast, detail, sampling) + detail
            channels = [3 * image - 1.5, DETAIL_GAIN * detail, blur]
        with self._precision():
            spread = self.spread(features)
        spread = functional.interpolate(spread.float().contiguous().clamp(max=5), scale_factor=2, mode="bilinear")
        return Estimate(image, spread[..., :height, :width].exp() * (TYPICAL_HALF_WIDTH * self.calibration))
