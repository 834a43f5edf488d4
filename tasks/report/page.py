"""The report of all of OUT. It needs no network, and its pictures lie beside it and load as they come into view."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, FileSystemLoader

from infra.errors import InputError
from infra.storage import Location
from infra.tables import read_table
from infra.version import __version__
from tasks.quality import Judgement
from tasks.runner.overview import Finished
from tasks.runner.status import Row
from tasks.trainer.scratch import TABLE

_CURVE = (640, 180)
_FAILED = 1e6
"""The concern of a failed scan, which lists it before all others."""


@dataclass
class _Entry:
    """One scan, over all stages."""

    name: str
    failure: Row | None = None
    judgement: Judgement = field(default_factory=Judgement)
    pictures: list[str] = field(default_factory=list)

    @property
    def concern(self) -> float:
        """A doubt that no figure expresses still ranks above every scan that has none."""
        return _FAILED if self.failure else max(self.judgement.concern, float(bool(self.judgement.doubts)))


def _link(out: Location, location: Location) -> str:
    """Return a link that is relative within OUT, so that it survives a download."""
    return "./" + quote(location.url[len(out.url) + 1 :]) if out.holds(location) else location.uri


def _entries(out: Location, rows: Sequence[Row], finished: Sequence[Finished]) -> list[_Entry]:
    entries: dict[str, _Entry] = {}
    for row in reversed(rows):
        if row.subject and row.status == "failed":
            entries[row.item] = _Entry(row.item, row)
    for root, _, each in sorted(finished, key=lambda each: each.group != "export"):
        if each.subject:
            entry = entries.setdefault(each.item, _Entry(each.item))
            entry.judgement += each.judgement
            entry.pictures += [_link(out, root / each.picture)] if each.picture else []
    return sorted(entries.values(), key=lambda entry: (-entry.concern, entry.name))


def _curves(table: Location) -> list[dict[str, Any]]:
    """Return the SVG points of each phase of a training, on a scale of its own."""
    rows, charts = read_table(table), []
    for phase in dict.fromkeys(row["phase"] for row in rows):
        lines = {
            name: [(int(row["step"]), float(row[name])) for row in rows if row["phase"] == phase and row[name] != "n/a"]
            for name in ("loss", "validation_loss")
        }
        steps, losses = zip(*lines["loss"], *lines["validation_loss"], strict=True)
        top, span = max(*losses, 1e-12), max(1, max(steps) - min(steps))
        points = {
            name: " ".join(
                f"{(x - min(steps)) / span * _CURVE[0]:.0f},{(1 - y / top) * _CURVE[1]:.0f}" for x, y in line
            )
            for name, line in lines.items()
        }
        charts.append({"phase": phase, "top": top, "steps": (min(steps), max(steps)), "points": points})
    return charts


def _sections(out: Location, finished: Sequence[Finished]) -> Iterator[dict[str, Any]]:
    for location, title in (
        (root / path, title) for root, _, each in finished for path, title in each.exhibits.items()
    ):
        with suppress(InputError, KeyError, ValueError):  # Users may delete or edit these files.
            if location.name == TABLE:
                yield {"title": title, "curves": _curves(location)}
            elif location.name.endswith(".tsv"):
                yield {"title": title, "table": read_table(location)}
            elif location.identity():
                yield {"title": title, "picture": _link(out, location)}


def report_page(
    out: Location, rows: Sequence[Row], finished: Sequence[Finished], configuration: dict[str, Any]
) -> bytes:
    """Return the content of `report.html`. It shows each item's stored judgement, and makes none of its own."""
    entries = _entries(out, rows, finished)
    stages = dict.fromkeys(row.stage for row in rows)
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    page = templates.get_template("page.html").render(
        counts={stage: Counter(row.status for row in rows if row.stage == stage) for stage in stages},
        doubted=Counter(row.stage for row in rows if row.doubt),
        unfinished=[row for status in ("failed", "skipped") for row in rows if row.status == status],
        other_doubts=[row for row in rows if row.doubt and not row.subject],
        entries=entries,
        columns=list(dict.fromkeys(name for entry in entries for name in entry.judgement.figures)),
        sections=list(_sections(out, finished)),
        curve=_CURVE,
        methods=list(dict.fromkeys(each.completion.description for each in finished)),
        configuration=configuration,
        version=__version__,
        written=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
    )
    return page.encode(errors="backslashreplace")
