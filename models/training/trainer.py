"""The training step, its optimisers and its schedules."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from models.networks.backbone import has_bfloat16

Method = Literal["muon", "adam"]
Schedule = Literal["decay", "step", "constant"]
WARM_UP = 0.03


def _orthogonalised(matrix: Tensor) -> Tensor:
    """Push all singular values towards one, by five steps of a quintic Newton-Schulz iteration."""
    wide = matrix if len(matrix) <= matrix.shape[1] else matrix.T
    wide = (wide / wide.norm().clamp(min=1e-12)).to(torch.bfloat16 if has_bfloat16(matrix.device) else torch.float32)
    for _ in range(5):
        gram = wide @ wide.T
        wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), wide, beta=3.4445)
    return (wide if len(matrix) <= matrix.shape[1] else wide.T).float()


class Muon(torch.optim.Optimizer):
    """Orthogonalised momentum (Jordan et al. 2024), with steps of the size that Adam's have.

    torch's own takes no convolution kernels, and works in bfloat16 even where the CPU emulates it.
    """

    def __init__(self, parameters: Sequence[Tensor], rate: float) -> None:
        super().__init__(parameters, {"lr": rate})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                momentum.lerp_(weight.grad, 0.1)
                update = _orthogonalised(weight.grad.lerp(momentum, 0.9).flatten(1))
                weight.mul_(1 - 0.05 * group["lr"])
                weight.add_(update.reshape(weight.shape), alpha=-group["lr"] * 0.2 * max(update.shape) ** 0.5)


def rate_factor(schedule: Schedule, progress: float) -> float:
    """'step' is that of Xiang et al.: a tenth of the rate in the second half."""
    if schedule == "decay":
        return min(1.0, (progress + 0.002) / WARM_UP, (1.01 - progress) / 0.7)
    return 0.1 if schedule == "step" and progress >= 0.5 else 1.0


class Trainer:
    """Minimises a module that returns its own loss."""

    def __init__(self, objective: nn.Module, method: Method, rate: float, schedule: Schedule) -> None:
        self.objective, self.rate, self.schedule = objective, rate, schedule
        named = dict(objective.named_parameters())
        kernels = {
            name for name, weight in named.items() if method == "muon" and weight.ndim > 1 and ".last." not in name
        }
        others = [weight for name, weight in named.items() if name not in kernels]
        self.optimisers: list[torch.optim.Optimizer] = [torch.optim.Adam(others, rate, betas=(0.9, 0.99), fused=True)]
        if kernels:
            self.optimisers.append(Muon([weight for name, weight in named.items() if name in kernels], rate))

    def step(self, batch: Sequence[Tensor], progress: float) -> float:
        self.objective.zero_grad()
        loss = self.objective(*batch)
        loss.backward()
        nn.utils.clip_grad_norm_(self.objective.parameters(), 1.0, error_if_nonfinite=True)
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                group["lr"] = self.rate * rate_factor(self.schedule, progress)
            optimiser.step()
        return float(loss.detach())

    def state(self) -> dict[str, Tensor]:
        """Flat, for safetensors."""
        return {
            f"{number}.{index}.{name}": tensor
            for number, optimiser in enumerate(self.optimisers)
            for index, tensors in optimiser.state_dict()["state"].items()
            for name, tensor in tensors.items()
        }

    def load_state(self, flat: dict[str, Tensor]) -> None:
        for key, tensor in flat.items():
            number, index, name = key.split(".")
            optimiser = self.optimisers[int(number)]
            weight = optimiser.param_groups[0]["params"][int(index)]
            # The fused step assumes that its state is laid out like the weight.
            like = torch.empty_like(weight).copy_(tensor) if tensor.ndim else tensor.to(weight.device)
            optimiser.state[weight][name] = like
