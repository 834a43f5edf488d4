"""What a kind of training gives the loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor, nn

from tasks.trainer.settings import TrainSettings

Batches = Callable[[int, np.random.Generator], Sequence[Tensor]]
"""Gives an objective's arguments for one step. It may be sent to other processes."""


@dataclass(frozen=True)
class Phase:
    name: str
    until: float
    """The share of the budget at which it ends."""
    objective: nn.Module
    training: Batches
    validation: Batches | None = None


class Task(Protocol):
    @property
    def settings(self) -> TrainSettings: ...

    def examples(self) -> int:
        """In one epoch."""

    def phases(self, model: nn.Module, rank: int) -> list[Phase]: ...

    def calibrate(self, model: nn.Module) -> None:
        """Measure, on the finished model, what it carries besides its weights."""

    def scores(self, model: nn.Module) -> dict[str, float]:
        """Of the model tuned for inference, on data that it was not trained on."""

    def picture(self, model: nn.Module) -> bytes:
        """What that model makes of a few examples."""
