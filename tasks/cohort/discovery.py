"""From COHORT, in any supported layout, to exams."""

import re
import time
from collections import defaultdict
from collections.abc import Sequence

from infra.errors import InputError
from infra.storage import Location, locate
from tasks.cohort.bids import bids_exams
from tasks.cohort.manifest import manifest_exams
from tasks.cohort.scans import Cohort, Exam, Scan, files_of

_IXI_NAME = re.compile(r"(?:.*/)?(IXI\d+)-[A-Za-z]+-\d+-(PD|T2|T1)\.nii(?:\.gz)?")
_IXI_ECHO_TIMES = {"PD": {"EchoTime": 0.008}, "T2": {"EchoTime": 0.1}, "T1": {}}
_NOT_RAW = ("derivatives", "sourcedata")


def _ixi_exams(root: Location, files: dict[str, str]) -> list[Exam]:
    exams: dict[str, Exam] = {}
    for path, identity in sorted(files.items()):
        if (match := _IXI_NAME.fullmatch(path)) and not set(path.split("/")) & set(_NOT_RAW):
            exam = exams.setdefault(match[1], Exam(match[1]))
            implied = _IXI_ECHO_TIMES[match[2]]
            exam.scans.append(Scan(root / path, identity, exam.entities, f"{match[2]}w", implied=implied))
    return list(exams.values())


def _refuse_dicom(root: Location, files: dict[str, str]) -> None:
    likely = sorted(
        (path for path in files if files[path]), key=lambda path: not path.lower().endswith((".dcm", ".ima"))
    )
    for path in likely[:20]:
        if path.lower().endswith((".dcm", ".ima")) or (root / path).read(132)[128:] == b"DICM":
            raise InputError(
                f"{root} holds DICOM. Convert it with `dcm2niix -b y -z y -o NIFTI_FOLDER DICOM_FOLDER`, "
                "then arrange the files as BIDS or list them in a CSV manifest"
            )


def _folder_exams(root: Location) -> list[Exam]:
    exams = bids_exams(root)
    if any(exam.scans for exam in exams):
        return exams
    files = root.files(lambda folder: folder.count("/") < 5 and not folder.rpartition("/")[2].startswith("."))
    if not files:
        raise InputError(f"no such cohort: {root} does not exist or is empty")
    if exams := _ixi_exams(root, files):
        return exams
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
    """Each of the participants, if any are given, has to be in one of the cohorts."""
    cohorts = [_cohort(place) for place in dict.fromkeys(places)]
    if not (wanted := {label.removeprefix("sub-") for label in participants}):
        return cohorts
    if missing := wanted - {exam.subject for cohort in cohorts for exam in cohort.exams}:
        raise InputError(f"no subject {', '.join(sorted(missing))} in {', '.join(places)}")
    return [Cohort(cohort.root, [exam for exam in cohort.exams if exam.subject in wanted]) for cohort in cohorts]


def discover(place: str, participants: Sequence[str] = ()) -> Cohort:
    return discover_all([place], participants)[0]


def arriving(cohort: Cohort, minutes: float) -> set[str]:
    """The subjects with a recent file: any under their BIDS folder, or one that a manifest names."""
    owners: dict[Location, set[str]] = defaultdict(set)
    for exam in cohort.exams:
        owners[cohort.root / f"sub-{exam.subject}"].add(exam.subject)
        for location in files_of(*exam.scans):
            owners[location].add(exam.subject)
    since, young = time.time() - 60 * minutes, set()
    for path in cohort.root.modified_since(since, lambda folder: folder.startswith("sub-")):
        young |= owners.get(cohort.root / path.partition("/")[0], set())
    for folder in {each.parent for each in owners if not each.url.startswith(f"{cohort.root.url}/sub-")}:
        for path in folder.modified_since(since, lambda _: False):
            young |= owners.get(folder / path, set())
    return young
