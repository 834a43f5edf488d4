"""The stage runner: plan, skip finished work, fan out, retry and record, for every stage alike."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from infra.errors import InputError, reason
from infra.executors import Failure
from infra.logs import LOG, logged_to
from infra.records import Record, digest, identities, read_records
from infra.storage import Location, locate
from tasks.cohort.scans import Exam
from tasks.engines import Engine, Engines
from tasks.observer import Observer
from tasks.settings import RunOptions
from tasks.status import Row, Status, write_status

ATTEMPTS = 3
LOCK = ".quickmri.lock"
Job = TypeVar("Job")


@dataclass(frozen=True)
class Item(Generic[Job]):
    name: str
    """Unique within the stage, and the same from run to run."""
    job: Job
    key: str
    """A digest of everything that the result depends on."""
    inputs: dict[Location, str] = field(default_factory=dict)
    """The identities that the key assumed; checked again before the record is written."""
    subject: str = ""
    session: str = ""


@dataclass(frozen=True)
class Produced:
    paths: Sequence[str]
    """Files or folders, relative to the stage's root."""
    figures: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Stage(Generic[Job]):
    name: str
    process: Callable[[Item[Job]], Produced]
    engine: Engine
    root: Location
    """Where the outputs go."""
    records: Location
    shows_own_progress: bool = False


@dataclass(frozen=True)
class _Recorded:
    """A stage's work on one item as the worker runs it, with the record written last."""

    stage: Stage[Any]

    def __call__(self, item: Item[Any]) -> Record:
        produced = self.stage.process(item)
        for location, identity in item.inputs.items():
            if location.identity() != identity:
                for path in produced.paths:
                    (self.stage.root / path).delete()
                raise InputError(f"{location} changed while it was being processed; run again")
        record = Record(item.key, identities(self.stage.root, produced.paths), produced.figures, list(produced.paths))
        record.write(self.stage.records / f"{item.name}.json")
        return record


