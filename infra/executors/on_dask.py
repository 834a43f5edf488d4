"""Executors on Dask: on a given scheduler, on local processes, or on the Ray cluster."""

import faulthandler
import logging
import pickle
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import cloudpickle
import dask
from distributed import Client, Event, Future, KilledWorker, LocalCluster, wait

from infra.errors import InputError
from infra.executors import CRASHED, Failure, attempt, failure_from, timed_out

_LOCAL_SETTINGS = {
    "distributed.scheduler.allowed-failures": 0,  # The runner does the retrying.
    "distributed.scheduler.worker-ttl": None,  # A long ITK call holds the interpreter lock, and so the heartbeat.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
}


@contextmanager
def dask_client(scheduler: str | None, workers: int) -> Iterator[Client]:
    """Connect to the scheduler at an address, or else start this many local processes on loopback."""
    if scheduler:
        try:
            client = Client(scheduler, timeout=15, set_as_default=False)
        except (OSError, ValueError):
            raise InputError(f"no Dask scheduler answers at {scheduler}") from None
        with client:
            yield client
        return
    with (
        dask.config.set(_LOCAL_SETTINGS),
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            memory_limit=0,
            silence_logs=logging.CRITICAL,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def _attempt_pickled(work: bytes) -> Any:
    """Work travels pickled, so that a module that a worker lacks fails the item with its true cause.

    It also keeps Dask from taking apart items that are containers.
    """
    return attempt(lambda pickled: attempt(*pickle.loads(pickled)), work)


def _announce_and_attempt(work: bytes, event: str) -> Any:
    Event(event).set()
    return _attempt_pickled(work)


@dataclass
class _Submitted:
    index: int
    has_begun: Event
    began_at: float | None = None

    def seconds_running(self) -> float:
        """Return the time since a worker began the item. Time in the queue of a shared cluster does not count."""
        if self.began_at is None and self.has_begun.is_set():
            self.began_at = time.monotonic()
        return 0.0 if self.began_at is None else time.monotonic() - self.began_at


def _outcome(future: Future) -> Any:
    if future.status == "finished":
        return future.result()
    error = future.exception() if future.status == "error" else None
    return CRASHED if error is None or isinstance(error, KilledWorker) else failure_from(error)


@dataclass(frozen=True)
class DaskExecutor:
    client: Client
    threads: int | None
    timeout: float

    def __call__(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        waiting = deque(enumerate(items))
        running: dict[Future, _Submitted] = {}
        while waiting or running:
            # No more items are in flight than there are threads, so that a crash takes no queued item with it.
            slots = max(1, sum(self.client.nthreads().values()))
            while waiting and len(running) < slots:
                (index, item), key = waiting.popleft(), f"quickmri-{uuid.uuid4().hex}"
                work = cloudpickle.dumps((function, item, self.threads))
                future = self.client.submit(_announce_and_attempt, work, f"{key}-began", key=key)
                running[future] = _Submitted(index, Event(f"{key}-began", self.client))
            with self.client.as_current(), suppress(TimeoutError):
                wait(list(running), timeout=1, return_when="FIRST_COMPLETED")
            for future, submitted in list(running.items()):
                if future.done() or submitted.seconds_running() > self.timeout:
                    running.pop(future).has_begun.clear()
                    yield submitted.index, _outcome(future) if future.done() else self._stop(future)

    def _stop(self, future: Future) -> Failure:
        """End an item that hangs, by restarting its worker."""
        stuck = [worker for worker, keys in self.client.processing().items() if future.key in keys]
        future.cancel()
        self.client.restart_workers(stuck, raise_for_error=False)
        return timed_out(self.timeout)


def _attempt_or_exit(work: bytes, timeout: float) -> Any:
    """Dask cannot cancel a Ray task, so its worker ends itself. This timer needs no interpreter lock."""
    faulthandler.dump_traceback_later(timeout, exit=True, file=2)
    try:
        return _attempt_pickled(work)
    finally:
        faulthandler.cancel_dump_traceback_later()


@dataclass(frozen=True)
class DaskOnRayExecutor:
    workers: int
    timeout: float

    def __call__(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        from ray.exceptions import RayError
        from ray.util.dask import ray_dask_get

        from infra.executors.ray_errors import failure_from_ray

        def compute(item: Any) -> Any:
            submitted_at, work = time.monotonic(), cloudpickle.dumps((function, item, 1))
            task = dask.delayed(_attempt_or_exit, name="item", pure=False)(work, self.timeout)
            try:
                return task.compute(scheduler=ray_dask_get, ray_remote_args={"max_retries": 0})
            except RayError as error:
                failure = failure_from_ray(error)
                has_hung = failure == CRASHED and time.monotonic() - submitted_at > self.timeout
                return timed_out(self.timeout) if has_hung else failure

        pool = ThreadPoolExecutor(self.workers)
        try:
            futures = {pool.submit(compute, item): index for index, item in enumerate(items)}
            for future in as_completed(futures):
                yield futures[future], future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
