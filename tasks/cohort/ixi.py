"""Exams from the IXI data set's own file names, such as `IXI002-Guys-0828-T2.nii.gz`."""

import re

from infra.storage import Location
from tasks.cohort.scans import Exam, Scan

_NAME = re.compile(r"(?:.*/)?(?P<subject>IXI\d+)-(?P<site>[A-Za-z]+)-\d+-(?P<contrast>PD|T2|T1)\.nii(?:\.gz)?")
_ECHO_TIMES = {"PD": 0.008, "T2": 0.1}
_SITES_WITH_TIMINGS = ("guys", "hh")
"""IXI publishes the echo times of these two sites, and none for its third, IOP."""
_NOT_RAW = {"derivatives", "sourcedata"}


def ixi_exams(root: Location, files: dict[str, str], unreadable: list[str]) -> list[Exam]:
    """Return the exams among a listing's files. Each folder that could not be listed becomes a failed exam."""
    exams: dict[str, Exam] = {}
    for path, identity in sorted(files.items()):
        if (name := _NAME.fullmatch(path)) and _NOT_RAW.isdisjoint(path.split("/")):
            exam = exams.setdefault(name["subject"], Exam(name["subject"]))
            is_known = name["site"].lower() in _SITES_WITH_TIMINGS and name["contrast"] in _ECHO_TIMES
            implied = {"EchoTime": _ECHO_TIMES[name["contrast"]]} if is_known else {}
            exam.scans.append(Scan(root / path, identity, exam.entities, f"{name['contrast']}w", implied=implied))
    failed = [
        Exam(f"folder{number}", problem=f"the folder {root / folder} cannot be read; check its permissions")
        for number, folder in enumerate(sorted(unreadable), 1)
        if _NOT_RAW.isdisjoint(folder.split("/"))
    ]
    return [*exams.values(), *failed] if exams else []
