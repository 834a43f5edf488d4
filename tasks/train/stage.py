"""The training stages. A finished training is reused, and an unfinished one resumes."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from infra.errors import InputError, StorageError
from infra.ownership import OwnedFolder
from infra.storage import Location
from tasks.methods.method import Fold
from tasks.runner.items import Completion, Item, Product, Rejection, Stage
from tasks.runner.run import Run
from tasks.scratch import clear_scratch
from tasks.train.trainings import Training, training_entries
from tasks.trainer.curves import EVENTS, TABLE
from tasks.trainer.settings import TrainSettings

MODEL = "model"
CURVE_SECONDS = 30


@contextmanager
def _live_curves(scratch: Location, out: OwnedFolder, record: str) -> Iterator[Callable[[], None]]:
    """Yield a function that copies the curves to OUT now and then. Those of a finished model there are left alone."""
    turn, earlier = threading.Lock(), out.read(record)
    next_copy = float("inf") if earlier and earlier.details else time.monotonic() + CURVE_SECONDS

    def copy() -> None:
        nonlocal next_copy
        with turn, suppress(InputError, StorageError):
            if time.monotonic() > next_copy:
                next_copy = time.monotonic() + CURVE_SECONDS
                out.store(record, {path: (scratch / path).read() for path in (TABLE, EVENTS)})

    try:
        yield copy
    finally:
        with turn:
            next_copy = float("inf")


def _on_ray_train(run: Run, stage: str, record: str, item: Item[Training]) -> Product:
    from tasks.train.launch import launch

    def run_job(job: Any) -> Any:
        with (
            run.observer.progress(stage, 1, counted=False) as show,
            _live_curves(job.scratch, OwnedFolder(item.job.root), record) as copy_curves,
        ):

            def follow(share: float) -> None:
                show(share)
                copy_curves()

            return launch(job, run.engines, follow)

    return item.job.carry_out(item, run_job)


def _in_this_worker(item: Item[Training]) -> Product:
    import torch

    from models.engine import best_device
    from tasks.trainer.loop import train

    return item.job.carry_out(item, partial(train, device=best_device(), cores=torch.get_num_threads()))


def train_stage(run: Run, method: str, data: Any, settings: TrainSettings, out: Location) -> Stage[Training]:
    """Return the stage that trains one model into `out/model`, on Ray Train."""
    return Stage(
        name := f"train-{method}",
        "training",
        partial(_on_ray_train, run, name, f"training/{MODEL}"),
        "inline",
        out,
        training_entries(MODEL, method, data, settings, out, "", run.work),
        what="a model",
        overwrite=settings.overwrite,
        shows_own_progress=True,
    )


def folds_stage(run: Run, method: str, folds: Sequence[Fold[Any]], out: Location, overwrite: bool) -> Stage[Training]:
    """Return the stage that trains each fold into `out/folds/NAME/model`, in a Ray actor of its own."""
    entries: dict[str, Item[Training] | Rejection] = {}
    for fold in folds:
        listed = training_entries(fold.name, method, fold.training, fold.settings, out, f"folds/{fold.name}/", run.work)
        entries |= {entry.name: entry for entry in listed}
    return Stage(
        "cross-validate",
        "folds",
        _in_this_worker,
        "ray-train",
        out,
        list(entries.values()),
        "folds",
        overwrite=overwrite,
    )


def clear_checkpoints(run: Run, finished: Mapping[str, Completion]) -> None:
    """Delete the checkpoints of trainings whose models are stored."""
    for completion in () if run.rehearsing else finished.values():
        if "scratch" in completion.facts:
            clear_scratch(run.work, completion.facts["scratch"])
