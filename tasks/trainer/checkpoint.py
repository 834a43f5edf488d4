"""The state of an unfinished training run, as one file that is replaced atomically."""

from dataclasses import dataclass, field

import torch
from pydantic import BaseModel
from safetensors.torch import load, save
from torch import Tensor

from infra.storage import Location
from tasks.trainer.curves import CurvePoint
from tasks.trainer.scratch import CHECKPOINT

State = dict[str, Tensor]


class Progress(BaseModel):
    """How far a training run has come."""

    phase: int = 0
    step: int = 0
    seconds: float = 0.0
    best_step: int = 0
    curve: list[CurvePoint] = []


@dataclass(frozen=True)
class Checkpoint:
    """Its default is that of a run that has not begun."""

    progress: Progress = field(default_factory=Progress)
    model: State = field(default_factory=dict)
    best: State = field(default_factory=dict)
    """The model's state at `progress.best_step`."""
    objective: State = field(default_factory=dict)
    """The state of the present phase's objective, which may have layers of its own."""
    optimiser: State = field(default_factory=dict)


def to_safetensors(tensors: State) -> bytes:
    """Return the content of a safetensors file. The tensors are cloned, since that format refuses shared memory."""
    return save({name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()})


def write_checkpoint(scratch: Location, checkpoint: Checkpoint) -> None:
    states = {group: state for group, state in vars(checkpoint).items() if group != "progress"}
    tensors = {f"{group}/{name}": tensor for group, state in states.items() for name, tensor in state.items()}
    progress = torch.frombuffer(bytearray(checkpoint.progress.model_dump_json().encode()), dtype=torch.uint8)
    (scratch / CHECKPOINT).write(to_safetensors(tensors | {"progress": progress}))


def read_checkpoint(scratch: Location) -> Checkpoint:
    """Return the checkpoint in a scratch folder, or a fresh start if it has none."""
    if not (scratch / CHECKPOINT).exists():
        return Checkpoint()
    tensors = load((scratch / CHECKPOINT).read())
    progress = Progress.model_validate_json(tensors.pop("progress").numpy().tobytes())
    states: dict[str, State] = {}
    for key, tensor in tensors.items():
        group, _, name = key.partition("/")
        states.setdefault(group, {})[name] = tensor
    return Checkpoint(progress, **states)
