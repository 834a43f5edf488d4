"""Which weights a training run keeps, and when it has diverged."""

import math
from copy import deepcopy
from typing import NoReturn

import torch
from torch import nn

from infra.errors import InputError
from tasks.trainer.checkpoint import State
from tasks.trainer.feeding import validation_batches
from tasks.trainer.phase import Assessment, Phase

DIVERGED_LOSS_RATIO = 10
"""A phase has diverged if it ends with this many times the loss of the starting weights."""


@torch.no_grad()
def validation_loss(phase: Phase, device: torch.device) -> float:
    """Return the mean loss of the model's present weights on the phase's validation batches."""
    phase.objective.eval()
    losses = [phase.objective(*batch) for batch in validation_batches(phase, device)]
    phase.objective.train()
    return float(torch.stack(losses).mean())


def starting_loss(phase: Phase, device: torch.device) -> float:
    """Return the loss before any training. If it is not finite, the learning rate is not to blame."""
    if not math.isfinite(loss := validation_loss(phase, device)):
        raise InputError("the loss is not finite before any training: the data or the starting weights are damaged")
    return loss


def refuse_divergence(evidence: str, learning_rate: float) -> NoReturn:
    raise InputError(f"the training diverged: {evidence}; give a lower --learning-rate than {learning_rate:g}")


class BestWeights:
    """The weights with the lowest loss so far. The starting weights are the first candidate."""

    def __init__(self, model: nn.Module, loss: float) -> None:
        self.step, self.loss = 0, loss
        self.state: State = deepcopy(model.state_dict())

    def consider(self, model: nn.Module, step: int, loss: float) -> None:
        if loss < self.loss:
            self.step, self.loss, self.state = step, loss, deepcopy(model.state_dict())


def doubts_about(kept_step: int, assessment: Assessment) -> list[str]:
    """Return what the users of a finished model should be told."""
    doubts = []
    if kept_step == 0:
        doubts.append(
            "the model holds the weights that its training started from, since training did not improve on them; "
            "train for longer, or with a lower --learning-rate"
        )
    if not assessment.beats_baseline:
        doubts.append(f"the model was no better than {assessment.baseline} when its training ended; train for longer")
    return doubts
