"""Exams from a BIDS folder. One listing serves disk and S3 alike, and bids2table parses the names."""

import re
from collections import defaultdict
from typing import NamedTuple

from bids2table import parse_bids_entities

from infra.errors import InputError
from infra.storage import Location
from tasks.cohort.scans import RAW_EXTENSIONS, Exam, Scan

NIFTI = (".nii", ".nii.gz")
_FOLDER = re.compile(r"sub-(?P<subject>[^/]+)(/ses-(?P<session>[^/]+))?(?P<anat>/(?i:anat))?")
_LABEL = re.compile(r"[A-Za-z0-9+]+")
_IMAGE = re.compile(r"(?i)\.(nii|nii\.\w+|img|img\.gz|mgz|nrrd|mha|mnc|mrd|h5|cfl)$")
_ANATOMICAL_SUFFIX = re.compile(
    r"(T1|T2|PD|T2star)w|PDT2|[A-Z]\w*map|FLAIR|FLASH|UNIT1|T1rho|inplaneT[12]|angio|(deface)?mask|dseg|probseg"
    r"|ME[GS]R?E|VFA|IRT1|MP2RAGE|MPM|MT[RS]"
)
"""The suffixes that BIDS gives to files in `anat/`. Most are of no use here, but none of them is a naming mistake."""


class _Name(NamedTuple):
    entities: dict[str, str]
    suffix: str
    extension: str


class _Sidecar(NamedTuple):
    entities: dict[str, str]
    location: Location
    identity: str


def _parse(name: str) -> _Name:
    entities = dict(parse_bids_entities(name))
    entities.pop("datatype", None)
    suffix, extension = entities.pop("suffix", ""), entities.pop("ext", "")
    return _Name(entities, suffix, extension)


def _inherited(sidecars: dict[tuple[str, str], list[_Sidecar]], path: str, name: _Name) -> dict[Location, str]:
    """Return the sidecars that apply to an image, with their identities, the most general first."""
    parts = path.split("/")
    return {
        sidecar.location: sidecar.identity
        for depth in range(len(parts))
        for sidecar in sidecars.get(("/".join(parts[:depth]), name.suffix), ())
        if sidecar.entities.items() <= name.entities.items()
    }


def _naming_problem(exam: Exam, location: Location, name: _Name) -> str:
    if not all(_LABEL.fullmatch(label) for label in (*exam.entities.values(), *name.entities.values())):
        return f"{location}: BIDS labels hold only letters and digits; rename it, or use a manifest"
    if {key: name.entities[key] for key in ("sub", "ses") if key in name.entities} != exam.entities:
        return f"{location}: the file's name gives another subject or session than its folder"
    return ""


def bids_exams(root: Location) -> list[Exam]:
    """List the exams under `sub-*/[ses-*/]anat`. A folder that cannot be read becomes an exam with a problem."""
    exams: dict[tuple[str, str], Exam] = {}

    def exam_in(folder: str) -> Exam | None:
        if not (match := _FOLDER.fullmatch(folder)):
            return None
        labels = match["subject"], match["session"] or ""
        return exams.get(labels) or exams.setdefault(labels, Exam(*labels))

    def unreadable(folder: str) -> None:
        problem = f"the folder {root / folder} cannot be read; check its permissions, and any link that leads to it"
        if not (exam := exam_in(folder)):
            raise InputError(problem)
        exam.problem = problem

    images: list[tuple[Exam, str, str, _Name]] = []
    sidecars: dict[tuple[str, str], list[_Sidecar]] = defaultdict(list)
    for path, identity in sorted(root.files(lambda folder: bool(exam_in(folder)), unreadable).items()):
        folder, _, file = path.rpartition("/")
        if file.startswith("."):
            continue
        if file.endswith(".json"):
            if (name := _parse(file)).extension == ".json":
                sidecars[folder, name.suffix].append(_Sidecar(name.entities, root / path, identity))
        elif _IMAGE.search(file) and (exam := exam_in(folder)):
            name = _parse(file)
            is_image = name.extension in NIFTI and _ANATOMICAL_SUFFIX.fullmatch(name.suffix)
            if folder.endswith("/anat") and (is_image or (name.extension in RAW_EXTENSIONS and name.suffix == "T2w")):
                images.append((exam, path, identity, name))
            else:
                exam.passed_over.append(path.split("/", len(exam.entities))[-1])
        elif not identity and "." not in file and _FOLDER.fullmatch(path):
            unreadable(path)  # It is a link to a folder that is missing.

    for alike in sidecars.values():
        alike.sort(key=lambda sidecar: len(sidecar.entities))
    for exam, path, identity, name in images:
        exam.problem = exam.problem or _naming_problem(exam, root / path, name)
        inherited = _inherited(sidecars, path, name)
        exam.scans.append(Scan(root / path, identity, name.entities, name.suffix, inherited, bids_path=path))

    # An exam with nothing in it, such as a session of functional scans, is listed only if its subject has no other.
    listed = [exam for exam in exams.values() if exam.scans or exam.problem or exam.passed_over]
    subjects = {exam.subject for exam in listed}
    return listed + [exam for exam in exams.values() if not exam.session and exam.subject not in subjects]
