"""The preprocessing stage: which scans to prepare, and their export as BIDS derivatives."""

from typing import Literal

from infra.errors import InputError
from infra.records import digest
from infra.storage import Location
from tasks.anatomy.prepared import PreparedExam
from tasks.anatomy.settings import PreprocessSettings
from tasks.cohort import pairing
from tasks.cohort.pairing import Pair
from tasks.cohort.scans import Cohort, Exam, Scan, files_of
from tasks.derivatives import Derivatives
from tasks.preprocess.worker import Export, Prepare, store_path
from tasks.report import methods
from tasks.runner import Item, Run, Stage

VERSION = 2
Wanted = Literal["full", "fast", "both"]


def _t2_scans(exam: Exam, wanted: Wanted) -> list[Scan]:
    """Empty for an exam that is meant for mapping."""
    full, fast = pairing.anatomy(exam, "T2w"), pairing.fast_scans(exam)
    scans = {"full": full, "fast": fast, "both": full + fast}[wanted]
    if scans or (pairing.moled_scans(exam) and not full + fast):
        return scans
    if full:
        raise InputError(f"{exam.name} has no acq-fast T2w; to under-sample its full T2w, give --retrospective")
    raise InputError(f"{exam.name} has no {'full ' * bool(fast)}T2w")


def _items(
    run: Run, cohort: Cohort, settings: PreprocessSettings, wanted: Wanted, allow_missing_t1: bool
) -> list[Item[Pair]]:
    items = []
    for exam in cohort.exams:
        with run.examining("preprocess", exam):
            if not (scans := _t2_scans(exam, wanted)):
                run.skip("preprocess", exam, "it has MOLED scans and no T2w")
            for name, files in pairing.by_stem(pairing.preferred(scans, settings.prefer)).items():
                with run.examining("preprocess", exam, name):
                    pair = pairing.pair(exam, pairing.only(files), settings.prefer, allow_missing_t1)
                    inputs = files_of(*pair.scans)
                    named = [(location.name, identity) for location, identity in inputs.items()]
                    key = digest(VERSION, named, _effective(settings))
                    items.append(Item(name, pair, key, inputs, exam.subject, exam.session))
    return items


def _effective(settings: PreprocessSettings) -> dict[str, object]:
    return settings.model_dump(mode="json", exclude={"prefer"}) | {"ratio": float(settings.ratio)}


def prepare(
    run: Run, cohort: Cohort, settings: PreprocessSettings, wanted: Wanted, allow_missing_t1: bool = False
) -> list[Item[PreparedExam]]:
    """Bring a cohort's scans into the work area, and return those that are there as items for the next stage."""
    run.describe(methods.preprocessing(settings))
    items = _items(run, cohort, settings, wanted, allow_missing_t1)
    records = run.work / f"records/preprocess-{digest(cohort.root.url, _effective(settings))[:8]}"
    with run.alone_in(run.work):  # Runs with different OUTs can share these stores.
        finished = run.execute(Stage("preprocess", Prepare(run.work, settings), "dask", run.work, records), items)
    return [
        Item(
            item.name,
            PreparedExam(item.name, item.key, item.job, run.work / store_path(item)),
            item.key,
            {},
            item.subject,
            item.session,
        )
        for item in items
        if item.name in finished
    ]


def preprocess(run: Run, cohort: Cohort, settings: PreprocessSettings, out: Location) -> None:
    derivatives = Derivatives(out, cohort.root)
    if items := prepare(run, cohort, settings, "full" if settings.recipe == "paper" else "both"):
        if not run.options.dry_run:
            derivatives.write_description()
        run.execute(Stage("export", Export(derivatives, settings), "dask", out, run.records_for("export", out)), items)
