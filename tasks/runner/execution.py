"""Doing the items of a plan: in workers, with retries, each stored by the worker that made it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from infra.errors import InputError
from infra.executors import Failure
from infra.logs import LOG
from infra.ownership import OwnedFolder
from infra.picture_layout import layout_of
from infra.records import Record
from infra.storage import Location
from tasks.runner.engines import Engines
from tasks.runner.items import Item, Job, Product, Stage
from tasks.runner.planning import Task

ATTEMPTS = 3


@dataclass(frozen=True)
class _Worker:
    """What a worker does with one task. It holds no other item, so that it is cheap to send."""

    process: Callable[[Item[Any]], Product]
    root: Location
    group: str

    def __call__(self, task: Task[Any]) -> Record:
        product = self.process(task.item)
        for location, identity in task.item.inputs.items():
            if location.identity() != identity:
                raise InputError(f"{location} changed while it was being processed; run again")
        made = {
            "judgement": task.item.judged(product.judgement),
            "facts": dict(product.facts),
            "picture": product.picture,
            "layout": layout_of(product.files[product.picture]) if product.picture else {},
            "description": f"{product.description} {task.completion.description}".strip(),
            "exhibits": dict(product.exhibits),
            "optional": sorted(product.optional),
        }
        details = task.completion.model_copy(update=made).model_dump(mode="json")
        return OwnedFolder(self.root).store(f"{self.group}/{task.item.name}", product.files, details, task.replacing)


def fan_out(
    stage: Stage[Job], tasks: Sequence[Task[Job]], engines: Engines, say: Callable[[str], None]
) -> Iterator[tuple[Task[Job], Record | Failure]]:
    """Yield each task with its record or its failure, in the order in which they end."""
    worker = _Worker(stage.process, stage.root, stage.group)
    for attempt in range(1, ATTEMPTS + 1):
        again = []
        for index, result in engines.executor(stage.engine, len(tasks), attempt > 1)(worker, tasks):
            if isinstance(result, Failure):
                LOG.warning("%s %s: %s\n%s", stage.name, tasks[index].item.name, result.reason, result.details)
            if isinstance(result, Failure) and result.retry and attempt < ATTEMPTS:
                again.append(tasks[index])
            else:
                yield tasks[index], result
        if not (tasks := again):
            return
        say(f"{stage.name}: trying {len(tasks)} again, the first being {tasks[0].item.name}")
