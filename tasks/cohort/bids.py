"""Exams from a BIDS folder. One listing serves disk and S3 alike; bids2table parses the names."""

import re
from collections import defaultdict
from pathlib import PurePosixPath

from bids2table import parse_bids_entities

from infra.storage import Location
from tasks.cohort.scans import Exam, Scan

NIFTI = (".nii", ".nii.gz")
_FOLDER = re.compile(r"sub-(?P<subject>[^/]+)(/ses-(?P<session>[^/]+))?(?P<anat>/anat)?")
_LABEL = re.compile(r"[A-Za-z0-9+]+")


def _parse(name: str) -> tuple[dict[str, str], str, str]:
    entities = dict(parse_bids_entities(name))
    entities.pop("datatype", None)
    suffix, extension = entities.pop("suffix", ""), entities.pop("ext", "")
    return entities, suffix, extension


def bids_exams(root: Location) -> list[Exam]:
    exams: dict[tuple[str, str], Exam] = {}

    def enter(folder: str) -> bool:
        if match := _FOLDER.fullmatch(folder):
            key = match["subject"], match["session"] or ""
            exams.setdefault(key, Exam(*key))
        return bool(match)

    images = []
    sidecars = defaultdict(list)
    for path, identity in root.files(enter).items():
        folder, _, name = path.rpartition("/")
        if name.startswith("."):
            continue
        entities, suffix, extension = _parse(name)
        if extension == ".json":
            sidecars[folder, suffix].append((entities, root / path, identity))
        elif extension in NIFTI and (match := _FOLDER.fullmatch(folder)) and match["anat"]:
            images.append((exams[match["subject"], match["session"] or ""], path, identity, entities, suffix))

    for exam, path, identity, entities, suffix in sorted(images, key=lambda image: image[1]):
        if not all(_LABEL.fullmatch(label) for label in (*exam.entities.values(), *entities.values())):
            exam.problem = f"{root / path}: BIDS labels hold only letters and digits; rename it, or use a manifest"
        elif {key: entities[key] for key in ("sub", "ses") if key in entities} != exam.entities:
            exam.problem = f"{root / path}: the file's name gives another subject or session than its folder"
        inherited = {
            location: sidecar_identity
            for folder in reversed(PurePosixPath(path).parents)
            for given, location, sidecar_identity in sorted(
                sidecars.get(("/".join(folder.parts), suffix), ()), key=lambda each: (len(each[0]), each[1].url)
            )
            if given.items() <= entities.items()
        }
        exam.scans.append(Scan(root / path, identity, entities, suffix, inherited))

    # An exam without anatomy is worth naming only where it leaves its subject with nothing.
    with_scans = {exam.subject for exam in exams.values() if exam.scans}
    return [exam for exam in exams.values() if exam.scans or (not exam.session and exam.subject not in with_scans)]
