"""The stage runner: plan, skip finished work, fan out, retry and record, for every stage alike."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from infra.environment import cores
from infra.errors import InputError, reason
from infra.executors import Executor, Failure, inline
from infra.ray_cluster import cluster_size, on_ray_cluster, ray_session
from infra.records import Record, digest, identities, read_records
from infra.storage import Location, locate
from tasks.cohort.scans import Exam
from tasks.settings import RunOptions
from tasks.status import Row, Status, write_status

ATTEMPTS = 2
Job = TypeVar("Job")
Engine = Literal["inline", "dask", "ray", "ray-gpu"]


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


@contextmanager
def progress_bar(
    title: str, total: float, counted: bool = True, hidden: bool = False
) -> Iterator[Callable[[float], None]]:
    """Yields a function that takes how much is complete."""
    columns = [*Progress.get_default_columns(), *([MofNCompleteColumn()] if counted else [])]
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=2, disable=hidden) as progress:
        bar = progress.add_task(title, total=total)
        yield lambda completed: progress.update(bar, completed=completed)


class Run(ExitStack):
    """One invocation: its locations, its status rows, and the clusters that it starts when needed."""

    def __init__(self, out: Location, options: RunOptions) -> None:
        super().__init__()
        self.out, self.options = out, options
        self.work = locate(options.work) if options.work else out / "work"
        self.rows: list[Row] = []
        self._noted: set[tuple[str, str, str]] = set()
        self._ray_started = False
        self._dask: Executor | None = None
        self._dask_workers = 0
        self._dask_services = self.enter_context(ExitStack())
        self.callback(self._write_status)

    def _write_status(self) -> None:
        if self.rows and not self.options.dry_run:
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

    def start_ray(self) -> None:
        if not self._ray_started:
            self._dask_services.close()
            self._dask = None
            self.enter_context(ray_session())
            self._ray_started = True

    def _executor(self, engine: Engine, items: int) -> Executor:
        options, timeout = self.options, self.options.item_minutes * 60
        if engine == "inline":
            return inline
        if engine != "dask":
            self.start_ray()
            from infra.executors.on_ray import RayExecutor

            return RayExecutor(options.workers, timeout, wants_gpu=engine == "ray-gpu")
        from infra.executors.on_dask import DaskExecutor, DaskOnRayExecutor, dask_client

        if on_ray_cluster() and not options.dask_scheduler:
            self.start_ray()
            return DaskOnRayExecutor(options.workers or max(1, int(cluster_size()[0])))
        workers = min(items, options.workers or cores())
        if self._dask is None or workers > self._dask_workers:
            self._dask_services.close()
            self._dask_workers = workers
            client = self._dask_services.enter_context(dask_client(options.dask_scheduler, workers))
            self._dask = DaskExecutor(client, 1, timeout)
        return self._dask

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
        pending = {item.name: item for item in items if item.name not in finished}
        if not pending:
            return finished
        try:
            with progress_bar(stage.name, len(pending), hidden=stage.shows_own_progress) as show:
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
        finally:
            for item in pending.values():
                self.note(stage.name, item, "failed", "the run stopped before this item finished")
        return finished

    def _fan_out(self, stage: Stage[Job], items: list[Item[Job]]) -> Iterator[tuple[Item[Job], Record | Failure]]:
        executor = self._executor(stage.engine, len(items))
        for attempts_left in reversed(range(ATTEMPTS)):
            again = []
            for index, result in executor(_Recorded(stage), items):
                if isinstance(result, Failure) and result.retry and attempts_left:
                    again.append(items[index])
                else:
                    yield items[index], result
            if not (items := again):
                return
