"""The state of an unfinished training, as one file that is replaced atomically."""

import json
from dataclasses import asdict, dataclass, field

import torch
from safetensors.torch import load, save
from torch import Tensor

from infra.storage import Location


@dataclass
class Progress:
    phase: int = 0
    step: int = 0
    seconds: float = 0.0
    best_step: int = 0
    best_loss: float | None = None
    curve: list[dict[str, float | str]] = field(default_factory=list)


def to_safetensors(tensors: dict[str, Tensor]) -> bytes:
    return save({name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()})


def write_checkpoint(location: Location, progress: Progress, **groups: dict[str, Tensor]) -> None:
    tensors = {f"{group}/{name}": tensor for group, named in groups.items() for name, tensor in named.items()}
    text = torch.frombuffer(bytearray(json.dumps(asdict(progress)).encode()), dtype=torch.uint8)
    location.write(to_safetensors(tensors | {"progress": text}))


def read_checkpoint(location: Location) -> tuple[Progress, dict[str, dict[str, Tensor]]]:
    """A fresh start where there is none."""
    if not location.identity():
        return Progress(), {}
    tensors = load(location.read())
    progress = Progress(**json.loads(tensors.pop("progress").numpy().tobytes()))
    groups: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        group, _, name = key.partition("/")
        groups.setdefault(group, {})[name] = tensor
    return progress, groups
