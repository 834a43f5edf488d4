"""Where the items of a run are done: in local processes, on Dask or on Ray. Each starts when a stage first needs it."""

import math
import os
from contextlib import ExitStack, closing
from functools import partial
from typing import Literal

from infra.environment import cores
from infra.executors import MOST_THREADS, Executor, Work, inline
from infra.executors.on_processes import LocalProcesses
from infra.logs import LOG
from infra.ray_cluster import on_ray_cluster, ray_session, require_visible
from infra.ray_resources import INFERENCE_WORKERS_PER_GPU, Say, free_resources, require_resources
from infra.storage import DiskLocation, Location
from tasks.settings import RunOptions

Engine = Literal["inline", "dask", "ray", "ray-gpu", "ray-train"]
"""'ray-gpu' and 'ray-train' take GPUs where there are any. The first overlaps items; the second has no time limit."""

MOST_ITEMS_WITHOUT_CLUSTER = 8
"""A stage with no more items than this runs in plain processes, since starting Ray can take longer than the work."""
_WORK: dict[Engine, Work] = {"ray": "cpu", "ray-gpu": "inference", "ray-train": "training"}


class Engines(ExitStack):
    """The workers and clusters of one run. Leaving this context ends all that it has started."""

    def __init__(self, options: RunOptions, say: Say = LOG.warning) -> None:
        super().__init__()
        self.options, self.say = options, say
        self._unchecked: set[str] = set()
        self._ray_started = False
        self._dask: Executor | None = None
        self._dask_workers = 0
        self._dask_services = self.enter_context(ExitStack())
        self._processes = self.enter_context(closing(LocalProcesses()))

    @property
    def may_skip_clusters(self) -> bool:
        """Whether small jobs may run in plain processes. Naming a Ray, even `local`, or requiring a GPU forbids it."""
        return not os.getenv("RAY_ADDRESS") and not self.options.require_gpu

    def require_shared(self, location: Location) -> None:
        """Have every node of a cluster checked for an existing file, before workers use its folder."""
        if isinstance(location, DiskLocation):
            self._unchecked.add(location.url)

    def stop_idle_workers(self) -> None:
        """Free the memory that local processes and Dask hold from earlier stages."""
        self._processes.close()
        self._dask_services.close()
        self._dask = None

    def start_ray(self) -> None:
        """Start Ray or connect to it, and refuse a cluster that lacks a required GPU or cannot see the run's files."""
        self.stop_idle_workers()
        if not self._ray_started:
            self.enter_context(ray_session())
            self._ray_started = True
        require_resources(self.options.require_gpu, self.say)
        if on_ray_cluster():
            require_visible(sorted(self._unchecked))
            self._unchecked.clear()

    def executor(self, engine: Engine, items: int, retrying: bool) -> Executor:
        """Return the executor for this many items of a stage. Items that are tried again do not share a worker."""
        timeout = math.inf if engine == "ray-train" else self.options.item_minutes * 60
        if engine == "inline":
            return inline
        if self._is_small(engine, items):
            return self._on_processes(engine, items, timeout)
        if engine == "dask":
            return self._on_dask(items, timeout)
        self.start_ray()
        from infra.executors.on_ray import RayExecutor

        overlap = engine == "ray-gpu" and not retrying
        return RayExecutor(self.options.workers, timeout, _WORK[engine], overlap, self.say)

    def _is_small(self, engine: Engine, items: int) -> bool:
        if engine == "ray-train" or (engine == "dask" and self.options.dask_scheduler):
            return False
        return self.may_skip_clusters and items <= MOST_ITEMS_WITHOUT_CLUSTER

    def _on_processes(self, engine: Engine, items: int, timeout: float) -> Executor:
        """Size local processes as Ray's actors would be. They all take the first GPU, if there is one."""
        is_inference = engine == "ray-gpu"
        default = min(cores(), INFERENCE_WORKERS_PER_GPU) if is_inference else cores()
        workers = max(1, min(items, self.options.workers or default))
        threads = min(MOST_THREADS, max(1, cores() // workers)) if is_inference else 1
        return partial(self._processes.run, workers=workers, threads=threads, timeout=timeout)

    def _on_dask(self, items: int, timeout: float) -> Executor:
        from infra.executors.on_dask import DaskExecutor, DaskOnRayExecutor, dask_client

        options = self.options
        if on_ray_cluster() and not options.dask_scheduler:
            self.start_ray()
            return DaskOnRayExecutor(options.workers or max(1, int(free_resources().cpus)), timeout)
        workers = min(items, options.workers or cores())
        if self._dask is None or workers > self._dask_workers:
            self.stop_idle_workers()
            self._dask_workers = workers
            client = self._dask_services.enter_context(dask_client(options.dask_scheduler, workers))
            self._dask = DaskExecutor(client, 1, timeout)
        return self._dask
