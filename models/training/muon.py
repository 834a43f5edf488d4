"""The Muon optimiser of Jordan et al. (2024), for convolutions.

torch's own Muon takes no convolution kernels, and works in bfloat16 even on a CPU that has to emulate it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from models.networks.backbone import has_bfloat16

MOMENTUM = 0.9
WEIGHT_DECAY = 0.05
ADAM_UPDATE_RMS = 0.2
"""Updates are scaled to the root mean square that Adam's typically have, so that both take one learning rate."""


def orthogonalised(matrix: Tensor) -> Tensor:
    """Push all singular values of a matrix towards one, by five steps of a quintic Newton-Schulz iteration."""
    is_wide = matrix.shape[0] <= matrix.shape[1]
    wide = matrix if is_wide else matrix.T
    wide = (wide / wide.norm().clamp(min=1e-12)).to(torch.bfloat16 if has_bfloat16(matrix.device) else torch.float32)
    for _ in range(5):
        gram = wide @ wide.T
        wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), wide, beta=3.4445)
    return (wide if is_wide else wide.T).float()


class Muon(torch.optim.Optimizer):
    """Steps along the orthogonalised Nesterov momentum of each kernel, taken as a matrix with a row per channel."""

    def __init__(self, kernels: Sequence[Tensor], rate: float) -> None:
        super().__init__(kernels, {"lr": rate})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for kernel in group["params"]:
                if kernel.grad is None:  # The loss does not depend on it.
                    continue
                if "momentum" not in (state := self.state[kernel]):
                    state["momentum"] = torch.zeros_like(kernel)
                momentum = state["momentum"].lerp_(kernel.grad, 1 - MOMENTUM)
                update = orthogonalised(kernel.grad.lerp(momentum, MOMENTUM).flatten(1))
                size = group["lr"] * ADAM_UPDATE_RMS * max(update.shape) ** 0.5
                kernel.mul_(1 - WEIGHT_DECAY * group["lr"]).add_(update.reshape(kernel.shape), alpha=-size)
