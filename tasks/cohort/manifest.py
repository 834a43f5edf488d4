"""Exams from a CSV or TSV table with a row per exam and a column per kind of scan."""

import csv
import re
import unicodedata
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from difflib import get_close_matches

from infra.errors import InputError
from infra.storage import Location, locate
from infra.tables import read_text, split_rows
from tasks.cohort.scans import Exam, Scan

# Column: the suffix and the entities that BIDS would give its files.
SCAN_COLUMNS = {
    "t1w": ("T1w", {}),
    "t2w": ("T2w", {}),
    "fast": ("T2w", {"acq": "fast"}),
    "mask": ("mask", {"desc": "brain"}),
    "pdw": ("PDw", {}),
    "t2map": ("T2map", {}),
    "moled": ("T2w", {"acq": "moled"}),
    "moledmag": ("T2w", {"acq": "moled", "part": "mag"}),
    "moledphase": ("T2w", {"acq": "moled", "part": "phase"}),
}
_SYNONYMS = {
    **dict.fromkeys(("sub", "subjectid", "participant", "participantid"), "subject"),
    **dict.fromkeys(("ses", "sessionid"), "session"),
    "t1": "t1w",
    "t2": "t2w",
    "pd": "pdw",
    "fastt2w": "fast",
    "brainmask": "mask",
}
_KNOWN = ("subject", "session", *SCAN_COLUMNS)
_EMPTY = {"", "-", "n/a", "na", "#n/a", "nan", "none", "null"}


def _column(heading: str) -> str:
    plain = re.sub(r"[^a-z0-9]", "", heading.lower())
    return _SYNONYMS.get(plain, plain)


def _table(manifest: Location) -> tuple[list[list[str]], int]:
    """All rows, and the index of the header: the first row with a subject column and a scan column."""
    text = read_text(manifest)
    for delimiter in "\t,;|":
        try:
            rows = split_rows(text, delimiter)
        except csv.Error as error:
            raise InputError(f"{manifest}: not a table ({error})") from None
        for index, row in enumerate(rows[:20]):
            if "subject" in (columns := set(map(_column, row))) and columns & SCAN_COLUMNS.keys():
                return rows, index
    raise InputError(f"{manifest}: no header with a 'subject' column and one of {', '.join(SCAN_COLUMNS)}")


def _rows(manifest: Location) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's number, and its filled cells by column."""
    rows, header = _table(manifest)
    columns = [_column(heading) for heading in rows[header]]
    for heading, column in zip(rows[header], columns, strict=True):
        if column in _KNOWN and columns.count(column) > 1:
            raise InputError(f"{manifest}: the column {heading!r} is given twice")
        near = get_close_matches(column, set(_KNOWN) - set(columns), n=1, cutoff=0.85)
        if column not in _KNOWN and near:
            raise InputError(f"{manifest}: unknown column {heading!r}; did you mean {near[0]!r}?")
    for line, row in enumerate(rows[header + 1 :], header + 2):
        if not row or row[0].startswith("#") or row == rows[header]:
            continue
        if any(row[len(columns) :]):
            raise InputError(f"{manifest}, row {line}: more cells than columns; quote any that holds the separator")
        yield line, {name: cell for name, cell in zip(columns, row, strict=False) if cell.lower() not in _EMPTY}


def _label(text: str, prefix: str) -> str:
    """Empty for a spreadsheet's error value, such as #REF!."""
    plain = re.sub(rf"(?i)^{prefix}-|(?<=\d)\.0$|^#.*[!?]$", "", unicodedata.normalize("NFKD", text))
    return re.sub(r"[^A-Za-z0-9]", "", plain)


def _scan(manifest: Location, exam: Exam, column: str, cell: str) -> Scan:
    path = cell.replace("\\", "/")
    location = locate(path if re.match(r"/|~|\w+://", path) else f"{manifest.parent}/{path}")
    sidecar = type(location)(re.sub(r"\.nii(\.gz)?$", "", location.url) + ".json")
    sidecars = {sidecar: identity} if (identity := sidecar.identity()) else {}
    suffix, entities = SCAN_COLUMNS[column]
    return Scan(location, location.identity() or "", exam.entities | entities, suffix, sidecars)


def manifest_exams(manifest: Location) -> list[Exam]:
    exams: dict[str, Exam] = {}
    first_rows: dict[str, int] = {}
    wanted: list[tuple[Exam, str, str]] = []
    for line, row in _rows(manifest):
        files = {column: row[column] for column in SCAN_COLUMNS if column in row}
        if not files and "subject" not in row:
            continue
        exam = Exam(_label(row.get("subject", ""), "sub"), _label(row.get("session", ""), "ses"))
        if not exam.subject or ("session" in row and not exam.session):
            problem = f"{manifest}, row {line}: subject and session need a label of Latin letters or digits"
            exams[problem] = Exam(f"row{line}", problem=problem)
            continue
        if exam.name in exams:
            exams[exam.name].problem = f"{manifest}: rows {first_rows[exam.name]} and {line} are both {exam.name}"
            continue
        exams[exam.name], first_rows[exam.name] = exam, line
        wanted += [(exam, column, cell) for column, cell in files.items()]

    def scan(entry: tuple[Exam, str, str]) -> Scan | None:
        try:
            return _scan(manifest, *entry)
        except (ValueError, InputError) as error:
            entry[0].problem = f"{manifest}, row {first_rows[entry[0].name]}: {error}"
            return None

    with ThreadPoolExecutor(16) as pool:
        for (exam, _, _), found in zip(wanted, pool.map(scan, wanted), strict=True):
            exam.scans += [found] if found else []
    return list(exams.values())
