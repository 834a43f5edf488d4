"""The preprocessing stage. It fills the work area, where an exam is known by its content and its settings alone."""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from infra.records import digest
from infra.storage import Location
from tasks.anatomy.requests import Preparation
from tasks.anatomy.settings import VERSION
from tasks.runner.contents import UNREADABLE, place_of
from tasks.runner.items import Item, Product, Stage
from tasks.runner.planning import Plan
from tasks.runner.run import Run

GROUP = "preprocess"


def _store(item: Item[Preparation]) -> str:
    return f"{GROUP}/{item.name}.zarr"


def _prepare(item: Item[Preparation]) -> Product:
    from infra.arrays import group_files

    description, arrays = item.job.carry_out()
    files = group_files(_store(item), arrays, description.model_dump(mode="json"))
    # Of the stores that were made from one file with the same settings, `clean` keeps the latest.
    facts = {
        "source": digest(place_of(item.job.pair.t2.location), item.settings, bool(item.job.full)),
        "time": time.time(),
    }
    return Product(files, description.figures.judge(item.job.pair.t2.location), facts)


def _keyed(run: Run, need: Item[Preparation]) -> Item[Preparation]:
    """With its key in its name, a store that another run is reading is never written over."""
    # A rehearsal reads no scan for the sake of a cache. An exam that it does not know is simply planned.
    content = run.contents.fingerprints(need.inputs) if not run.rehearsing or run.contents.knows(need.inputs) else None
    if content and UNREADABLE in content:  # Should a worker manage to read it, its store must serve no other exam.
        content = [str(time.time_ns())]
    key = digest(VERSION, need.settings, content, [(scan.suffix, scan.implied) for scan in need.scans])
    return replace(need, name=f"{need.name}-{key}", doubts=())


def preprocess(run: Run, plan: Plan[Any]) -> Mapping[int, Location]:
    """Bring the exams that a plan needs into the work area, and return their places by the `id` of their items."""
    if not run.rehearsing:
        run.contents.learn({file: identity for need in plan.needs for file, identity in need.inputs.items()})
    keyed = {id(need): _keyed(run, need) for need in plan.needs}
    items = {item.name: item for item in keyed.values()}
    stage = Stage("preprocess", GROUP, _prepare, "dask", run.work, list(items.values()))
    first_row = len(run.rows)
    finished = run.complete_shared(stage)
    cohort = plan.stage.selection.name if plan.stage.selection else ""
    run.rows[first_row:] = [
        replace(row, item=row.item.rpartition("-")[0], group=plan.stage.group, cohort=cohort)
        for row in run.rows[first_row:]
    ]
    run.coverage.subjects |= {(plan.stage.group, item.subject) for item in items.values()}
    return {need: run.work / _store(item) for need, item in keyed.items() if run.rehearsing or item.name in finished}
