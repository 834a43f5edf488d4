"""The inference stage. The bundle decides whether it reconstructs or maps."""

import re
from dataclasses import replace
from typing import Any

from infra.errors import InputError
from infra.records import digest
from infra.storage import Location
from tasks.anatomy.prepared import PreparedExam
from tasks.bundle import Bundle
from tasks.cohort import pairing
from tasks.cohort.scans import Cohort, Scan, files_of
from tasks.derivatives import Derivatives
from tasks.infer.actors import MAP_SUFFIXES, Map, Reconstruct
from tasks.infer.settings import InferSettings
from tasks.preprocess.stage import prepare
from tasks.protocols.comparison import same_timing, suffix_of
from tasks.protocols.loading import load_protocol
from tasks.report import methods
from tasks.runner import Item, Run, Stage

VERSION = 1


def _recon_items(run: Run, cohort: Cohort, bundle: Bundle, settings: InferSettings) -> list[Item[PreparedExam]]:
    if bundle.preprocess.recipe == "paper" and not settings.retrospective:
        raise InputError(f"{bundle.location} follows the paper's recipe, which needs a full T2w; give --retrospective")
    preprocess = bundle.preprocess.model_copy(update={"prefer": settings.prefer})
    return prepare(run, cohort, preprocess, "full" if settings.retrospective else "fast", settings.allow_missing_t1)


def _moled_items(run: Run, cohort: Cohort, bundle: Bundle, settings: InferSettings) -> list[Item[dict[str, Scan]]]:
    protocol, items = bundle.protocol, []
    if settings.protocol and not same_timing(load_protocol(settings.protocol), protocol):
        raise InputError(
            f"{bundle.location} is for {protocol.name}, whose echo times are not those of {settings.protocol}"
        )
    suffix = suffix_of(protocol)
    for exam in cohort.exams:
        with run.examining("infer", exam):
            if not (scans := pairing.preferred(pairing.moled_scans(exam), settings.prefer)):
                run.skip("infer", exam, "it has no acq-moled scan")
            # Where an exam has both contrasts, the other one is for another model.
            for name, files in pairing.by_stem([s for s in scans if s.suffix == suffix] or scans).items():
                with run.examining("infer", exam, name):
                    parts = pairing.moled_parts(files)
                    inputs = files_of(*parts.values())
                    key = digest(list(inputs.values()), list(parts), bool(settings.protocol))
                    items.append(Item(name, parts, key, inputs, exam.subject, exam.session))
    return items


def _remove_results(out: Location, kinds: list[str]) -> None:
    result = re.compile(rf".*_desc-(recon|uncertainty)_({'|'.join(kinds)})\.(json|nii\.gz|jpg)")
    for path in filter(result.fullmatch, out.files(lambda folder: folder.startswith(("sub-", "figures")))):
        (out / path).delete()


def infer(run: Run, cohort: Cohort, bundle: Bundle, settings: InferSettings, out: Location) -> None:
    derivatives = Derivatives(out, cohort.root)
    kinds = ["T2w"] if bundle.task == "recon" else [MAP_SUFFIXES[name] for name in bundle.card["maps"]]
    foreign = [kind for kind, key in derivatives.models().items() if kind in kinds and key != bundle.key]
    if foreign and not settings.overwrite:
        raise InputError(
            f"{out} holds {' and '.join(foreign)} results of another model; give --overwrite, or another OUT"
        )

    items: list[Item[Any]]
    process: Reconstruct | Map
    if bundle.task == "recon":
        items, process = _recon_items(run, cohort, bundle, settings), Reconstruct(bundle, derivatives)
    else:
        items, process = _moled_items(run, cohort, bundle, settings), Map(bundle, derivatives, bool(settings.protocol))
    if not items:
        return
    run.describe(methods.model(bundle.card))
    if not run.options.dry_run:
        if foreign:
            _remove_results(out, foreign)
        derivatives.write_description(dict.fromkeys(kinds, bundle.key))
    stage: Stage[Any] = Stage("infer", process, "ray-gpu", out, run.records_for(f"infer-{'-'.join(kinds)}", out))
    items = [replace(item, key=digest(VERSION, item.key, bundle.key)) for item in items]
    run.execute(stage, items)
