"""Finding the exams of a cohort, in any of the supported layouts. No image is opened."""

import time
from collections import defaultdict
from collections.abc import Sequence

from infra.errors import InputError
from infra.storage import Location, locate
from infra.storage.location import FolderFilter
from tasks.cohort.bids import bids_exams
from tasks.cohort.ixi import ixi_exams
from tasks.cohort.manifest import manifest_exams
from tasks.cohort.scans import Cohort, Exam, files_of

MAX_DEPTH = 5
"""A folder that is not BIDS is searched this many levels deep, for IXI's files or for DICOM."""


def _refuse_dicom(root: Location, files: dict[str, str]) -> None:
    likely = sorted(
        (path for path in files if files[path]), key=lambda path: not path.lower().endswith((".dcm", ".ima"))
    )
    for path in likely[:20]:
        if path.lower().endswith((".dcm", ".ima")) or (root / path).read(132)[128:] == b"DICM":
            raise InputError(f"{root} holds DICOM; `quickmri import DICOM_FOLDER COHORT` converts it, with dcm2niix")


def _is_searched(folder: str) -> bool:
    name = folder.rpartition("/")[2]
    return folder.count("/") < MAX_DEPTH and not name.startswith(".") and name != "lost+found"


def _folder_exams(root: Location) -> list[Exam]:
    exams = bids_exams(root)
    if any(exam.scans or exam.passed_over or exam.problem for exam in exams):
        return exams
    unreadable: list[str] = []
    files = root.files(_is_searched, unreadable.append)
    if exams := ixi_exams(root, files, unreadable):
        return exams
    if unreadable:
        raise InputError(f"the folder {root / unreadable[0]} cannot be read; check its permissions")
    if not files:
        raise InputError(f"no such cohort: {root} does not exist or is empty")
    _refuse_dicom(root, files)
    raise InputError(f"{root} holds no sub-*/[ses-*/]anat/*.nii[.gz]; give a BIDS folder or a CSV or TSV manifest")


def _cohort(place: str) -> Cohort:
    root = locate(place)
    if not root.identity():
        exams = _folder_exams(root)
    elif root.name.lower().endswith((".csv", ".tsv", ".txt")):
        root, exams = root.parent, manifest_exams(root)
    else:
        raise InputError(f"{root} is a file; a cohort is a BIDS folder or a CSV or TSV manifest")
    if not exams:
        raise InputError(f"{place} lists no subject")
    return Cohort(root, sorted(exams, key=lambda exam: exam.name))


def discover_all(places: Sequence[str], participants: Sequence[str] = ()) -> list[Cohort]:
    """List the exams of several cohorts. If participants are given, each has to be in one of the cohorts."""
    cohorts = [_cohort(place) for place in dict.fromkeys(places)]
    if not (wanted := {label.removeprefix("sub-") for label in participants}):
        return cohorts
    if missing := wanted - {exam.subject for cohort in cohorts for exam in cohort.exams}:
        raise InputError(f"no subject {', '.join(sorted(missing))} in {', '.join(places)}")
    return [Cohort(cohort.root, [exam for exam in cohort.exams if exam.subject in wanted]) for cohort in cohorts]


def discover(place: str, participants: Sequence[str] = ()) -> Cohort:
    """List the exams of a BIDS folder, a manifest or a folder of IXI files, in the order of their names."""
    return discover_all([place], participants)[0]


def arriving(cohort: Cohort, minutes: float) -> set[str]:
    """Return the subjects with a recent file, either under their BIDS folder or named by their manifest row.

    A file server's clock may run ahead of ours, so a date up to `minutes` in the future is recent too. A later date
    is simply wrong, and waiting would not help.
    """
    owners: dict[Location, set[str]] = defaultdict(set)
    for exam in cohort.exams:
        owners[cohort.root / f"sub-{exam.subject}"].add(exam.subject)
        for location in files_of(*exam.scans):
            owners[location].add(exam.subject)
    now = time.time()

    def recent(folder: Location, enter: FolderFilter) -> list[str]:
        return [path for path, written in folder.modification_times(enter).items() if abs(now - written) < 60 * minutes]

    subjects: set[str] = set()
    for path in recent(cohort.root, lambda folder: folder.startswith("sub-")):
        subjects |= owners.get(cohort.root / path.partition("/")[0], set())
    for folder in {each.parent for each in owners if not each.url.startswith(f"{cohort.root.url}/sub-")}:
        for path in recent(folder, lambda _: False):
            subjects |= owners.get(folder / path, set())
    return subjects
