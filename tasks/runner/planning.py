"""Deciding, without writing anything, which items run, which are reused, and what has to be refused.

These are the rules of `docs/outputs.md`, for every stage alike.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Generic

from infra.errors import InputError
from infra.ownership import OwnedFolder
from infra.records import digest
from infra.version import __version__
from tasks.cohort.scans import files_of
from tasks.runner.contents import UNREADABLE, Contents, place_of
from tasks.runner.items import Completion, Item, Job, Rejection, Stage

MOST_NAMED = 3
"""A message names this many subjects at most."""


@dataclass(frozen=True)
class Task(Generic[Job]):
    """An item that has to run."""

    item: Item[Job]
    why: str
    completion: Completion
    """What its record will say, before the product is added."""
    replacing: list[str]
    """The records of other models whose files it takes over."""


@dataclass
class Plan(Generic[Job]):
    stage: Stage[Job]
    due: list[Task[Job]] = field(default_factory=list)
    reused: dict[str, Completion] = field(default_factory=dict)
    outdated: set[str] = field(default_factory=set)
    """The names of items whose stored result is of scans that have changed since."""
    displaced: dict[str, Completion] = field(default_factory=dict)
    """The records of another model's results, by name. They move to `stale/` once this model has given a result."""
    orphans: list[Completion] = field(default_factory=list)
    """The results whose scans have left the cohort."""

    @property
    def needs(self) -> list[Item[Any]]:
        return [need for task in self.due for need in task.item.needs]


def completions(folder: OwnedFolder, groups: Callable[[str], bool] = bool) -> dict[str, Completion]:
    """Return the details of the items' records by name, for the groups that `groups` accepts."""
    return {
        name: Completion.model_validate(record.details)
        for name, record in folder.records.items()
        if record.details and groups(name.partition("/")[0])
    }


def _contents(completion: Completion) -> list[str]:
    return [fingerprint for *_, fingerprint in completion.inputs]


def _listed(subjects: set[str]) -> str:
    more = f" and {len(subjects) - MOST_NAMED} more" * (len(subjects) > MOST_NAMED)
    return ", ".join(f"sub-{label}" for label in sorted(subjects)[:MOST_NAMED]) + more


