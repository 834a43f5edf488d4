"""What became of each item in a run: `status.tsv`, and the exit code."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from typing import Literal

from infra.errors import InputError
from infra.storage import Location
from infra.tables import read_table, write_table

Status = Literal["done", "reused", "skipped", "failed", "planned"]
CLOSING = "Look at"
"""How the last line of a run starts, once its table is written."""
SETTLE = "settle"
"""The stage of subjects whose files may still be arriving. Waiting for them is no failure."""


@dataclass(frozen=True)
class Row:
    subject: str
    session: str
    stage: str
    status: Status
    reason: str = ""
    item: str = ""


def write_status(out: Location, rows: Iterable[Row]) -> None:
    write_table(out / "status.tsv", [column.name for column in fields(Row)], map(asdict, rows))


def read_status(out: Location) -> list[Row]:
    if not (out / "status.tsv").identity():
        raise InputError(f"{out} holds no status.tsv: nothing has run there")
    return [
        Row(**{name: "" if cell == "n/a" else cell for name, cell in row.items()})  # type: ignore[arg-type]
        for row in read_table(out / "status.tsv")
    ]


def exit_code(rows: list[Row]) -> int:
    """0 when all is done, 1 when some items failed, 2 when the last stage achieved nothing."""
    if rows and all(row.stage == SETTLE for row in rows):
        return 0
    if all(row.status in ("failed", "skipped") for row in rows if row.stage == rows[-1].stage):
        return 2
    return int(any(row.status == "failed" for row in rows))


def summary(rows: list[Row], most: int = 20) -> list[str]:
    """Counts by stage, then the items that need attention."""
    lines = []
    for stage in dict.fromkeys(row.stage for row in rows):
        counts = Counter(row.status for row in rows if row.stage == stage)
        lines.append(f"{stage}: " + ", ".join(f"{count} {status}" for status, count in sorted(counts.items())))
    for status in ("planned", "skipped", "failed"):
        listed = [row for row in rows if row.status == status]
        shown = listed if status == "planned" else listed[:most]
        lines += [f"  {status} {row.stage} {row.item}: {row.reason}" for row in shown]
        if len(listed) > len(shown):
            lines.append(f"  and {len(listed) - len(shown)} more {status}; see status.tsv")
    return lines
