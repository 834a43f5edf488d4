"""The inference stage. The bundle's method says which scans it takes and what it makes of them."""

from dataclasses import replace
from functools import partial
from typing import Any

from infra.storage import Location
from tasks.derivatives import derivative_product, expected_files
from tasks.methods.bundle import Bundle
from tasks.methods.method import describe_exams, opened
from tasks.methods.options import InferSettings
from tasks.methods.results import apply_model
from tasks.runner import format_1_keys
from tasks.runner.items import Item, Product, Selection, Stage

_MAIN_RESULT = "desc-recon_"


def result_kinds(bundle: Bundle[Any]) -> list[str]:
    """Return the BIDS suffixes of a model's results. An OUT holds one model's results of each kind."""
    endings = bundle.method.result_endings(bundle.card)
    return [ending.removeprefix(_MAIN_RESULT) for ending in endings if ending.startswith(_MAIN_RESULT)]


def _infer(bundle: Bundle[Any], link: str, item: Item[Any]) -> Product:
    result = apply_model(bundle, item.job, exams := opened(item.prepared))
    product = derivative_product(
        item, link, result.images, result.judgement, (next(iter(result.images)), result.draw())
    )
    return replace(product, description=describe_exams(exams))


def infer_stage(selection: Selection, bundle: Bundle[Any], settings: InferSettings, out: Location) -> Stage[Any]:
    kinds, endings = result_kinds(bundle), bundle.method.result_endings(bundle.card)
    entries = [
        replace(
            entry,
            outputs=expected_files(entry, endings, endings[0]),
            format_1_key=format_1_keys.result(entry.format_1_key, bundle.key),
        )
        if isinstance(entry, Item)
        else entry
        for entry in bundle.method.find_scans(selection.cohort.exams, bundle, settings)
    ]
    return Stage(
        "infer",
        "-".join(["infer", *kinds]),
        partial(_infer, bundle, selection.link),
        "ray-gpu",
        out,
        entries,
        what=f"{' and '.join(kinds)} results",
        selection=selection,
        model=bundle.key,
        exclusive_of=lambda group: group.startswith("infer-") and not set(group.split("-")).isdisjoint(kinds),
        overwrite=settings.overwrite,
        renew=settings.overwrite,
        description=bundle.description,
    )
