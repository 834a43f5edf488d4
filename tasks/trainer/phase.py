"""What a method gives the training loop. The loop knows nothing else about it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn

from tasks.trainer.settings import TrainSettings
from tasks.trainer.stream import VALIDATION_BATCHES, Share

Batch = Sequence[Any]
"""The loop moves a batch's tensors to the training device. Numbers and numpy arrays stay on the host, where reading
them does not wait for a GPU."""
Batches = Callable[[int, np.random.Generator], Batch]
"""Reads the plain batch of a step. It may run in a loader process, so it must be picklable."""
Augment = Callable[[Batch, np.random.Generator, torch.Generator], Batch]
"""Turns a plain batch, already on the training device, into the arguments of the objective. The numpy generator is
for choices made on the host, and the torch generator lives on the device. Both derive from the seed and the step."""


def _unchanged(batch: Batch, rng: np.random.Generator, generator: torch.Generator) -> Batch:
    return batch


@dataclass(frozen=True)
class Phase:
    """A part of a training run with one loss, such as the masked pre-training or the training proper."""

    name: str
    until: float
    """The share of the budget at which the phase ends. The last phase ends at one."""
    objective: nn.Module
    """Called with an augmented batch, it returns the loss. The loss must be positive, since losses are compared by
    their ratio. It holds the model as a submodule."""
    batches: Batches
    augment: Augment = _unchanged
    validation: Batches | None = None
    """Batches of held-out data, which choose the weights to keep. They are augmented, each time in the same way.
    Without them, the first training batches are used only to compare the last weights with the starting ones."""
    validation_steps: int = VALIDATION_BATCHES
    """The number of validation batches: see `Share.validation_steps`."""


@dataclass(frozen=True)
class Assessment:
    """How the finished model does, when it is run as `infer` runs it."""

    baseline: str
    """What users could do without a model, in words that follow "no better than", such as "zero-filling"."""
    beats_baseline: bool
    """This is judged on held-out data if there is any, and otherwise on training data."""
    scores: dict[str, float]
    """The scores on held-out data, for the bundle's card. Without such data there are none."""
    picture: bytes
    """A JPEG of what the model makes of a few examples."""


class Task(Protocol):
    """One method's training on one set of data. It is sent to the workers, so it holds locations and no arrays."""

    @property
    def settings(self) -> TrainSettings: ...

    def examples(self) -> int:
        """Count the examples of one epoch."""

    def phases(self, model: Any, share: Share) -> list[Phase]:
        """Return the phases in order, with batches that read this worker's share of the data."""

    def calibrate(self, model: Any) -> None:
        """Measure what the finished model stores besides its weights, such as the width of its intervals."""

    def assess(self, model: Any) -> Assessment:
        """Compare the finished model, tuned for inference, with the method's baseline."""
