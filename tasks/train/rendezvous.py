"""How the training workers of one machine find each other: through a file.

torch's TCP rendezvous listens on every interface, and asks the DNS server for its peers' names.
"""

import os

import torch

from infra.environment import LOOPBACK_INTERFACE


def join_through_file(path: str, rank: int, workers: int, device: torch.device) -> None:
    """Join this worker to the others, if there are any. The file must be new, also for workers that are restarted."""
    if workers > 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK_INTERFACE)
        store, backend = torch.distributed.FileStore(path, workers), "nccl" if device.type == "cuda" else "gloo"
        torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=workers)
