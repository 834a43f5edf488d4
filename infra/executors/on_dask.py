"""Dask: on a given scheduler, on local processes, or on the Ray cluster."""

import faulthandler
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask
from distributed import Client, Future, LocalCluster, wait

from infra.errors import InputError
from infra.executors import CRASHED, attempt, timed_out


@contextmanager
def dask_client(scheduler: str | None, workers: int) -> Iterator[Client]:
    if scheduler:
        try:
            client = Client(scheduler, timeout=15, set_as_default=False)
        except (OSError, ValueError):
            raise InputError(f"no Dask scheduler answers at {scheduler}") from None
        with client:
            yield client
        return
    settings = {
        "distributed.scheduler.allowed-failures": 0,  # The runner does the retrying.
        "distributed.scheduler.worker-ttl": None,  # A long ITK call holds the interpreter lock.
        "distributed.worker.profile.enabled": False,
        "distributed.admin.tick.interval": "1s",
        "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
    }
    with (
        dask.config.set(settings),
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


@dataclass(frozen=True)
class DaskExecutor:
    client: Client
    threads: int | None
    timeout: float

    def __call__(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        waiting = deque(enumerate(items))
        running: dict[Future, tuple[int, float]] = {}
        while waiting or running:
            # No more in flight than there are threads, so that a crash takes no queued item with it.
            slots = max(1, sum(self.client.nthreads().values()))
            while waiting and len(running) < slots:
                index, item = waiting.popleft()
                future = self.client.submit(_Call(function, item, self.threads), pure=False)
                running[future] = index, time.monotonic()
            with self.client.as_current(), suppress(TimeoutError):
                wait(list(running), timeout=1, return_when="FIRST_COMPLETED")
            for future, (index, started) in list(running.items()):
                if future.done():
                    del running[future]
                    yield index, future.result() if future.status == "finished" else CRASHED
                elif time.monotonic() - started > self.timeout:
                    del running[future]
                    stuck = [worker for worker, keys in self.client.processing().items() if future.key in keys]
                    future.cancel()
                    self.client.restart_workers(stuck, raise_for_error=False)
                    yield index, timed_out(self.timeout)


@dataclass(frozen=True)
class DaskOnRayExecutor:
    workers: int
    timeout: float

    def __call__(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        from ray.exceptions import RayError
        from ray.util.dask import ray_dask_get

        def compute(item: Any) -> Any:
            started, call = time.monotonic(), _Call(partial(_or_exit, function, self.timeout), item, 1)
            task = dask.delayed(call, name="item", pure=False)()
            try:
                return task.compute(scheduler=ray_dask_get, ray_remote_args={"max_retries": 0})
            except RayError:
                return timed_out(self.timeout) if time.monotonic() - started > self.timeout else CRASHED

        pool = ThreadPoolExecutor(self.workers)
        try:
            futures = {pool.submit(compute, item): index for index, item in enumerate(items)}
            for future in as_completed(futures):
                yield futures[future], future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def _or_exit(function: Callable[[Any], Any], timeout: float, item: Any) -> Any:
    """Dask cannot cancel a Ray task, so its worker ends itself; this timer needs no interpreter lock."""
    faulthandler.dump_traceback_later(timeout, exit=True, file=2)
    try:
        return function(item)
    finally:
        faulthandler.cancel_dump_traceback_later()


class _Call:
    """One item's work as an opaque callable, since Dask takes apart arguments that are containers."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __call__(self) -> Any:
        return attempt(*self.arguments)
