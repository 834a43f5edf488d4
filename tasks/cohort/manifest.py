"""Exams from a CSV or TSV table with a row per exam and a column per kind of scan."""

import csv
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from difflib import get_close_matches
from itertools import islice
from typing import NamedTuple

from infra.errors import InputError
from infra.storage import Location, locate
from infra.tables import read_text, split_rows
from tasks.cohort.scans import MAX_NAMES_LISTED, Exam, Scan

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
"""For each column of scans, the suffix and the entities that BIDS would give its files."""
MAX_TITLE_ROWS = 20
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
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NV|N/D|N/B|\S+[!?])", re.IGNORECASE)
"""What a spreadsheet shows for a formula that failed, such as #N/A or #REF!."""
_END = "\x1a"
"""A line that is added to the table. If it ends up within a cell, that cell's quote was never closed."""


class _Row(NamedTuple):
    number: int
    """The number that a spreadsheet shows for this row."""
    cells: dict[str, str]
    """The cells that are filled, by column."""
    problem: str


def _column(heading: str) -> str:
    plain = re.sub(r"[^a-z0-9]", "", heading.lower())
    return _SYNONYMS.get(plain, plain)


def _is_header(row: list[str]) -> bool:
    columns = set(map(_column, row))
    return "subject" in columns and not columns.isdisjoint(SCAN_COLUMNS)


def _delimiter(text: str) -> str:
    """Return the delimiter with which one of the first rows is a header, or a comma if there is none."""
    for delimiter in "\t,;|":
        with suppress(csv.Error):
            if any(map(_is_header, islice(split_rows(text, delimiter), MAX_TITLE_ROWS))):
                return delimiter
    return ","


def _table(manifest: Location) -> list[list[str]]:
    """Return the cells of all rows. A quote that is left open would swallow the rows after it, and is refused."""
    text = read_text(manifest)
    delimiter = _delimiter(text)
    rows: list[list[str]] = []
    with suppress(csv.Error):  # The reader gives up on a cell of more than 128 kB.
        for row in split_rows(f"{text}\n{_END}", delimiter):
            if row == [_END]:
                return rows
            later_lines = [line for cell in row for line in cell.splitlines()[1:]]
            if any(_END in line or (delimiter in line and ".nii" in line) for line in later_lines):
                break
            rows.append(row)
    raise InputError(
        f'{manifest}, row {len(rows) + 1}: a cell opens a quote (") and does not close it, or is far too long; '
        "close or remove the quote"
    )


def _columns(manifest: Location, header: list[str]) -> list[str]:
    """Return the column that each heading stands for, and refuse one that is repeated or looks mistyped."""
    columns = [_column(heading) for heading in header]
    for heading, column in zip(header, columns, strict=True):
        if column in _KNOWN and columns.count(column) > 1:
            raise InputError(f"{manifest}: the column {heading!r} is given twice")
        near = get_close_matches(column, set(_KNOWN) - set(columns), n=1, cutoff=0.85)
        if column not in _KNOWN and near:
            raise InputError(f"{manifest}: unknown column {heading!r}; did you mean {near[0]!r}?")
    return columns


def _is_comment(row: list[str]) -> bool:
    """A comment starts with # and names no scan. Any other row that starts so could be an exam, and is not dropped."""
    names_scan = any(re.search(r"(?i)\.nii(\.gz)?$", cell) for cell in row)
    return row[0].startswith("#") and not names_scan and not _SPREADSHEET_ERROR.fullmatch(row[0])


def _cell_problem(cells: dict[str, str], first_column: str) -> str:
    for column in _KNOWN:
        cell = cells.get(column, "")
        if _SPREADSHEET_ERROR.fullmatch(cell) and (column == "subject" or cell.lower() not in _EMPTY):
            return f"its {column} cell holds the spreadsheet error {cell}; repair the formula, or delete the row"
    if first_column == "subject" and cells.get("subject", "").startswith("#"):
        return "it starts with # but names scans; remove the # to use the row, or delete the row to leave it out"
    return ""


