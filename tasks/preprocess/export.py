"""The stage of `quickmri preprocess`: prepared exams as BIDS derivatives."""

from dataclasses import replace
from functools import partial
from typing import Any

from infra.storage import Location
from tasks.anatomy.requests import Preparation, after_preparing, preparations
from tasks.anatomy.settings import PreprocessSettings
from tasks.anatomy.wording import describe_preprocessing
from tasks.derivatives import ResultImage, derivative_product, expected_files
from tasks.runner.items import Item, Product, Selection, Stage

ENDINGS = ("desc-preproc_T1w", "desc-preproc_T2w", "desc-brain_mask")
PICTURE = "desc-preproc"


def _export(link: str, item: Item[Preparation]) -> Product:
    from tasks.anatomy.prepared import ArrayName, PreparedExam
    from tasks.pictures.exam import exam_sheet

    assert item.prepared[0]
    exam, pair = PreparedExam.open(item.prepared[0]), item.job.pair
    common = {
        "SkullStripped": exam.stripped,
        "Settings": item.job.settings.model_dump(mode="json"),
        "Quality": exam.figures.for_sidecar(),
    }
    sampled = common | exam.description.acquisition.for_sidecar()
    arrays: tuple[ArrayName, ...] = ("t1", "fast" if pair.is_fast else "t2", "mask")
    sidecars: tuple[dict[str, Any], ...] = common, sampled if pair.is_fast else common, {"Type": "Brain"}
    images = {
        ending: ResultImage(exam.image(exam.read(name)), sidecar)
        for ending, name, sidecar in zip(ENDINGS, arrays, sidecars, strict=True)
    }
    product = derivative_product(
        item, link, images, exam.figures.judge(pair.t2.location), (PICTURE, exam_sheet(exam, {}))
    )
    return replace(product, description=describe_preprocessing(exam))


def export_stage(
    selection: Selection, settings: PreprocessSettings, out: Location, overwrite: bool
) -> Stage[Preparation]:
    wanted = preparations(selection.cohort.exams, settings, "full" if settings.recipe == "paper" else "both")
    entries = [
        replace(entry, outputs=expected_files(entry, ENDINGS, PICTURE)) if isinstance(entry, Item) else entry
        for entry in after_preparing(wanted)
    ]
    return Stage(
        "export",
        "export",
        partial(_export, selection.link),
        "dask",
        out,
        entries,
        what="preprocessed images",
        selection=selection,
        overwrite=overwrite,
        renew=overwrite,
    )
