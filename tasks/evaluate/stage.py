"""The evaluation stages. Each model's scores have records of their own, and the tables are made from all of them."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from infra.records import digest
from infra.storage import Location
from infra.tables import table_bytes
from tasks.methods.bundle import Bundle
from tasks.methods.method import ScoreRows, describe_exams, opened
from tasks.methods.options import EvaluateSettings
from tasks.methods.registry import method_named
from tasks.runner.items import Item, Product, Selection, Stage
from tasks.runner.planning import completions
from tasks.runner.run import Run


def _score(bundle: Bundle[Any], labels: Mapping[str, Any], item: Item[Any]) -> Product:
    scores, (picture,) = bundle.method.score(bundle, item.job, exams := opened(item.prepared)), item.outputs
    return Product(
        {picture: scores.picture},
        scores.judgement + bundle.judgement,
        {"rows": [row | dict(labels) for row in scores.rows]},
        picture=picture,
        exhibits={} if item.subject or "fold" in labels else {picture: f"Test cases of {labels['model']}"},
        optional=[picture],
        description=describe_exams(exams),
    )


def scoring_stage(
    bundle: Bundle[Any],
    data: Any,
    selection: Selection | None,
    settings: EvaluateSettings,
    out: Location,
    labels: Mapping[str, Any] | None = None,
) -> Stage[Any]:
    """Return the stage that scores one model. A fold's `labels` name its cross-validation in place of the model."""
    cases = bundle.method.test_cases(data, bundle, settings)
    # The same model at another sampling gives other scores, which stand beside the first ones.
    key = digest(bundle.key, sorted({case.settings for case in cases if isinstance(case, Item)}))[:8]
    entries = [
        replace(case, outputs=[f"figures/{case.name}_{key}_scores.jpg"], state=digest(case.state, labels))
        if isinstance(case, Item)
        else case
        for case in cases
    ]
    return Stage(
        "evaluate",
        f"scores-{bundle.card.task}-{key}",
        partial(_score, bundle, labels or {"model": bundle.label}),
        "ray-gpu",
        out,
        entries,
        what=f"scores of {bundle.label}",
        selection=selection,
        model=bundle.key,
        overwrite=settings.overwrite,
        renew=settings.overwrite,
        description=bundle.description + " Scores are cross-validated by subject." * bool(labels),
    )


def _tabulate(method: str, item: Item[ScoreRows]) -> Product:
    tables, titles = method_named(method).tables(item.job), method_named(method).table_titles
    files = {
        name: table_bytes(list(dict.fromkeys(column for row in rows for column in row)), rows)
        for name, rows in tables.items()
        if rows
    }
    return Product(files, exhibits={name: title for name, title in titles.items() if name in files})


def tables_stage(run: Run, method: str, out: Location) -> Stage[ScoreRows]:
    """Return the stage that tabulates every score of a method in `out`, whichever run made it."""
    scored = completions(run.folder(out), lambda group: group.startswith(f"scores-{method}-"))
    rows = [row for _, each in sorted(scored.items()) for row in each.facts["rows"]]
    rows.sort(key=lambda row: (row["model"], row.get("variant", 0), row.get("fold", "")))
    item = Item(method, rows, state=digest(rows), outputs=list(method_named(method).table_titles))
    return Stage("tables", "tables", partial(_tabulate, method), "inline", out, [item])
