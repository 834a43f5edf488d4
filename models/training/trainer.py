"""The training step and the schedules of its learning rate."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from models.training.muon import Muon

Optimiser = Literal["muon", "adam"]
Schedule = Literal["decay", "step", "constant"]
WARM_UP_SHARE = 0.03
DECAY_SHARE = 0.7
MAX_GRADIENT_NORM = 1.0


def rate_factor(schedule: Schedule, progress: float) -> float:
    """Return the learning rate as a share of its peak, at a progress from zero to one.

    'decay' rises, stays level and then falls linearly; its small offsets keep the first and last steps above zero.
    'step' is the schedule of Xiang et al. (2018), with a tenth of the rate in the second half.
    """
    if schedule == "decay":
        return min(1.0, (progress + 0.002) / WARM_UP_SHARE, (1.01 - progress) / DECAY_SHARE)
    return 0.1 if schedule == "step" and progress >= 0.5 else 1.0


class Trainer:
    """Minimises a module that returns its own loss.

    With 'muon', Adam still takes the biases, the normalisations and the output layers, which are named `last`.
    """

    def __init__(self, objective: nn.Module, optimiser: Optimiser, rate: float, schedule: Schedule) -> None:
        self.objective, self.rate, self.schedule = objective, rate, schedule
        for_muon: list[Tensor] = []
        for_adam: list[Tensor] = []
        for name, weight in objective.named_parameters():
            is_hidden_kernel = weight.ndim > 1 and ".last." not in name
            (for_muon if optimiser == "muon" and is_hidden_kernel else for_adam).append(weight)
        self.optimisers: list[torch.optim.Optimizer] = [torch.optim.Adam(for_adam, rate, betas=(0.9, 0.99), fused=True)]
        if for_muon:
            self.optimisers.append(Muon(for_muon, rate))

    def step(self, batch: Sequence[Any], progress: float) -> Tensor:
        """Take one step and return the loss before it. The loss stays on its device, so the host need not wait."""
        self.objective.zero_grad()
        loss = self.objective(*batch)
        loss.backward()
        nn.utils.clip_grad_norm_(self.objective.parameters(), MAX_GRADIENT_NORM)
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                group["lr"] = self.rate * rate_factor(self.schedule, progress)
            optimiser.step()
        return loss.detach()

    def state(self) -> dict[str, Tensor]:
        """Return the optimisers' state as one flat dictionary, which safetensors can store."""
        return {
            f"{number}.{index}.{name}": tensor
            for number, optimiser in enumerate(self.optimisers)
            for index, tensors in optimiser.state_dict()["state"].items()
            for name, tensor in tensors.items()
        }

    def load_state(self, flat: dict[str, Tensor]) -> None:
        """Restore what `state` returned."""
        for key, tensor in flat.items():
            number, index, name = key.split(".")
            optimiser = self.optimisers[int(number)]
            weight = optimiser.param_groups[0]["params"][int(index)]
            # Adam's fused step assumes that its state is laid out in memory like the weight.
            restored = torch.empty_like(weight).copy_(tensor) if tensor.ndim else tensor.to(weight.device)
            optimiser.state[weight][name] = restored
