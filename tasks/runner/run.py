"""One invocation: it holds the folders, locks and clusters that its stages share, and collects their rows."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from itertools import chain
from typing import Any

from infra.executors import Failure
from infra.ownership import STALE, OwnedFolder
from infra.storage import Location, locate
from tasks.cohort.scans import Scan, redact
from tasks.runner.contents import Contents
from tasks.runner.engines import Engines
from tasks.runner.execution import fan_out
from tasks.runner.items import Completion, Item, Job, Rejection, Stage
from tasks.runner.locks import LOCK, Locks
from tasks.runner.observer import Observer
from tasks.runner.overview import Coverage, finished_row
from tasks.runner.planning import Plan, Planner, Task
from tasks.runner.status import Row, Status
from tasks.settings import RunOptions

Preprocessor = Callable[["Run", Plan[Any]], Mapping[int, Location]]
"""Preprocesses what a plan needs, and returns where each exam lies, by the `id` of its item."""


class Run(ExitStack):
    """A run starts as a rehearsal, which plans and refuses but writes nothing. `begin` ends the rehearsal."""

    def __init__(
        self,
        out: Location,
        options: RunOptions,
        observer: Observer | None = None,
        open_folder: Callable[[Location], OwnedFolder] = OwnedFolder,
    ) -> None:
        super().__init__()
        self.out, self.options, self.observer = out, options, observer or Observer()
        self.work = locate(options.work) if options.work else out / "work"
        self.locks = self.enter_context(Locks(self.observer.say))
        self.engines, self.contents = Engines(options, self.observer.say), Contents()
        self.scans: dict[str, list[Scan]] = defaultdict(list)
        """The scans of all cohorts by subject, so that messages can be cleared of their private file names."""
        self.rows: list[Row] = []
        self.coverage, self.rehearsing = Coverage(), True
        self._open_folder = open_folder
        self._folders: dict[Location, OwnedFolder] = {}
        self._rehearsed: dict[tuple[object, ...], Plan[Any]] = {}
        self._locked: set[Location] = set()
        if not options.dry_run and (out / LOCK).exists():  # The rehearsal should see what a run before it leaves.
            self._lock(out)

    @property
    def has_work(self) -> bool:
        """Whether the rehearsal has found anything to do."""
        return any(row.status == "planned" for row in self.rows)

    def begin(self) -> None:
        """Take OUT, and forget the rehearsal's rows. Until now nothing has been written."""
        self._lock(self.out)
        if self.has_work:
            self._rehearsed.clear()
        self.rehearsing, self.rows = False, []

    def _lock(self, root: Location) -> None:
        if root not in self._locked:
            self.locks.keep(root)
            self.engines.require_shared(root / LOCK)
            self._locked.add(root)
            self._folders.pop(root, None)  # Another run may have written there before the lock was ours.

    def folder(self, root: Location) -> OwnedFolder:
        """Return a folder that results go to. After the rehearsal, this locks it until the run ends."""
        if not self.rehearsing:
            self._lock(root)
        if root not in self._folders:
            self._folders[root] = self._open_folder(root)
            for record in self._folders[root].records.values():
                self.contents.remember(record.details.get("inputs", ()))
        if not self.rehearsing:
            self._folders[root].save()
        return self._folders[root]

    def look_into(self, root: Location) -> OwnedFolder:
        """Return a folder only to read its records. One that this run has not used is not locked."""
        return self._folders.get(root) or OwnedFolder(root)

    def use_work_area(self) -> None:
        """Keep `clean` out of the work area until this run ends."""
        if not self.rehearsing:
            self.locks.use_work_area(self.work, self.out)
            self.engines.require_shared(self.work / LOCK)

    def redacted(self, text: str, subject: str = "") -> str:
        """Return a text about one subject, or about any, without the file names that a manifest gave."""
        return redact(text, self.scans[subject] if subject else chain(*self.scans.values())) if text else text

    def note(self, row: Row) -> None:
        public = self.redacted(row.reason, row.subject)
        self.rows.append(row if public == row.reason else replace(row, reason=public, private_reason=row.reason))

    def note_stage(self, stage: str, status: Status, reason: str) -> None:
        """Note what became of a stage as a whole."""
        self.note(Row("", "", stage, status, reason))

    def complete(self, stage: Stage[Job], preprocess: Preprocessor | None = None) -> dict[str, Completion]:
        """Bring every item of a stage up to date, and return those that are by name. A rehearsal only plans."""
        folder = self.folder(stage.root)
        plan = self._plan(stage, folder)
        self.coverage.folders.add(stage.root)
        self.coverage.subjects |= {(stage.group, _subject(entry)) for entry in stage.entries}
        if stage.selection is None or stage.selection.whole:
            self.coverage.cohorts.add((stage.group, stage.selection.name if stage.selection else ""))
        for entry in stage.entries:
            if isinstance(entry, Rejection):
                row = Row(entry.exam.subject, entry.exam.session, entry.stage, entry.status, entry.reason, entry.name)
                self._note_failure(plan, folder, row)
        for orphan in plan.orphans:
            self.note(finished_row(orphan, "skipped", stage.group, "its scan has left the cohort; the result stays"))
        if preprocess and plan.needs:
            _give_exams(plan, preprocess(self, plan), lambda task: self._retire(plan, folder, task.item.name))
        return self._execute(plan, folder)

    def complete_shared(self, stage: Stage[Job]) -> dict[str, Completion]:
        """Do as `complete` does in the work area, which runs with other OUTs may use before and after."""
        self.use_work_area()
        with nullcontext() if self.rehearsing else self.locks.writing_to(stage.root):
            folder = OwnedFolder(stage.root)
            return self._execute(Planner(stage, folder, self.contents, self.rehearsing).plan(), folder)

    def _plan(self, stage: Stage[Job], folder: OwnedFolder) -> Plan[Job]:
        """A run with nothing to do keeps its rehearsal's plans, for the folders that were locked all along."""
        key = folder, stage.group, stage.selection and stage.selection.name, *(entry.name for entry in stage.entries)
        if self.rehearsing:
            self._rehearsed[key] = Planner(stage, folder, self.contents, skim=True).plan()
            return self._rehearsed[key]
        return self._rehearsed.pop(key, None) or Planner(stage, folder, self.contents, skim=False).plan()

    def _execute(self, plan: Plan[Job], folder: OwnedFolder) -> dict[str, Completion]:
        stage, finished = plan.stage, dict(plan.reused)
        self.rows += [finished_row(each, "reused", stage.group) for each in plan.reused.values()]
        if self.rehearsing:
            self.rows += [_row(stage, task.item, "planned", task.why) for task in plan.due]
            replaced = {name for task in plan.due for name in task.replacing}
            for name in sorted(plan.displaced.keys() - replaced):
                why = f"the result of another model moves to {STALE}/"
                self.note(finished_row(plan.displaced[name], "planned", stage.group, why))
            return finished
        folder.save()
        if plan.due:
            finished |= self._do(plan, folder)
        for name, displaced in plan.displaced.items() if finished else ():
            if name in folder.records and folder.records[name].details.get("model") != stage.model:
                folder.set_aside(name)
                why = f"the result of another model was moved to {STALE}/"
                self.note(finished_row(displaced, "skipped", stage.group, why))
        if stage.selection:
            _set_aside_half_written(stage, folder)
        return finished

    def _do(self, plan: Plan[Job], folder: OwnedFolder) -> dict[str, Completion]:
        stage, finished, waiting = plan.stage, {}, {task.item.name: task for task in plan.due}
        silent: AbstractContextManager[Callable[[float], None]] = nullcontext(lambda _: None)
        try:
            self.locks.require_held()
            with silent if stage.shows_own_progress else self.observer.progress(stage.name, len(waiting)) as show:
                for task, result in fan_out(stage, plan.due, self.engines, self.observer.say):
                    del waiting[name := task.item.name]
                    show(len(plan.due) - len(waiting))
                    if isinstance(result, Failure):
                        self._note_failure(plan, folder, _row(stage, task.item, "failed", result.reason))
                    else:
                        for replaced in task.replacing:
                            folder.refresh(replaced, None)
                        folder.refresh(stage.record_name(name), result)
                        finished[name] = Completion.model_validate(result.details)
                        self.note(finished_row(finished[name], "done", stage.group))
                    self.locks.require_held()
        finally:
            for task in waiting.values():
                self.note(_row(stage, task.item, "failed", "the run stopped before this item finished"))
        return finished

    def _retire(self, plan: Plan[Any], folder: OwnedFolder, name: str) -> bool:
        """Move a failed item's earlier result to `stale/` if its scans have changed, and return whether it was."""
        if name in plan.outdated and not self.rehearsing:
            folder.set_aside(plan.stage.record_name(name))
        return name in plan.outdated

    def _note_failure(self, plan: Plan[Any], folder: OwnedFolder, row: Row) -> None:
        moved = f"; its earlier result goes to {STALE}/" * self._retire(plan, folder, row.item)
        cohort = plan.stage.selection.name if plan.stage.selection else ""
        self.note(replace(row, reason=row.reason + moved, group=plan.stage.group, cohort=cohort))


def _set_aside_half_written(stage: Stage[Any], folder: OwnedFolder) -> None:
    """A killed run can leave part of a result, of any model, for a scan that this run did not make again."""
    for name, record in list(folder.records.items()):
        if record.pending and ((group := name.partition("/")[0]) == stage.group or stage.exclusive_of(group)):
            folder.set_aside(name)


def _subject(entry: Item[Any] | Rejection) -> str:
    return entry.subject if isinstance(entry, Item) else entry.exam.subject


def _row(stage: Stage[Any], item: Item[Any], status: Status, reason: str) -> Row:
    return Row(item.subject, item.session, stage.name, status, reason, item.name, group=stage.group)


def _give_exams(plan: Plan[Job], exams: Mapping[int, Location], dropped: Callable[[Task[Job]], object]) -> None:
    """Tell each task where its exams lie, and drop those that have none. The preprocessing has listed why."""
    tasks, plan.due = plan.due, []
    for task in tasks:
        prepared = [exams.get(id(need)) for need in task.item.needs]
        if any(prepared) or not prepared:
            plan.due.append(replace(task, item=replace(task.item, prepared=prepared)))
        else:
            dropped(task)
