"""How training workers on one machine find each other: through a file.

torch's TCP rendezvous listens on every interface, and asks the DNS server for its peers' names.
"""

import uuid
from dataclasses import dataclass
from pathlib import Path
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
        group = {
            "backend": backend_config.backend,
            # Restarted workers must not meet what the earlier ones wrote.
            "init_method": f"file://{Path(backend_config.folder, uuid.uuid4().hex)}",
            "world_size": len(worker_group),
        }
        ray.get(
            [
                worker_group.execute_single_async(rank, distributed.init_process_group, rank=rank, **group)
                for rank in range(len(worker_group))
            ]
        )
