"""One training as an item of the runner: what it depends on, the job that the trainer gets, and the files it gives."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from infra.errors import InputError
from infra.records import digest
from infra.storage import Location
from tasks.format_1.trainings import EarlierTraining, earlier_training
from tasks.methods.bundle import CARD, WEIGHTS, Bundle, bundle_files, open_bundle
from tasks.methods.registry import method_named
from tasks.quality import Judgement
from tasks.runner.items import Item, Product, Rejection
from tasks.trainer.scratch import EVENTS, PICTURE, TABLE
from tasks.trainer.settings import TrainSettings

if TYPE_CHECKING:
    from tasks.trainer.loop import Job
    from tasks.trainer.result import TrainingResult

_NOT_IN_THE_KEY = {"overwrite", "preset", "start_from"}


@dataclass(frozen=True)
class Training:
    method: str
    data: Any
    settings: TrainSettings
    start: Bundle[Any] | None
    root: Location
    folder: str
    """Where its files go within `root`: empty, or a path that ends in a slash."""
    work: Location
    earlier: EarlierTraining | None

    def carry_out(self, item: Item["Training"], run_job: Callable[["Job"], "TrainingResult"]) -> Product:
        """Train, or resume, and return the bundle with its curves."""
        from tasks.trainer.loop import Job

        method, settings = method_named(self.method), self.settings
        out = self.root / self.folder.rstrip("/") if self.folder else self.root
        key = digest(item.settings, item.state, [exam and exam.name for exam in item.prepared])
        # The place is relative to the work area's folder, so that a moved or remounted OUT finds its checkpoint.
        scratch = f"training/{digest(key, out.url.removeprefix(self.work.parent.url))}"
        if self.earlier and (self.work / self.earlier.scratch(out, self.work)).files():
            scratch = self.earlier.scratch(out, self.work)
            settings = settings.model_copy(update=self.earlier.settings)
        card, task = method.plan_training(self.data, settings, item, self.start)
        result = run_job(
            Job(
                task, partial(method.build_model, card), self.work / scratch, self.start.weights if self.start else None
            )
        )

        summary = result.summary.model_dump(mode="json")
        history = summary | {
            "key": key,
            "settings": task.settings.model_dump(mode="json", exclude=_NOT_IN_THE_KEY),
            "started_from": self.start and self.start.card.weights_sha256,
        }
        trained = {"scores": history.pop("scores"), "training": card.training.model_dump() | history}
        card = card.model_validate(card.model_dump() | trained)
        beside = {f"{self.folder}{path}": content for path, content in result.files().items()}
        shown = (
            {} if self.folder else {TABLE: f"Loss of train-{self.method}", PICTURE: f"Samples of train-{self.method}"}
        )
        card = card.model_copy(update={"weights_sha256": hashlib.sha256(result.weights).hexdigest()})
        return Product(
            beside | bundle_files(f"{self.folder}model", card, result.weights),
            Judgement(doubts=result.summary.doubts),
            {"scratch": scratch},
            exhibits=shown,
            optional=beside.keys(),
            description=card.training_in_words,
        )


def training_entries(
    name: str, method: str, data: Any, settings: TrainSettings, root: Location, folder: str, work: Location
) -> list[Item[Training] | Rejection]:
    """Return the item called `name` that trains a model into `root/folder`, beside the scans that it cannot use."""
    start = open_bundle(settings.start_from) if settings.start_from else None
    if start and start.card.task != method:
        raise InputError(f"{settings.start_from} gives other results than this training is for")
    # Defaults are left out, so that a new setting in a later release does not outdate every stored model.
    chosen = settings.model_dump(mode="json", exclude=_NOT_IN_THE_KEY, exclude_defaults=True)
    entries: list[Item[Training] | Rejection] = []
    for entry in method_named(method).training_inputs(data):
        if isinstance(entry, Item):
            earlier = earlier_training(method, settings, data, entry.needs, start.location if start else None)
            entry = replace(
                entry,
                name=name,
                job=Training(method, data, settings, start, root, folder, work, earlier),
                settings=digest(method, entry.settings, chosen, start and start.card.weights_sha256),
                outputs=[f"{folder}{path}" for path in (f"model/{WEIGHTS}", f"model/{CARD}", TABLE, EVENTS, PICTURE)],
                format_1_key=earlier.key if earlier else "",
            )
        entries.append(entry)
    return entries
