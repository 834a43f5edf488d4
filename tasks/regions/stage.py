"""The regions stages: one measures each scan's maps in OUT, and the other joins all measurements in one table."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from infra.errors import InputError
from infra.ownership import OwnedFolder
from infra.records import Record, digest
from infra.storage import Location, locate
from infra.tables import table_bytes
from tasks.cohort import pairing
from tasks.cohort.scans import Exam, Scan
from tasks.derivatives import expected_files, main_results
from tasks.regions.jobs import REGIONS, LabelFiles, RegionJob
from tasks.regions.settings import RegionSettings
from tasks.runner.items import Item, Product, Rejection, Selection, Stage
from tasks.runner.listing import item_per_scan
from tasks.runner.planning import completions
from tasks.runner.run import Run

STAGE = "regions"
TABLE = "regions.tsv"
COLUMNS = (
    *("subject", "session", "map", "region", "voxels", "median", "spread", "uncertainty"),
    *("unit", "left_out", "label", "source", "scan", "doubt"),
)
NO_MAPS = "OUT holds no current map of it; run infer first"
_TIMES = ("T2map", "T2starmap")


def _map_records(out: OwnedFolder) -> dict[str, list[str]]:
    """Return, by scan, the names of the finished records that list a relaxation map. Two models may each give one."""
    found: dict[str, list[str]] = {}
    for name, record in out.records.items():
        if record.details and not record.pending and main_results(record).keys() & _TIMES:
            found.setdefault(record.details["item"], []).append(name)
    return found


def _results(records: list[Record], name: str) -> dict[str, str]:
    """Return the paths of a scan's images and sidecars, by what follows the scan's name in them."""
    paths = [path for record in records for path in record.outputs if path.endswith((".nii.gz", ".json"))]
    return {path.rpartition(f"/{name}_")[2]: path for path in paths}


def _maps_state(records: list[Record]) -> str:
    return digest(
        [
            each.fingerprint
            for record in records
            for path, each in sorted(record.outputs.items())
            if path.endswith(".nii.gz")
        ]
    )


def _label_files(image: Location, *further_tables: Location) -> tuple[LabelFiles, dict[Location, str]]:
    """Return a label image with the first table of names that exists, and that table's identity."""
    beside = image.parent / f"{image.name.removesuffix('.gz').removesuffix('.nii')}.tsv"
    found = next(({table: identity} for table in (beside, *further_tables) if (identity := table.identity())), {})
    return LabelFiles(image, next(iter(found), None)), found


def _identified(*files: Location | None) -> dict[Location, str]:
    identities = {file: file.identity() or "" for file in files if file}
    if missing := [file for file, identity in identities.items() if not identity]:
        raise InputError(f"{missing[0]}: no such file")
    return identities


def _measure(link: str, item: Item[RegionJob]) -> Product:
    from tasks.regions.measuring import measure  # It loads torch, which planning must not wait for.

    return measure(link, item)


def regions_stage(run: Run, selection: Selection, settings: RegionSettings) -> Stage[RegionJob]:
    out = run.folder(run.out)
    mapped, template = _map_records(out), locate(settings.atlas_template) if settings.atlas_template else None
    out.look_up(path for names in mapped.values() for name in names for path in out.records[name].outputs)
    atlas, atlas_table = _label_files(locate(settings.atlas)) if settings.atlas else (None, {})
    atlas_images = _identified(atlas.image, template) if atlas else {}
    choice, atlas_files = digest(run.contents.fingerprints(atlas_images)), atlas_images | atlas_table
    atlas_state = digest(list(atlas_files.values()))

    def make(exam: Exam, name: str, parts: list[Scan]) -> Item[RegionJob]:
        now = (
            set(run.contents.fingerprints({scan.location: scan.identity for scan in parts}))
            if name in mapped
            else set()
        )
        current = [each for each in mapped.get(name, []) if out.is_intact(each, out.records[each].details["optional"])]
        if not (records := [out.records[each] for each in current if set(out.records[each].details["scans"]) <= now]):
            raise InputError(NO_MAPS)
        t1 = pairing.partner(parts[0], pairing.anatomy(exam, "T1w"), settings.prefer)
        if atlas and not t1:
            raise exam.missing("an atlas needs the subject's T1w, and there is none")
        drawn = [
            scan
            for scan in exam.scans
            if scan.suffix == "dseg" and scan.entities.get("space", "orig") in ("orig", "T1w")
        ]
        dseg = None if atlas else pairing.partner(parts[0], drawn, settings.prefer)
        own, own_table = _label_files(dseg.location, selection.cohort.root / "dseg.tsv") if dseg else (None, {})
        results = {ending: run.out / path for ending, path in _results(records, name).items()}
        suffixes = [suffix for record in records for suffix in main_results(record)]
        suffixes.sort(key=lambda suffix: (suffix not in _TIMES, suffix))
        job = RegionJob(
            results, suffixes, _maps_state(records), t1.location if t1 else None, own, atlas, template, atlas_state
        )
        item = Item(name, job, subject=exam.subject, session=exam.session)
        image, sidecar, picture = expected_files(item, [REGIONS], REGIONS)
        return Item(
            name,
            job,
            scans=[*parts, *filter(None, [t1])],
            files=atlas_files | own_table | ({dseg.location: dseg.identity} if dseg else {}),
            settings=choice,
            state=job.maps_state,
            outputs=[image, sidecar, picture, sidecar.removesuffix(".json") + ".tsv"],
        )

    entries = [
        Rejection(STAGE, entry.exam, entry.name, NO_MAPS, "skipped")
        if isinstance(entry, Rejection) and entry.reason == NO_MAPS
        else entry
        for entry in item_per_scan(STAGE, selection.cohort.exams, pairing.moled_scans, make, "no MOLED scan")
    ]
    return Stage(
        STAGE,
        STAGE,
        partial(_measure, selection.link),
        "dask",
        run.out,
        entries,
        what="regional values",
        selection=selection,
        overwrite=settings.overwrite,
    )


def _tabulate(item: Item[list[Mapping[str, Any]]]) -> Product:
    return Product({TABLE: table_bytes(COLUMNS, item.job)})


def table_stage(run: Run) -> Stage[list[Mapping[str, Any]]] | None:
    """Return the stage that joins each measurement whose maps are still in OUT, or None if there never was one."""
    out = run.folder(run.out)
    mapped, rows = _map_records(out), []
    for _, each in sorted(completions(out, STAGE.__eq__).items()):
        records = [out.records[name] for name in mapped.get(each.item, [])]
        if each.facts["maps"] == _maps_state(records):
            doubts = [doubt for record in records for doubt in record.details["judgement"]["doubts"]]
            doubt = "; ".join(dict.fromkeys(doubts + each.judgement.doubts))
            labels = {"subject": each.subject, "session": each.session, "scan": each.item, "doubt": doubt}
            rows += [labels | row for row in each.facts["rows"]]
    item: Item[list[Mapping[str, Any]]] = Item(STAGE, list(rows), state=digest(rows), outputs=[TABLE])
    stage = Stage("tables", "tables", _tabulate, "inline", run.out, [item])
    return stage if rows or stage.record_name(STAGE) in out.records else None
