"""The report of a run. It needs no network, and its pictures lie beside it and load as they come into view."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, FileSystemLoader

from infra.storage import Location
from infra.tables import read_table
from infra.version import __version__
from tasks.report.concerns import RULES, concern
from tasks.runner import Run
from tasks.status import Row

REPORT = "report.html"
_CURVE = (640, 180)


@dataclass
class _Entry:
    """One scan, over all stages."""

    name: str
    rows: list[Row] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)
    pictures: list[str] = field(default_factory=list)

    @property
    def failure(self) -> Row | None:
        return next((row for row in self.rows if row.status == "failed"), None)

    @property
    def concern(self) -> tuple[float, str]:
        return (1e6, f"{self.failure.stage}: {self.failure.reason}") if self.failure else concern(self.figures)


def _link(run: Run, location: Location) -> str:
    """Relative within OUT, so that it survives a download."""
    return "./" + quote(location.url[len(run.out.url) + 1 :]) if run.out.holds(location) else location.uri


def _entries(run: Run) -> list[_Entry]:
    entries: dict[str, _Entry] = {}
    for row in run.rows:
        if row.subject and row.status != "skipped":
            entries.setdefault(row.item, _Entry(row.item)).rows.append(row)
    for name, root, figures in run.figures:
        if entry := entries.get(name):
            entry.figures |= figures
            entry.pictures += [_link(run, root / figures["picture"])] if "picture" in figures else []
    return sorted(entries.values(), key=lambda entry: (-entry.concern[0], entry.name))


def _curves(table: Location) -> list[dict[str, Any]]:
    """Per phase, SVG points on a scale of its own."""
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


def write_report(run: Run, configuration: dict[str, Any]) -> None:
    entries = _entries(run)
    sections: list[dict[str, Any]] = []
    for location, title in run.exhibits.items():
        if location.name == "training.tsv":
            sections.append({"title": title, "curves": _curves(location)})
        elif location.name.endswith(".tsv"):
            sections.append({"title": title, "table": read_table(location)})
        else:
            sections.append({"title": title, "picture": _link(run, location)})
    stages = dict.fromkeys(row.stage for row in run.rows)
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    page = templates.get_template("page.html").render(
        counts={stage: Counter(row.status for row in run.rows if row.stage == stage) for stage in stages},
        unfinished=[row for status in ("failed", "skipped") for row in run.rows if row.status == status],
        entries=entries,
        columns=[name for name in RULES if any(name in entry.figures for entry in entries)],
        sections=sections,
        curve=_CURVE,
        methods=run.methods,
        configuration=configuration,
        version=__version__,
        written=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
    )
    (run.out / REPORT).write(page.encode(errors="backslashreplace"))
