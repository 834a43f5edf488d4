"""The state of all of OUT, whichever subjects and stages the latest run touched.

Finished items come from the records. Failures have no record, so they are carried over from run to run.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from infra.errors import InputError
from infra.ownership import OWN_FOLDER, OwnedFolder
from infra.storage import Location, locate
from infra.tables import read_table, table_bytes
from tasks.runner.items import Completion
from tasks.runner.planning import completions
from tasks.runner.status import COLUMNS, Row, Status

STATUS = "status.tsv"
_STATE = f"{OWN_FOLDER}/status.json"


def finished_row(completion: Completion, status: Status, group: str, reason: str = "") -> Row:
    doubt = "; ".join(completion.judgement.doubts)
    named = completion.subject, completion.session, completion.stage
    return Row(*named, status, reason, completion.item, doubt, completion.model, group, completion.cohort)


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

    @classmethod
    def read(cls, out: Location) -> Self:
        """Return what the latest run in OUT left, or an empty overview."""
        if (out / _STATE).identity():
            stored = (out / _STATE).read_json()
            return cls(*([Row(**row) for row in stored[part]] for part in ("latest", "others")), stored["folders"])
        if not (out / STATUS).identity():
            return cls()
        table = read_table(out / STATUS)  # Format 1 kept the table alone.
        if table and not set(COLUMNS[:6]) <= table[0].keys() <= set(COLUMNS):
            raise InputError(f"{out / STATUS} is not a table that quickmri wrote")
        cells: list[dict[str, Any]] = [{name: "" if cell == "n/a" else cell for name, cell in row.items()} for row in table]
        return cls([Row(**row) for row in cells])

    def finished(
        self, out: Location, folder_at: Callable[[Location], OwnedFolder]
    ) -> list[tuple[Location, str, Completion]]:
        """Return the folder, the group and the details of every finished item."""
        found = []
        for place in self.folders:
            folder = folder_at(locate(place) if place.startswith(("/", "s3://")) else out / place if place else out)
            found += [
                (folder.root, name.partition("/")[0], completion)
                for name, completion in completions(folder).items()
                if not folder.records[name].pending
            ]
        return found

    def completed_by(
        self, finished: Sequence[tuple[Location, str, Completion]], earlier: Sequence[Row]
    ) -> "Overview":
        """Return this overview with the `earlier` rows that still hold, and a row for every other finished item."""
        listed = {(row.group, row.item) for row in (*self.latest, *earlier)}
        rest = [finished_row(each, "reused", group) for _, group, each in finished if (group, each.item) not in listed]
        return replace(self, others=[*earlier, *rest])

    def store(self, out: OwnedFolder) -> None:
        rows = {
            part: [vars(row) | {"private_reason": ""} for row in rows]
            for part, rows in (("latest", self.latest), ("others", self.others))
        }
        (out.root / _STATE).write(json.dumps(rows | {"folders": self.folders}).encode())
        out.store_file(STATUS, table_bytes(COLUMNS, (row.cells() for row in self.rows)))
