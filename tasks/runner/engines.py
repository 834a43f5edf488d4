"""The Dask and Ray clusters of one run, started when a stage first needs them."""

import math
from contextlib import ExitStack
from typing import Literal

from infra.environment import cores
from infra.executors import Executor, inline
from infra.ray_cluster import on_ray_cluster, ray_session, require_visible
from infra.ray_resources import free_resources, require_resources
from infra.storage import DiskLocation, Location
from tasks.settings import RunOptions

Engine = Literal["inline", "dask", "ray", "ray-gpu", "ray-train"]
"""'ray-gpu' and 'ray-train' take GPUs where there are any. The first overlaps items; the second has no time limit."""


class Engines(ExitStack):
    def __init__(self, options: RunOptions) -> None:
        super().__init__()
        self._options = options
        self._unchecked: set[str] = set()
        self._ray_started = False
        self._dask: Executor | None = None
        self._dask_workers = 0
        self._dask_services = self.enter_context(ExitStack())

    def require_shared(self, location: Location) -> None:
        """Have every node of a cluster checked for an existing file, before workers use its folder."""
        if isinstance(location, DiskLocation):
            self._unchecked.add(location.url)

    def start_ray(self) -> None:
        if not self._ray_started:
            self._dask_services.close()
            self._dask = None
            self.enter_context(ray_session())
            self._ray_started = True
        require_resources(self._options.require_gpu)
        if on_ray_cluster():
            require_visible(sorted(self._unchecked))
            self._unchecked.clear()

    def executor(self, engine: Engine, items: int, retrying: bool) -> Executor:
        options, timeout = self._options, math.inf if engine == "ray-train" else self._options.item_minutes * 60
        if engine == "inline":
            return inline
        if engine != "dask":
            self.start_ray()
            from infra.executors.on_ray import RayExecutor

            work = {"ray": "cpu", "ray-gpu": "inference", "ray-train": "training"}[engine]
            return RayExecutor(options.workers, timeout, work, overlap=engine == "ray-gpu" and not retrying)
        from infra.executors.on_dask import DaskExecutor, DaskOnRayExecutor, dask_client

        if on_ray_cluster() and not options.dask_scheduler:
            self.start_ray()
            return DaskOnRayExecutor(options.workers or max(1, int(free_resources().cpus)), timeout)
        workers = min(items, options.workers or cores())
        if self._dask is None or workers > self._dask_workers:
            self._dask_services.close()
            self._dask_workers = workers
            client = self._dask_services.enter_context(dask_client(options.dask_scheduler, workers))
            self._dask = DaskExecutor(client, 1, timeout)
        return self._dask
