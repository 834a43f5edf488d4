"""The state of all of OUT, whichever subjects and stages the latest run touched.

Finished items come from the records. Failures have no record, so they are carried over from run to run.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from infra.errors import InputError
from infra.ownership import OWN_FOLDER, OwnedFolder
from infra.storage import Location, locate
from infra.tables import read_table, table_bytes
from tasks.runner.items import Completion
from tasks.runner.planning import completions
from tasks.runner.status import COLUMNS, SETTLE, Row, Status, exit_code

STATUS = "status.tsv"
_STATE = f"{OWN_FOLDER}/status.json"
_FORMAT_1_COLUMNS = COLUMNS[:6]


class Finished(NamedTuple):
    """A finished item, with the folder that its files lie in."""

    root: Location
    group: str
    completion: Completion


def finished_row(completion: Completion, status: Status, group: str, reason: str = "") -> Row:
    doubt = "; ".join(completion.judgement.doubts)
    named = completion.subject, completion.session, completion.stage
    return Row(*named, status, reason, completion.item, doubt, completion.model, group, completion.cohort)


@dataclass
class Coverage:
    """What a run has looked at. Earlier failures in there are superseded by its own rows."""

    subjects: set[tuple[str, str]] = field(default_factory=set)
    """Pairs of a group and a subject."""
    cohorts: set[tuple[str, str]] = field(default_factory=set)
    """Pairs of a group and a cohort that was looked at as a whole."""
    folders: set[Location] = field(default_factory=set)

    def still_open(self, earlier: Sequence[Row]) -> list[Row]:
        """Return the failed and skipped rows of earlier runs that this run did not look at again."""
        subjects = {subject for _, subject in self.subjects}

        def is_superseded(row: Row) -> bool:
            if not row.group:  # It is of format 1, or stands for a whole stage.
                return row.stage == SETTLE or not row.subject or row.subject in subjects
            return (row.group, row.subject) in self.subjects or (row.group, row.cohort) in self.cohorts

        return [row for row in earlier if row.status in ("failed", "skipped") and not is_superseded(row)]


@dataclass(frozen=True)
class Overview:
    latest: list[Row] = field(default_factory=list)
    """The rows of the latest run."""
    others: list[Row] = field(default_factory=list)
    """The rows of all that this run did not touch."""
    folders: list[str] = field(default_factory=list)
    """The folders with results, relative to OUT where they lie within it."""

    @property
    def rows(self) -> list[Row]:
        return self.latest + self.others

    @property
    def exit_code(self) -> int:
        """The latest run's exit code, or 1 if it succeeded and an earlier failure still stands."""
        return max(exit_code(self.latest), any(row.status == "failed" for row in self.others))

    @classmethod
    def read(cls, out: Location) -> Self:
        """Return what the latest run in OUT left, or an empty overview."""
        if (out / _STATE).identity():
            stored = (out / _STATE).read_json()
            latest, others = ([Row(**row) for row in stored[part]] for part in ("latest", "others"))
            return cls(latest, others, stored["folders"])
        if not (out / STATUS).identity():
            return cls()
        table = read_table(out / STATUS)  # Format 1 kept the table alone.
        if table and not set(_FORMAT_1_COLUMNS) <= table[0].keys() <= set(COLUMNS):
            raise InputError(f"{out / STATUS} is not a table that quickmri wrote")
        cells: list[Any] = [{name: "" if cell == "n/a" else cell for name, cell in row.items()} for row in table]
        return cls([Row(**row) for row in cells])

    def after(
        self, rows: list[Row], coverage: Coverage, out: Location, folder_at: Callable[[Location], OwnedFolder]
    ) -> tuple["Overview", list[Finished]]:
        """Return the overview that follows this one once a run has given `rows`, and every finished item."""
        used = (root.url[len(out.url) + 1 :] if out.holds(root) else root.url for root in coverage.folders)
        places, finished = sorted({"", *self.folders, *used}), []
        for place in places:
            folder = folder_at(locate(place) if place.startswith(("/", "s3://")) else out / place if place else out)
            finished += [
                Finished(folder.root, name.partition("/")[0], completion)
                for name, completion in completions(folder).items()
                if not folder.records[name].pending
            ]
        earlier = coverage.still_open(self.rows)
        listed = {(row.group, row.item, row.stage) for row in (*rows, *earlier)}
        failed = {(row.group, row.item) for row in (*rows, *earlier) if row.status == "failed"}
        rest = [
            finished_row(each, "reused", group)
            for _, group, each in finished
            if (group, each.item, each.stage) not in listed and (group, each.item) not in failed
        ]
        return Overview(rows, earlier + rest, places), finished

    def store(self, out: OwnedFolder) -> None:
        parts = {"latest": self.latest, "others": self.others}
        rows = {part: [vars(row) | {"private_reason": ""} for row in rows] for part, rows in parts.items()}
        (out.root / _STATE).write(json.dumps(rows | {"folders": self.folders}).encode())
        out.store_file(STATUS, table_bytes(COLUMNS, (row.cells() for row in self.rows)))
