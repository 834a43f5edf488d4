"""How the training workers of one machine find each other: through a file.

torch's TCP rendezvous listens on every interface, and asks the DNS server for its peers' names.
"""

import uuid
from dataclasses import dataclass

import ray.train
import torch
from ray.train.backend import Backend
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import TorchConfig


class _NoProcessGroup(Backend):
    share_cuda_visible_devices = True


@dataclass
class WorkersJoinThemselves(TorchConfig):
    """Tells Ray Train to leave torch's process group to `join_through_file`."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _NoProcessGroup


def join_through_file(folder: str, device: torch.device) -> None:
    """Join this worker to the others, if there are any."""
    context = ray.train.get_context()
    if context.get_world_size() == 1:
        return
    # The name is new each time, since restarted workers must not meet what the earlier ones wrote.
    name = broadcast_from_rank_zero(uuid.uuid4().hex)
    rank, workers = context.get_world_rank(), context.get_world_size()
    store = torch.distributed.FileStore(f"{folder}/{name}", workers)
    backend = "nccl" if device.type == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=workers)
