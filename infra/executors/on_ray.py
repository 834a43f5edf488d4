"""A pool of Ray actors. Each keeps its function, and so whatever that function loads on first use."""

import math
import pickle
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayError

from infra.executors import MOST_THREADS, Failure, Work, attempt, timed_out
from infra.executors.ray_errors import failure_from_ray
from infra.logs import LOG
from infra.ray_resources import (
    INFERENCE_WORKERS_PER_GPU,
    MOST_CORES_PER_TRAINING_GPU,
    Allocation,
    Resources,
    Say,
    free_resources,
    require_cuda,
    usable_resources,
)

PATIENCE_SECONDS = 60
"""The user is told when no worker has started within this time."""


def allocate(resources: Resources, work: Work, workers: int | None, items: int) -> Allocation:
    """Decide on the number of actors and their resources. A training has a GPU to itself, with cores for loaders."""
    if work == "cpu" or not resources.total_gpus:
        return resources.on_cpus(workers, most_cores=1 if work == "cpu" else MOST_THREADS, most_workers=items)
    per_gpu, most_cores = (1, MOST_CORES_PER_TRAINING_GPU) if work == "training" else (INFERENCE_WORKERS_PER_GPU, 1)
    return resources.on_gpus(min(items, workers or max(1, resources.gpus) * per_gpu), most_cores)


@ray.remote
class _Worker:
    """Its work arrives pickled, so that a module that is missing here fails an item with its true cause."""

    def __init__(self, pickled_function: bytes, allocation: Allocation) -> None:
        self.pickled_function, self.allocation = pickled_function, allocation
        self.function: Callable[[Any], Any] | None = None

    def report_for_work(self) -> None:
        """Return as soon as Ray has placed and started this actor."""

    def _process(self, pickled_item: bytes) -> Any:
        if self.function is None:
            if self.allocation.gpus:
                require_cuda()
            self.function = pickle.loads(self.pickled_function)
        return attempt(self.function, pickle.loads(pickled_item), self.allocation.cores)

    def run(self, pickled_item: bytes) -> Any:
        return attempt(self._process, pickled_item)


class _Actor:
    """The driver's view of one worker."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle
        self.starting = handle.report_for_work.remote()
        self.running: dict[Any, tuple[int, float]] = {}
        """The index and the starting time of each item in hand, by the reference to its result."""
        self.capacity = 0
        """The number of items that it may have in hand. It takes none before it has started, so that waiting for a
        node never counts against an item's time."""
        self.lost: Failure | None = None

    @property
    def awaited(self) -> list[Any]:
        return list(self.running) if self.capacity else [self.starting]

    def give(self, index: int, item: Any) -> None:
        self.running[self.handle.run.remote(cloudpickle.dumps(item))] = index, time.monotonic()

    def collect(self, ready: set[Any], full_capacity: int) -> list[tuple[int, Any]]:
        """Return the items that have finished, and note if the worker has died."""
        finished = []
        for reference in ready.intersection(self.awaited):
            try:
                result = ray.get(reference)
            except RayError as error:
                self.lost = failure_from_ray(error)
                continue
            if reference in self.running:
                finished.append((self.running.pop(reference)[0], result))
            # The first item runs alone, since threads that import one package together can see half of it.
            self.capacity = full_capacity if finished else 1
        return finished

    def longest_wait(self) -> float:
        return max((time.monotonic() - started for _, started in self.running.values()), default=0.0)


@dataclass(frozen=True)
class RayExecutor:
    workers: int | None
    timeout: float = math.inf
    """The seconds that an item may take, from the moment that a worker has it."""
    work: Work = "cpu"
    overlap: bool = False
    """Each actor runs two items at once, so that file I/O overlaps with inference. An item that crashes or hangs then
    takes the other along, and both are marked to be tried again."""
    say: Say = LOG.warning

    def __call__(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        if not items:
            return
        resources = free_resources() if self.work == "cpu" else usable_resources(self.say)
        allocation = allocate(resources, self.work, self.workers, len(items))
        capacity = 2 if self.overlap and len(items) > allocation.workers else 1
        worker = _Worker.options(  # type: ignore[attr-defined]
            num_cpus=allocation.cpus, num_gpus=allocation.gpus, max_concurrency=capacity
        )
        pickled_function, waiting = ray.put(cloudpickle.dumps(function)), deque(enumerate(items))
        actors: list[_Actor] = []
        quiet_until = time.monotonic() + PATIENCE_SECONDS
        try:
            while waiting or actors:
                while waiting and len(actors) < allocation.workers:
                    actors.append(_Actor(worker.remote(pickled_function, allocation)))
                yield from self._advance(actors, waiting, capacity)
                if any(actor.capacity for actor in actors):
                    quiet_until = time.monotonic() + PATIENCE_SECONDS
                elif time.monotonic() > quiet_until:
                    self.say("waiting for Ray to place a worker: other jobs may hold the cluster's CPUs or GPUs")
                    quiet_until = math.inf
        finally:
            for actor in actors:
                ray.kill(actor.handle)

    def _advance(self, actors: list[_Actor], waiting: deque[Any], capacity: int) -> Iterator[tuple[int, Any]]:
        """Hand out items, wait up to a second for news, and end the actors that are lost or have nothing left."""
        for in_hand in range(capacity):
            for actor in actors:
                if waiting and len(actor.running) <= in_hand < actor.capacity:
                    actor.give(*waiting.popleft())
        awaited = [reference for actor in actors for reference in actor.awaited]
        ready = set()
        if awaited:
            ray.wait(awaited, timeout=1)
            ready.update(ray.wait(awaited, num_returns=len(awaited), timeout=0)[0])
        for actor in list(actors):
            yield from actor.collect(ready, capacity)
            if not actor.lost and actor.longest_wait() > self.timeout:
                actor.lost = timed_out(self.timeout, retry=capacity > 1)
            if actor.lost and not actor.capacity and waiting:
                yield waiting.popleft()[0], actor.lost  # Otherwise workers that cannot start would be tried for ever.
            if actor.lost or not (actor.running or waiting):  # Another job may be waiting for its resources.
                actors.remove(actor)
                ray.kill(actor.handle)
                yield from ((index, actor.lost) for index, _ in actor.running.values())
