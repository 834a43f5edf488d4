"""A pool of Ray actors. Each keeps its function, and so whatever that function loads on first use."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError

from infra.executors import CRASHED, attempt, timed_out
from infra.ray_cluster import cluster_size, node_cpus, rounded_share

ACTORS_PER_GPU = 4
MAX_THREADS = 4


@ray.remote
class _Worker:
    def __init__(self, function: Callable[[Any], Any], threads: int) -> None:
        self.function, self.threads = function, threads

    def run(self, item: Any) -> Any:
        return attempt(self.function, item, self.threads)


@dataclass(frozen=True)
class RayExecutor:
    workers: int | None
    timeout: float
    wants_gpu: bool = False

    def _shares(self, items: int) -> tuple[int, float, float]:
        """The number of actors, and the CPUs and GPUs of each."""
        cpus, gpus = cluster_size()
        if not self.wants_gpu:
            count = min(items, self.workers or max(1, int(cpus)))
            return count, min(1.0, rounded_share(cpus / count)), 0.0
        count = min(items, self.workers or gpus * ACTORS_PER_GPU or max(1, int(cpus)))
        if not gpus:
            return count, rounded_share(min(cpus / count, node_cpus(), MAX_THREADS)), 0.0
        per_gpu = -(-count // gpus)
        return count, min(1.0, rounded_share(node_cpus() / count)), rounded_share(1 / per_gpu)

    def __call__(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        count, cpus, gpus = self._shares(len(items))
        kind = _Worker.options(num_cpus=cpus, num_gpus=gpus)  # type: ignore[attr-defined]
        waiting = deque(enumerate(items))
        idle: list[Any] = []
        running: dict[Any, tuple[Any, int, float]] = {}
        try:
            while waiting or running:
                while waiting and len(running) < count:
                    actor = idle.pop() if idle else kind.remote(function, max(1, int(cpus)))
                    index, item = waiting.popleft()
                    running[actor.run.remote(item)] = actor, index, time.monotonic()
                while idle:  # Free their resources for actors that have not been placed yet.
                    ray.kill(idle.pop())
                ready, _ = ray.wait(list(running), timeout=1)
                for reference in ready:
                    actor, index, _ = running.pop(reference)
                    try:
                        result = ray.get(reference)
                        idle.append(actor)
                    except RayError:
                        result = CRASHED
                        ray.kill(actor)
                    yield index, result
                for reference, (actor, index, started) in list(running.items()):
                    if time.monotonic() - started > self.timeout:
                        del running[reference]
                        ray.kill(actor)
                        yield index, timed_out(self.timeout)
        finally:
            for actor in [*idle, *(entry[0] for entry in running.values())]:
                ray.kill(actor)