class Planner(Generic[Job]):
    """Plans one stage. With `skim`, the scans of new items are not read: that is enough for a dry run."""

    def __init__(self, stage: Stage[Job], folder: OwnedFolder, contents: Contents, skim: bool) -> None:
        self._stage, self._folder, self._contents, self._plan = stage, folder, contents, Plan(stage)
        self._cohort = stage.selection.name if stage.selection else ""
        self._same_cohort = {self._cohort, stage.selection.link if stage.selection else ""}
        found = completions(folder, lambda group: group == stage.group or stage.exclusive_of(group))
        self._plan.displaced = {
            name: each
            for name, each in found.items()
            if stage.exclusive_of(name.partition("/")[0]) and each.model != stage.model
        }
        self._earlier = {each.item: each for name, each in found.items() if name == stage.record_name(each.item)}
        read = [item for item in stage.items if not skim or item.name in self._earlier]
        contents.learn({location: identity for item in read for location, identity in item.inputs.items()})
        self._now = {item.name: self._completion(item) for item in read}

    def plan(self) -> Plan[Job]:
        stage, plan = self._stage, self._plan
        if plan.displaced:
            self._require_overwrite("of another model (a release can bring new weights under a shipped name)")
        self._take_over_format_1()
        if stage.selection:
            self._require_same_cohort()
            self._find_orphans()
        twins, rivals = self._twins(), defaultdict(list)
        for name, completion in plan.displaced.items():
            rivals[completion.item].append(name)
        self._folder.look_up(
            {path for item in stage.items for path in item.outputs}
            | {path for name in self._earlier for path in self._folder.records[stage.record_name(name)].outputs}
        )
        for item in stage.items:
            now = self._now.get(item.name) or Completion(stage=stage.name, item=item.name)
            if others := twins.get(item.name):
                item = replace(item, doubts=[f"one of its scans is also filed under {_listed(others)}"])
            if item.doubts:
                now = now.model_copy(update={"state": digest(now.state, item.doubts)})
            if why := self._why_due(item, now):
                self._folder.require_free(item.outputs, [stage.record_name(item.name), *rivals[item.name]])
                plan.due.append(Task(item, why, now, rivals[item.name]))
            else:
                plan.reused[item.name] = self._renoted(item.name, inputs=now.inputs, cohort=now.cohort)
        plan.outdated |= {
            name for entry in stage.entries if isinstance(entry, Rejection) for name in self._outdated_by(entry)
        }
        return plan

    def _completion(self, item: Item[Job]) -> Completion:
        images = {scan.location: scan.identity for scan in item.scans if scan.suffix != "mask"}
        return Completion(
            stage=self._stage.name,
            item=item.name,
            subject=item.subject,
            session=item.session,
            cohort=self._cohort,
            model=self._stage.model,
            settings=item.settings,
            state=digest(item.state, [scan.implied for scan in item.scans if scan.implied]),
            inputs=self._contents.describe(item.inputs),
            scans=self._contents.fingerprints(images),
            description=self._stage.description,
        )

    def _renoted(self, name: str, **changes: Any) -> Completion:
        """Bring a record up to date where its work is still the same, so that the next run need not read again."""
        if any(getattr(self._earlier[name], key) != value for key, value in changes.items()):
            self._earlier[name], record = self._earlier[name].model_copy(update=changes), self._stage.record_name(name)
            details = self._earlier[name].model_dump(mode="json")
            self._folder.revise(record, replace(self._folder.records[record], details=details))
        return self._earlier[name]

    def _require_overwrite(self, difference: str) -> None:
        if not self._stage.overwrite:
            raise InputError(
                f"{self._stage.root} holds {self._stage.what} {difference}; give --overwrite, or another OUT"
            )

    def _take_over_format_1(self) -> None:
        for item in self._stage.items:
            before = self._earlier.get(item.name)
            if before is None or before.format_1_key is None:
                continue
            if any(digest(scan.location.uri) in before.facts.get("sources", ()) for scan in item.scans):
                before = self._renoted(item.name, cohort=self._cohort)  # A manifest named its scans by their URIs.
            if before.format_1_key == item.format_1_key != "" and before.cohort in self._same_cohort:
                known = ("cohort", "settings", "state", "inputs", "scans", "description")
                now = self._now[item.name]
                self._renoted(item.name, format_1_key=None, **{name: getattr(now, name) for name in known})

    def _require_same_cohort(self) -> None:
        """A cohort at another location is the same one only if the subjects that both have are equal in content."""
        elsewhere = [each for each in self._earlier.values() if each.cohort not in self._same_cohort]
        present = {item.subject for item in self._stage.items}
        scans = {(each.subject, scan) for each in self._now.values() for scan in each.scans}
        equal = {each.subject for each in elsewhere if any((each.subject, scan) in scans for scan in each.scans)}
        different = {each.subject for each in elsewhere if each.subject in present - equal}
        different |= {each.subject for each in elsewhere if each.item in self._now and self._has_changed(each)}
        if different:
            self._require_overwrite(f"of another cohort, in which {_listed(different)} had other scans")
            return
        moved = {each.cohort for each in elsewhere if each.subject in equal}
        for each in elsewhere:
            if each.cohort in moved and self._stage.selection and self._stage.selection.whole:
                self._renoted(each.item, cohort=self._cohort)

    def _has_changed(self, before: Completion) -> bool:
        now = _contents(self._now[before.item])
        return UNREADABLE not in now and now != _contents(before)

    def _why_due(self, item: Item[Job], now: Completion) -> str:
        """Return why an item has to run, or nothing if its stored result stands."""
        stage, before = self._stage, self._earlier.get(item.name)
        if before is None:
            return "new"
        if before.model != now.model:
            return "it replaces the result of another model"
        if self._has_changed(before) and stage.selection:
            self._plan.outdated.add(item.name)
        if before.settings != now.settings or (self._has_changed(before) and not stage.selection):
            self._require_overwrite("made with other settings or data")
            return f"it replaces {stage.what} made with other settings or data"
        if UNREADABLE in _contents(now):
            return "one of its inputs cannot be read"
        if _contents(before) != _contents(now) or before.state != now.state:
            return "its inputs changed"
        if stage.renew and before.version != __version__:
            return f"it replaces what release {before.version} made"
        if not self._folder.is_intact(stage.record_name(item.name), before.optional):
            return "an output is missing or was changed"
        return ""

    def _twins(self) -> dict[str, set[str]]:
        """Return, by item, the other subjects that have one of its scans."""
        if not self._stage.selection:
            return {}
        left = {each.item for each in self._plan.orphans}
        owners = defaultdict(set)
        for each in (self._earlier | self._now).values():
            for scan in each.scans if each.item not in left else ():
                owners[scan].add(each.subject)
        return {
            name: {subject for scan in each.scans if scan != UNREADABLE for subject in owners[scan]} - {each.subject}
            for name, each in self._now.items()
        }

    def _find_orphans(self) -> None:
        selection, planned = self._stage.selection, {item.name for item in self._stage.items}
        assert selection
        if not (others := [each for each in self._earlier.values() if each.item not in planned]):
            return
        exams = selection.cohort.exams
        looked_at, unreadable = {exam.subject for exam in exams}, {exam.subject for exam in exams if exam.problem}
        stems = {scan.stem() for exam in exams for scan in exam.scans}
        places = {place_of(scan.location) for exam in exams for scan in exam.scans}
        for each in others:
            images = {place for place, _, fingerprint in each.inputs if fingerprint in each.scans}
            in_scope = each.subject in looked_at or (selection.whole and each.subject not in selection.waiting)
            is_present = each.item in stems or (images and images <= places)
            if each.cohort in self._same_cohort and in_scope and each.subject not in unreadable and not is_present:
                self._plan.orphans.append(each)

    def _outdated_by(self, rejection: Rejection) -> list[str]:
        """Return the stored results of a rejected scan that were made from files which have changed since."""
        before = self._earlier.get(rejection.name)
        if rejection.status != "failed" or not before or before.cohort not in self._same_cohort:
            return []
        recorded = {place: fingerprint for place, _, fingerprint in before.inputs}
        files = {
            each: identity for each, identity in files_of(*rejection.exam.scans).items() if place_of(each) in recorded
        }
        changed = any(now not in (UNREADABLE, recorded[place]) for place, _, now in self._contents.describe(files))
        return [rejection.name] if changed else []
