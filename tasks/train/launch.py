"""Starting the workers of a training run, following them, and resuming after a failure."""

import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import copy_context
from functools import partial

import torch

from infra.environment import cores
from infra.errors import InputError, StorageError
from infra.executors import Failure
from infra.executors.on_processes import LocalProcesses
from infra.logs import LOG
from infra.storage import Location
from tasks.runner.engines import Engines
from tasks.train.rendezvous import join_through_file
from tasks.trainer.loop import Job, run_worker
from tasks.trainer.result import TrainingResult, is_finished, read_result
from tasks.trainer.scratch import PROGRESS
from tasks.trainer.settings import TrainSettings

ATTEMPTS = 3
MOST_STEPS_WITHOUT_CLUSTER = 200
MOST_MINUTES_WITHOUT_CLUSTER = 1
"""A training on CPUs within either budget runs in plain processes, since starting Ray Train takes about as long."""


def _is_brief(settings: TrainSettings) -> bool:
    if settings.steps:
        return settings.steps <= MOST_STEPS_WITHOUT_CLUSTER
    return settings.minutes is not None and settings.minutes <= MOST_MINUTES_WITHOUT_CLUSTER


def _work_locally(job: Job, meeting_file: str, workers: int, threads: int, rank: int) -> None:
    join_through_file(meeting_file, rank, workers, torch.device("cpu"))
    run_worker(job, torch.device("cpu"), threads)


def _attempt_locally(job: Job, workers: int) -> Failure | None:
    """Run the workers once in plain processes. The first that fails ends the others, which would wait for it."""
    threads = max(1, cores() // workers)
    with tempfile.TemporaryDirectory() as folder, closing(LocalProcesses()) as processes:
        work = partial(_work_locally, job, f"{folder}/meeting", workers, threads)
        with closing(processes.run(work, range(workers), workers, threads)) as results:
            return next((failure for _, failure in results if failure), None)


def _way_to_train(job: Job, engines: Engines) -> Callable[[], Failure | None]:
    """Return a function that runs the workers once. Both ways take the same number of workers, and give one result."""
    if engines.may_skip_clusters and _is_brief(job.task.settings) and not torch.cuda.is_available():
        engines.stop_idle_workers()
        return partial(_attempt_locally, job, engines.options.workers or cores())
    engines.start_ray()
    from tasks.train.on_ray_train import attempt_on_ray, reserve_trainers

    return partial(attempt_on_ray, job, reserve_trainers(engines.options.workers, engines.say))


@contextmanager
def _following(progress: Location, show: Callable[[float], None]) -> Iterator[None]:
    """Show the share of the budget that the workers have spent, for as long as the context lasts."""
    finished = threading.Event()

    def follow() -> None:
        while not finished.wait(2):
            with suppress(InputError, StorageError):
                show(progress.read_json())

    threading.Thread(target=copy_context().run, args=[follow], daemon=True).start()
    try:
        yield
    finally:
        finished.set()


def _train(job: Job, engines: Engines) -> None:
    run_workers = _way_to_train(job, engines)
    for attempt in range(1, ATTEMPTS + 1):
        if not (failure := run_workers()):
            return
        LOG.warning("training: %s\n%s", failure.reason, failure.details)
        if not failure.retry:
            raise InputError(failure.reason)
        if attempt == ATTEMPTS:
            raise InputError(f"training failed {ATTEMPTS} times: {failure.reason}")
        engines.say(f"training resumes from its checkpoint, after a failure: {failure.reason}")


def launch(job: Job, engines: Engines, show: Callable[[float], None]) -> TrainingResult:
    """Train, unless the job has finished before. `show` is given the share of the budget that is spent."""
    if not is_finished(job.scratch):
        with _following(job.scratch / PROGRESS, show):
            _train(job, engines)
    show(1)
    return read_result(job.scratch)
