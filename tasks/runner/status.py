"""What became of each item: the rows of `status.tsv`, their summary, and the exit code."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

Status = Literal["done", "reused", "skipped", "failed", "planned"]
COLUMNS = ("subject", "session", "stage", "status", "reason", "item", "doubt", "model")
CLOSING = "Look at"
"""The last line of a run starts with this, once its table is written."""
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
    doubt: str = ""
    model: str = ""
    """The key of the model behind the result, as its sidecar gives it."""
    group: str = field(default="", compare=False)
    """The kind of result that the work was for. A later run of that kind supersedes the row."""
    cohort: str = field(default="", compare=False)
    private_reason: str = field(default="", compare=False, repr=False)
    """The reason with the real names of a manifest's files. Only the terminal shows it."""

    def cells(self) -> dict[str, str]:
        return {column: getattr(self, column) for column in COLUMNS}


def exit_code(rows: Sequence[Row]) -> int:
    """Return 0 when all is done, 1 when some items failed, and 2 when the last stage achieved nothing."""
    if rows and all(row.stage == SETTLE for row in rows):
        return 0
    if all(row.status in ("failed", "skipped") for row in rows if row.stage == rows[-1].stage):
        return 2
    return int(any(row.status == "failed" for row in rows))


def summary(rows: Sequence[Row], most: int = 20, private: bool = False) -> list[str]:
    """Return the counts by stage, and then at most `most` of each kind of item that needs attention."""
    lines = []
    for stage in dict.fromkeys(row.stage for row in rows):
        counts = Counter(row.status for row in rows if row.stage == stage)
        doubted = sum(bool(row.doubt) for row in rows if row.stage == stage)
        listed = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
        lines.append(f"{stage}: {listed}" + f" ({doubted} with a doubt)" * bool(doubted))
    notes: dict[str, list[str]] = {"planned": [], "skipped": [], "doubt": [], "failed": []}
    for row in rows:
        if row.status in notes:
            reason = (private and row.private_reason) or row.reason
            notes[row.status].append(f"  {row.status} {row.stage} {row.item}: {reason}")
    # A result repeats the doubts of its preprocessing, so only an item's last doubt is shown.
    doubts = {(row.group, row.item): row.doubt for row in rows if row.doubt}
    notes["doubt"] = list(dict.fromkeys(f"  doubt {item}: {doubt}" for (_, item), doubt in doubts.items()))
    for kind, all_notes in notes.items():
        lines += (shown := all_notes if kind == "planned" else all_notes[:most])
        if len(all_notes) > len(shown):
            lines.append(f"  and {len(all_notes) - len(shown)} more marked {kind}; see status.tsv")
    return lines
