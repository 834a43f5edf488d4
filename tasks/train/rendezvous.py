"""How training workers on one machine find each other: through a file.

torch's TCP rendezvous listens on every interface, and asks the DNS server for its peers' names.
"""

import uuid
from dataclasses import dataclass
from typing import Any

import ray
from ray.train.backend import Backend
from ray.train.torch import TorchConfig
from torch import distributed


@dataclass
class ThroughFile(TorchConfig):
    folder: str = ""

    @property
    def backend_cls(self) -> type[Backend]:
        return _FileBackend


class _FileBackend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: ThroughFile) -> None:
        # A new name each time, since restarted workers must not meet what the earlier ones wrote.
        url, size = f"file://{backend_config.folder}/{uuid.uuid4().hex}", len(worker_group)
        ray.get(
            [worker_group.execute_single_async(n, _join, backend_config.backend, url, n, size) for n in range(size)]
        )


def _join(backend: str, url: str, rank: int, size: int) -> None:
    distributed.init_process_group(backend, url, rank=rank, world_size=size)
