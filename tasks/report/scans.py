"""Each scan over all stages, as the report lists it. Its state is the stored one."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from infra.storage import Location
from tasks.quality import Judgement
from tasks.report.words import title_of, unit_of
from tasks.runner.items import Completion
from tasks.runner.overview import Finished
from tasks.runner.status import Row

STATES = ("failed", "doubt", "done", "skipped")
_STAGES = {"export": "Preprocessing", "infer": "Result", "regions": "Regions", "evaluate": "Scores"}


@dataclass
class ScanEntry:
    name: str
    subject: str
    unfinished: list[Row] = field(default_factory=list)
    results: list[tuple[Location, Completion]] = field(default_factory=list)
    judgement: Judgement = field(default_factory=Judgement)
    trained_on: bool = False
    """Whether a model that was scored on it had been trained on its subject."""

    @property
    def state(self) -> str:
        if any(row.status == "failed" for row in self.unfinished):
            return "failed"
        return "doubt" if self.judgement.doubts else "done" if self.results else "skipped"

    @property
    def remarks(self) -> list[tuple[str, str]]:
        """Every failure, doubt and reason for skipping, each with its kind."""
        failed, skipped = (
            [(kind, f"{kind.title()} in {row.stage}: {row.reason}") for row in self.unfinished if row.status == kind]
            for kind in ("failed", "skipped")
        )
        return [*failed, *(("doubt", doubt) for doubt in self.judgement.doubts), *skipped]


def _trained_on(completion: Completion) -> bool:
    return any(row.get("trained_on") for row in completion.facts.get("rows", ()))


def scan_entries(rows: Sequence[Row], finished: Sequence[Finished]) -> list[ScanEntry]:
    """Return the scans that failed, then those with a doubt, and then the rest, each by falling concern."""
    entries: dict[str, ScanEntry] = {}
    seen = {each.subject for *_, each in finished if _trained_on(each)}
    order = {stage: number for number, stage in enumerate(_STAGES)}
    for root, _, each in sorted(finished, key=lambda each: order.get(each.completion.stage, len(order))):
        if each.subject:
            entry = entries.setdefault(each.item, ScanEntry(each.item, each.subject, trained_on=each.subject in seen))
            entry.results.append((root, each))
            entry.judgement += each.judgement
    # A stage skips an exam that has no scan for it. That is told with a scan of the exam, and is none of its own.
    of_exam = {re.sub(r"_(?!ses-).*", "", name): entry for name, entry in entries.items()}
    for row in rows:
        if row.subject and row.status in ("failed", "skipped"):
            known = entries.get(row.item) or (of_exam.get(row.item) if row.status == "skipped" else None)
            (known or entries.setdefault(row.item, ScanEntry(row.item, row.subject))).unfinished.append(row)
    return sorted(entries.values(), key=lambda each: (STATES.index(each.state), -each.judgement.concern, each.name))


def viewer_data(entries: Sequence[ScanEntry], link: Callable[[Location], str]) -> dict[str, Any]:
    """Return what the page's script needs. Texts that many scans share are listed once, and referred to by number."""
    shared: dict[str, int] = {}

    def number_of(value: object) -> int:
        return shared.setdefault(json.dumps(value), len(shared))

    def result(root: Location, completion: Completion) -> dict[str, Any]:
        judgement, layout = completion.judgement, completion.layout
        legends = {name: judgement.legends.get(name) for name in judgement.figures}
        described = [
            {"name": name, "title": title_of(name), "unit": unit_of(name)} | (each.model_dump() if each else {})
            for name, each in legends.items()
        ]
        return {
            "title": _STAGES.get(completion.stage, completion.stage),
            "model": completion.model,
            "picture": completion.picture and link(root / completion.picture),
            "layout": layout | {"layers": number_of(layout["layers"])} if layout else None,
            "legends": number_of(described),
            "values": [float(f"{value:.4g}") for value in judgement.figures.values()],
            "past": [name for name, each in legends.items() if each and each.is_past(judgement.figures[name])],
        }

    scans = [
        {"name": each.name, "subject": each.subject, "concern": round(each.judgement.concern, 3)}
        | {"results": [result(*pair) for pair in each.results]}
        for each in entries
    ]
    return {"scans": scans, "shared": [json.loads(text) for text in shared]}
