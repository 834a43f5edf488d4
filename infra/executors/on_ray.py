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
    overlap: bool = False
    """Give each actor two items at a time. One that crashes or hangs then takes the other along, to be tried again."""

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
        depth = 2 if self.overlap and len(items) > count else 1
        kind = _Worker.options(num_cpus=cpus, num_gpus=gpus, max_concurrency=depth)  # type: ignore[attr-defined]
        shared, waiting = ray.put(function), deque(enumerate(items))
        actors: dict[Any, dict[Any, tuple[int, float]]] = {}
        try:
            while waiting or actors:
                while waiting and len(actors) < count:
                    actors[kind.remote(shared, max(1, int(cpus)))] = {}
                for level in range(depth):
                    for actor, running in actors.items():
                        if waiting and len(running) <= level:
                            index, item = waiting.popleft()
                            running[actor.run.remote(item)] = index, time.monotonic()
                references = [reference for running in actors.values() for reference in running]
                if all(actors.values()):
                    ray.wait(references, timeout=1)
                ready = set(ray.wait(references, num_returns=len(references), timeout=0)[0]) if references else set()
                for actor, running in list(actors.items()):
                    lost = None
                    for reference in running.keys() & ready:
                        try:
                            yield running[reference][0], ray.get(reference)
                            del running[reference]
                        except RayError:
                            lost = CRASHED
                    if any(time.monotonic() - started > self.timeout for _, started in running.values()):
                        lost = lost or timed_out(self.timeout, retry=depth > 1)
                    if lost or not (running or waiting):  # An idle actor's resources may be what another waits for.
                        ray.kill(actor)
                        yield from ((index, lost) for index, _ in actors.pop(actor).values())
        finally:
            for actor in actors:
                ray.kill(actor)