def _rows(manifest: Location) -> Iterator[_Row]:
    """Yield the rows below the header, without blank rows, comments and repetitions of the header."""
    table = _table(manifest)
    start = next((index for index, row in enumerate(table[:MAX_TITLE_ROWS]) if _is_header(row)), None)
    if start is None:
        raise InputError(f"{manifest}: no header with a 'subject' column and one of {', '.join(SCAN_COLUMNS)}")
    columns = _columns(manifest, table[start])
    for number, row in enumerate(table[start + 1 :], start + 2):
        if not row or _is_comment(row) or row == table[start]:
            continue
        if any(row[len(columns) :]):
            raise InputError(f"{manifest}, row {number}: more cells than columns; quote any that holds the separator")
        cells = dict(zip(columns, row, strict=False))
        filled = {column: cell for column, cell in cells.items() if column in _KNOWN and cell.lower() not in _EMPTY}
        problem = _cell_problem(cells, columns[0])
        if problem or filled.keys() - {"session"}:
            yield _Row(number, filled, problem)


def _label(text: str, prefix: str) -> str:
    """Reduce a cell to a BIDS label, without a prefix such as `sub-` and the `.0` that pandas adds to numbers."""
    plain = re.sub(rf"(?i)^{prefix}-|(?<=\d)\.0$", "", unicodedata.normalize("NFKD", text))
    return re.sub(r"[^A-Za-z0-9]", "", plain)


def _scan(manifest: Location, exam: Exam, column: str, cell: str) -> Scan:
    """Look up the file that a cell names. No error quotes the cell, which may hold a patient's name."""
    path = cell.replace("\\", "/")
    location = locate(path if re.match(r"/|~|\w+://", path) else f"{manifest.parent}/{path}")
    sidecar = type(location)(re.sub(r"\.nii(\.gz)?$", "", location.url) + ".json")
    try:
        identity, sidecar_identity = location.identity(), sidecar.identity()
    except InputError as error:
        raise InputError(f"its {column} file: {str(error).rpartition(': ')[2]}") from None
    suffix, entities = SCAN_COLUMNS[column]
    sidecars = {sidecar: sidecar_identity} if sidecar_identity else {}
    return Scan(location, identity or "", exam.entities | entities, suffix, sidecars)


def _add_scans(manifest: Location, exam: Exam, row: _Row) -> None:
    try:
        columns = [column for column in SCAN_COLUMNS if column in row.cells]
        exam.scans += [_scan(manifest, exam, column, row.cells[column]) for column in columns]
        if len({scan.location for scan in exam.scans}) < len(exam.scans):
            raise InputError("it names one file in two columns; give each scan its own file")
    except (ValueError, InputError) as error:
        exam.problem = f"{manifest}, row {row.number}: {error}"


def _doubt_shared_files(exams: list[Exam]) -> None:
    """Give a doubt to subjects whose rows name the same scan. A mask may well be shared, as in a standard space."""
    scans = [(exam, scan) for exam in exams for scan in exam.scans if scan.suffix != "mask"]
    subjects: dict[Location, dict[str, None]] = defaultdict(dict)
    for exam, scan in scans:
        subjects[scan.location][exam.subject] = None
    for exam, scan in scans:
        sharing = islice(subjects[scan.location], MAX_NAMES_LISTED)
        if others := [f"sub-{subject}" for subject in sharing if subject != exam.subject]:
            exam.doubts.append(f"the manifest gives the file of {scan.public_name} to {', '.join(others)} too")


def manifest_exams(manifest: Location) -> list[Exam]:
    """Return an exam for each row. A row that cannot be used becomes an exam with a problem, and never vanishes."""
    exams: dict[str, Exam] = {}
    rows: dict[str, _Row] = {}
    unnamed: list[Exam] = []
    for row in _rows(manifest):
        exam = Exam(_label(row.cells.get("subject", ""), "sub"), _label(row.cells.get("session", ""), "ses"))
        if row.problem or not exam.subject or ("session" in row.cells and not exam.session):
            problem = row.problem or "subject and session need a label of Latin letters or digits"
            unnamed.append(Exam(f"row{row.number}", problem=f"{manifest}, row {row.number}: {problem}"))
        elif exam.name in exams:
            exams[
                exam.name
            ].problem = f"{manifest}: rows {rows[exam.name].number} and {row.number} are both {exam.name}"
        else:
            exams[exam.name], rows[exam.name] = exam, row
    with ThreadPoolExecutor(16) as pool:  # Threads hide the latency of a bucket or a network disk.
        list(pool.map(lambda name: _add_scans(manifest, exams[name], rows[name]), exams))
    _doubt_shared_files(list(exams.values()))
    return [*exams.values(), *unnamed]
