"""What a kind of training gives the loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor, nn

from tasks.train.settings import TrainSettings


@dataclass(frozen=True)
class Phase:
    name: str
    until: float
    """The share of the budget at which it ends."""
    objective: nn.Module
    batch: Callable[[int, np.random.Generator], Sequence[Tensor]]
    """The objective's arguments for one step."""


class Task(Protocol):
    @property
    def settings(self) -> TrainSettings: ...

    def phases(self, model: nn.Module, rank: int) -> list[Phase]: ...

    def scores(self, model: nn.Module) -> dict[str, float]:
        """Of the finished model, on data that it was not trained on."""
