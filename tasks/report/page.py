"""The report of all of OUT. It needs no network, and it loads a scan's pictures only when that scan is opened."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, FileSystemLoader

from infra.errors import InputError
from infra.storage import Location
from infra.tables import read_table
from infra.version import __version__
from tasks.quality import Legend
from tasks.report import words
from tasks.report.charts import cohort_plot, loss_charts
from tasks.report.scans import STATES, ScanEntry, scan_entries, viewer_data
from tasks.runner.overview import Finished
from tasks.runner.status import Row
from tasks.trainer.scratch import TABLE

MOST_ROWS = 20
"""A longer table is shown up to here, with a link to its file."""
_ORDER_OF_METHODS = ("export", "simulate", "train", "cross", "infer", "regions", "evaluate")


def _link(out: Location, location: Location) -> str:
    """Return a link that is relative within OUT, so that it survives a download."""
    return "./" + quote(location.url[len(out.url) + 1 :]) if out.holds(location) else location.uri


def _exhibits(finished: Sequence[Finished], link: Callable[[Location], str]) -> Iterator[dict[str, Any]]:
    """Yield the tables, loss curves and pictures that stages want shown. Of two equal tables, only the first is."""
    tables = []
    for location, title in (
        (root / path, title) for root, _, each in finished for path, title in each.exhibits.items()
    ):
        with suppress(InputError, KeyError, ValueError):  # Users may delete or edit these files.
            if location.name == TABLE:
                yield {"title": title, "curves": loss_charts(read_table(location))}
            elif not location.name.endswith(".tsv"):
                yield from [{"title": title, "picture": link(location)}] if location.identity() else []
            elif (table := read_table(location)) and table not in tables:
                tables.append(table)
                yield {"title": title, "table": table[:MOST_ROWS], "rows": len(table), "file": link(location)}


def _cohort_plots(entries: Sequence[ScanEntry]) -> list[dict[str, Any]]:
    values: dict[str, list[tuple[str, float]]] = defaultdict(list)
    legends: dict[str, Legend] = {}
    for entry in entries:
        legends |= entry.judgement.legends
        for name, value in entry.judgement.figures.items():
            values[name] += [(entry.name, value)] * math.isfinite(value)
    plots = [cohort_plot(name, legends.get(name), own) for name, own in values.items() if len(own) > 1]
    return sorted(plots, key=lambda plot: not any(is_past for *_, is_past in plot["marks"]))


def _methods(finished: Sequence[Finished]) -> list[str]:
    def place(each: Finished) -> int:
        kind = each.completion.stage.partition("-")[0]
        return _ORDER_OF_METHODS.index(kind) if kind in _ORDER_OF_METHODS else len(_ORDER_OF_METHODS)

    return words.each_sentence_once(each.completion.description for each in sorted(finished, key=place))


def report_page(
    out: Location, rows: Sequence[Row], finished: Sequence[Finished], configuration: dict[str, Any]
) -> bytes:
    """Return the content of `report.html`. It shows each item's stored judgement, and makes none of its own."""
    entries, link = scan_entries(rows, finished), partial(_link, out)
    by_stage: dict[str, Counter[str]] = defaultdict(Counter)
    for row in rows:
        by_stage[row.stage].update([row.status, *["doubt"] * bool(row.doubt)])
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    templates.globals["words"] = words
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    page = templates.get_template("page.html").render(
        totals=dict.fromkeys(STATES, 0) | Counter(entry.state for entry in entries),
        subjects=len({entry.subject for entry in entries}),
        by_stage=by_stage,
        others=[row for row in rows if not row.subject and (row.doubt or row.status in ("failed", "skipped"))],
        entries=entries,
        figures=list(dict.fromkeys(name for entry in entries for name in entry.judgement.figures)),
        data=viewer_data(entries, link),
        plots=_cohort_plots(entries),
        exhibits=list(_exhibits(finished, link)),
        methods=_methods(finished),
        configuration=configuration,
        version=__version__,
        written=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
    )
    return page.encode(errors="backslashreplace")
