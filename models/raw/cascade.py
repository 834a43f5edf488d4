"""The unrolled reconstruction: small networks, with an exact solve against the measured lines before each.

Images have the shape (batch, readout, phase), with the brain near one. A network proposes z, and the solve returns
the x that minimises |A x - y|² + weight |x - z|², as in MoDL (Aggarwal et al., IEEE TMI 38:394, 2019). The T1w enters
only the proposals, and the last step is one towards the measured lines.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from models.networks.backbone import has_bfloat16
from models.networks.cascade import SpreadHead, Stage
from models.networks.spec import NetworkSpec
from models.raw.encoding import ExactSolve, Measured
from models.recon.cascade import BRIGHTEST_T1, TYPICAL_HALF_WIDTH, local_regression

PROPOSAL_ERROR = 0.09
"""The solve takes a proposal to be this far off. Its weight is the noise variance over the square of this."""
FINAL_ERROR = 0.03
"""The same for the last proposal."""
WEIGHTS = (0.004, 0.3)
"""The least weight allows for errors of the coil maps, which remain when there is no noise."""
PHASE_VOXELS = 4.0
DETAIL_VOXELS = 1.5
"""These two are the widths of the Gaussians that smooth the phase, and that part the T1w's detail from the rest."""
GAIN = 5.0
"""Small differences are multiplied by this on their way into a network, and divided on their way out."""


class Solution(NamedTuple):
    image: Tensor
    """Complex."""
    half_width: Tensor
    """Half the width of the 90% interval of its magnitude."""


def _blurred(images: Tensor, voxels: float) -> Tensor:
    def kernel(size: int) -> Tensor:
        places = torch.arange(size, device=images.device)
        exponents = -0.5 * ((places[:, None] - places) / voxels).square()
        return functional.normalize(exponents.clamp(min=-20).exp(), p=1).to(images.dtype)

    return kernel(images.shape[-2]) @ images @ kernel(images.shape[-1]).T


class RawCascade(nn.Module):
    calibration: Tensor
    """The factor on the half-widths that made them cover 90% of the validation data."""

    def __init__(self, network: NetworkSpec) -> None:
        super().__init__()
        self.multiple = 2 ** len(network.widths)
        inputs = [9] + [6] * (network.depth - 1)
        self.stages = nn.ModuleList(Stage(count, 3, network.widths, not i) for i, count in enumerate(inputs))
        self.spread = SpreadHead(network.widths[0], 1)
        self.register_buffer("calibration", torch.ones(()))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    @property
    def device(self) -> torch.device:
        return self.calibration.device

    def _run(self, layers: nn.Module, *inputs: Tensor | None) -> Any:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=has_bfloat16(self.device)):
            return layers(*inputs)

    def _padded(self, channels: list[Tensor]) -> Tensor:
        images = torch.stack(torch.broadcast_tensors(*channels), 1)
        padding = 0, -images.shape[-1] % self.multiple, 0, -images.shape[-2] % self.multiple
        return functional.pad(images, padding).contiguous(memory_format=torch.channels_last)

    def forward(self, measured: Measured, t1: Tensor, solve: ExactSolve | None = None) -> Solution:
        """`t1` is zero where there is none. `solve` is that of `solve_for`, if the caller has it already."""
        solve, (rows, columns) = solve or solve_for(measured), t1.shape[-2:]
        zero_filled, weight = measured.adjoint(measured.lines), solve.weight
        image = solve(zero_filled + weight * (1 + weight) * solve(zero_filled))
        # The networks see the image without its smooth phase, so the imaginary part is mostly artefact.
        phase, support = _blurred(image, PHASE_VOXELS).sgn(), (measured.maps[:, 0] != 0).float()
        image, t1 = image * phase.conj(), t1.clamp(max=BRIGHTEST_T1)
        smooth_t1 = _blurred(t1, DETAIL_VOXELS)
        detail = GAIN * (t1 - smooth_t1)
        slope, correlation = local_regression(_blurred(image.real, DETAIL_VOXELS)[:, None], smooth_t1[:, None])
        noise = (measured.noise / 0.015).clamp(min=0.1).log() / 2
        share = (6 * measured.waves[0].abs().square().sum()).log()
        channels = [2 * image.real - 1, GAIN * image.imag, 2 * t1 - 1, detail, slope[:, 0] * detail, correlation[:, 0]]
        channels += [support, noise, share]
        features = None
        for stage in self.stages:
            outputs, features = self._run(stage, self._padded(channels), features)
            real, imaginary, gate = outputs[..., :rows, :columns].float().contiguous().unbind(1)
            proposal = (image + torch.complex(real + gate * detail, imaginary) / GAIN) * support
            if stage is not self.stages[-1]:
                image = solve(zero_filled + weight * phase * proposal) * phase.conj()
                change = 2 * GAIN * (image - proposal)
                channels = [3 * image.real - 1.5, GAIN * image.imag, change.real, change.imag, detail, noise]
        image = phase * proposal
        image = image + measured.gradient(image) / (1 + (measured.noise / FINAL_ERROR).square())
        spread = self._run(self.spread, features)
        spread = functional.interpolate(spread.float().contiguous().clamp(max=5), scale_factor=2, mode="bilinear")
        return Solution(image, spread[:, 0, :rows, :columns].exp() * (TYPICAL_HALF_WIDTH * self.calibration))


def solve_for(measured: Measured) -> ExactSolve:
    return ExactSolve(measured, (measured.noise / PROPOSAL_ERROR).square().clamp(*WEIGHTS))
