"""The results in OUT as DICOM series. The files name their patients, so they go to a folder of their own."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from urllib.parse import unquote

import numpy as np

from infra.dicom.series import Series, read_folder
from infra.errors import InputError, reason
from infra.fingerprints import file_fingerprint
from infra.nifti import read_image
from infra.ownership import OwnedFolder
from infra.storage import Location, locate
from tasks.cohort.discovery import discover
from tasks.cohort.scans import Scan
from tasks.cohort.volumes import Volume
from tasks.derivatives import linked_cohorts, main_results
from tasks.export.derived import KINDS, ResultVolume, derived_files
from tasks.export.settings import DicomExportSettings
from tasks.export.sources import Evidence, source_of
from tasks.runner.items import Completion
from tasks.runner.locks import Locks


@lru_cache(4)
def _scans_of(cohort: str | None) -> dict[str, Scan]:
    try:
        return {scan.public_name: scan for exam in discover(cohort).exams for scan in exam.scans} if cohort else {}
    except InputError:
        return {}


def _read_scan(cohort: str | None, name: str, fingerprint: str) -> Volume:
    """Read the magnitude of a result's scan from its cohort, provided that it is still the same."""
    scan = _scans_of(cohort).get(name)
    if not (scan and scan.location.identity()) or (fingerprint and file_fingerprint(scan.location) != fingerprint):
        raise InputError(
            f"--source cannot be shown to hold its scan, since {name} is missing or has changed; "
            "give the cohort that it was made from as --cohort"
        )
    voxels, header = read_image(scan.location)
    return Volume(np.abs(voxels.reshape(*voxels.shape[:3], -1)[..., 0]), header.affine)


def _evidence(out: Location, completion: Completion, sources: Sequence[str], cohort: str | None) -> Evidence:
    """A sidecar's `Sources` are in the order of the record's fingerprints, of which masks have none."""
    images = [source for source in sources if "_mask" not in source]
    index, source = next((n, each) for n, each in enumerate(images) if "_T1w" not in each and "part-phase" not in each)
    fingerprint = completion.scans[index] if len(completion.scans) == len(images) else ""
    link, _, name = source.removeprefix("bids:").rpartition(":")
    return Evidence(
        fingerprint, partial(_read_scan, cohort or linked_cohorts(out).get(link), unquote(name), fingerprint)
    )


def _series_of_item(
    out: OwnedFolder, name: str, all_series: Sequence[Series], cohort: str | None
) -> Iterator[tuple[str, dict[str, bytes], str]]:
    """Yield the folder, the files and a remark for each result of one scan."""
    completion, source = Completion.model_validate(out.records[name].details), None
    if not out.is_intact(name, completion.optional):
        raise InputError("its files are missing or were changed; run infer again")
    for suffix, stem in main_results(out.records[name]).items():
        if suffix not in KINDS:
            continue
        (voxels, header), sidecar = read_image(out.root / f"{stem}.nii.gz"), (out.root / f"{stem}.json").read_json()
        if not header.oriented:
            raise InputError("its scan has no orientation, so it did not come from DICOM")
        result = ResultVolume(suffix, Volume(voxels, header.affine), sidecar, completion.model)
        source = source or source_of(
            result.volume, _evidence(out.root, completion, sidecar["Sources"], cohort), all_series
        )
        remark = f"from {source.name}" + ", with a doubt" * bool(sidecar.get("Doubts"))
        yield stem.replace("/anat/", "/"), derived_files(result, source), remark


def _require_apart(folder: Location, out: Location, settings: DicomExportSettings) -> None:
    cohorts = [*linked_cohorts(out).values(), *filter(None, [settings.cohort])]
    for pseudonymous in (out, *map(locate, cohorts)):
        if pseudonymous.resolved().holds(folder.resolved()):
            raise InputError(f"the DICOM files will name their patients, so they must not go into {pseudonymous}")


def export_dicom(out: OwnedFolder, folder: Location, settings: DicomExportSettings, say: Callable[[str], None]) -> int:
    """Write each result as a series, and return the exit code: 1 if some were refused, and 2 if all were."""
    wanted = {label.removeprefix("sub-") for label in settings.participant_label}
    subjects = {
        name: each.details["subject"] for name, each in out.records.items() if main_results(each) and each.details
    }
    if (missing := sorted(wanted - set(subjects.values()))) or not subjects:
        raise InputError(f"{out.root} holds no result of infer" + f" for {', '.join(missing)}" * bool(missing))
    _require_apart(folder, out.root, settings)
    folder.require_writable()
    all_series, counts = read_folder(locate(settings.source)).series, Counter[str]()
    with Locks(say) as locks:
        for name in (name for name, subject in subjects.items() if not wanted or subject in wanted):
            try:
                for path, files, remark in _series_of_item(out, name, all_series, settings.cohort):
                    locks.keep(folder)
                    OwnedFolder(folder).store(
                        f"export/{path}", {f"{path}/{file}": each for file, each in files.items()}
                    )
                    counts["written"] += 1
                    say(f"{path}: {len(files)} files, {remark}")
            except InputError as error:
                counts["refused"] += 1
                say(f"FAILED {name.rpartition('/')[2]}: {reason(error)}")
    say(f"{counts['written']} series written to {folder}, and {counts['refused']} result(s) refused")
    return int(bool(counts["refused"])) if counts["written"] else 2