class Run(ExitStack):
    """One invocation: its locations, its clusters, and what it has to report."""

    def __init__(self, out: Location, options: RunOptions, observer: Observer | None = None) -> None:
        super().__init__()
        self.out, self.options, self.observer = out, options, observer or Observer()
        self.work = locate(options.work) if options.work else out / "work"
        self.engines = Engines(options)
        self.rows: list[Row] = []
        self.figures: list[tuple[str, Location, dict[str, Any]]] = []
        """Of each finished item: its name, its stage's root, and what it measured."""
        self.exhibits: dict[Location, str] = {}
        """Tables and pictures for the report, with their titles."""
        self.methods: list[str] = []
        self._noted: set[tuple[str, str, str]] = set()
        self._held: set[Location] = set()

    def begin(self) -> None:
        """Take OUT. Until now nothing has been written, so that bad usage leaves no trace."""
        if not self.options.dry_run:
            self.enter_context(self.alone_in(self.out))
            self.enter_context(logged_to(self.out / "quickmri.log"))
            self.callback(self._write_status)
        self.enter_context(self.engines)

    @contextmanager
    def alone_in(self, folder: Location) -> Iterator[None]:
        if self.options.dry_run or folder in self._held:
            yield
            return
        with (folder / LOCK).locked(lambda: self.observer.say(f"waiting for another run to leave {folder}")):
            self._held.add(folder)
            self.engines.must_see(folder / LOCK)
            try:
                yield
            finally:
                self._held.remove(folder)

    def exhibit(self, title: str, location: Location) -> None:
        self.exhibits[location] = title

    def describe(self, sentence: str) -> None:
        self.methods += [] if sentence in self.methods else [sentence]

    def _write_status(self) -> None:
        if self.rows:
            write_status(self.out, self.rows)

    def note(self, stage: str, item: Item[Any], status: Status, why: str = "") -> None:
        """An item that two stages need is listed once."""
        if (stage, item.name, item.key) not in self._noted:
            self._noted.add((stage, item.name, item.key))
            self.rows.append(Row(item.subject, item.session, stage, status, why, item.name))

    @contextmanager
    def examining(self, stage: str, exam: Exam, name: str = "") -> Iterator[None]:
        """Bad input met while planning an exam costs that exam only."""
        try:
            yield
        except InputError as error:
            self.rows.append(Row(exam.subject, exam.session, stage, "failed", reason(error), name or exam.name))

    def skip(self, stage: str, exam: Exam, why: str) -> None:
        self.rows.append(Row(exam.subject, exam.session, stage, "skipped", why, exam.name))

    def records_for(self, stage: str, root: Location) -> Location:
        """Where the records of a stage that writes to `root` lie, in a work area that others may share."""
        place = root.url.removeprefix(self.out.url) if self.out.holds(self.work) else root.url
        return self.work / f"records/{stage}-{digest(place)[:8]}"

    def plan(self, stage: Stage[Job], items: Sequence[Item[Job]]) -> tuple[dict[str, Record], dict[str, str]]:
        """The items' earlier records, and for each item that must run, why."""
        earlier = read_records(stage.records, (item.name for item in items))
        folders = {path.partition("/")[0] for record in earlier.values() for path in record.outputs}
        listing = stage.root.files(lambda folder: folder.partition("/")[0] in folders) if earlier else {}
        due = {}
        for item in items:
            if item.name not in earlier:
                due[item.name] = "new"
            elif earlier[item.name].key != item.key:
                due[item.name] = "its inputs, settings or model changed"
            elif not earlier[item.name].intact(listing):
                due[item.name] = "an output is missing or was changed"
        return earlier, due

    def execute(self, stage: Stage[Job], items: Sequence[Item[Job]]) -> dict[str, Record]:
        """Bring every item up to date, and return the records of those that are.

        A dry run answers with empty records for what it would do, so that later stages can plan too.
        """
        earlier, due = self.plan(stage, items)
        finished = {}
        for item in items:
            if item.name not in due:
                finished[item.name] = earlier[item.name]
                self.note(stage.name, item, "reused")
            elif self.options.dry_run:
                finished[item.name] = Record(item.key, {})
                self.note(stage.name, item, "planned", due[item.name])
        if pending := {item.name: item for item in items if item.name not in finished}:
            try:
                finished |= self._complete(stage, pending, earlier)
            finally:
                for item in pending.values():
                    self.note(stage.name, item, "failed", "the run stopped before this item finished")
        self.figures += [(name, stage.root, record.figures) for name, record in finished.items()]
        return finished

    def _complete(
        self, stage: Stage[Job], pending: dict[str, Item[Job]], earlier: dict[str, Record]
    ) -> dict[str, Record]:
        """Items leave `pending` as they end."""
        finished = {}
        bar: AbstractContextManager[Callable[[float], None]] = nullcontext(lambda _: None)
        with bar if stage.shows_own_progress else self.observer.progress(stage.name, len(pending)) as show:
            for count, (item, result) in enumerate(self._fan_out(stage, list(pending.values())), 1):
                del pending[item.name]
                show(count)
                if isinstance(result, Failure):
                    self.note(stage.name, item, "failed", result.reason)
                    continue
                finished[item.name] = result
                self.note(stage.name, item, "done")
                if item.name in earlier:
                    for path in set(earlier[item.name].paths) - set(result.paths):
                        (stage.root / path).delete()
        return finished

    def _fan_out(self, stage: Stage[Job], items: list[Item[Job]]) -> Iterator[tuple[Item[Job], Record | Failure]]:
        for attempt in range(1, ATTEMPTS + 1):
            again = []
            for index, result in self.engines.executor(stage.engine, len(items), attempt > 1)(_Recorded(stage), items):
                if isinstance(result, Failure):
                    LOG.warning("%s %s: %s\n%s", stage.name, items[index].name, result.reason, result.details)
                if isinstance(result, Failure) and result.retry and attempt < ATTEMPTS:
                    again.append(items[index])
                else:
                    yield items[index], result
            if not (items := again):
                return
            self.observer.say(f"{stage.name}: trying {len(items)} again, the first being {items[0].name}")
