"""The private table that says which patient each pseudonym stands for. Nothing in the cohort does."""

import itertools
import os
from collections.abc import Collection, Iterable
from pathlib import Path

from infra.dicom.series import Patient
from infra.errors import InputError
from infra.ownership import OwnedFolder
from infra.records import digest
from infra.storage import DiskLocation, Location, locate
from infra.tables import read_table, table_bytes

COLUMNS = ("subject", "patient_id", "patient_name", "birth_date", "key")


def table_for(cohort: Location, named: str | None) -> Location:
    """By default the table lies beside a cohort on disk. Names go to a bucket only if the user sends them there."""
    if named:
        table = locate(named)
    elif isinstance(cohort, DiskLocation):
        table = cohort.parent / f"{cohort.name}-pseudonyms.tsv"
    else:
        table = locate(Path.home() / f"quickmri-{cohort.name}-{digest(cohort.url)[:8]}-pseudonyms.tsv")
    if cohort.resolved().holds(table.resolved()):
        raise InputError(f"{table} names the patients, so it must lie outside the cohort")
    return table


class Pseudonyms:
    """Pseudonyms are serial numbers, so that they hold nothing of which a patient could be guessed."""

    def __init__(self, table: Location) -> None:
        self._table, self._before = table, table.read() if table.identity() else None
        rows = read_table(table) if self._before is not None else []
        if self._before is not None and not (rows and set(COLUMNS) <= rows[0].keys()):
            raise InputError(f"{table} is no table of pseudonyms; move it elsewhere, or give --pseudonyms")
        self._subjects = {row["key"]: row["subject"].removeprefix("sub-") for row in rows}
        self._new: list[dict[str, str]] = []

    def require_known(self, subjects: Iterable[str]) -> None:
        """Refuse a table that lacks pseudonyms of the cohort. Their patients would be given a second one."""
        if lost := sorted(set(subjects) - set(self._subjects.values())):
            raise InputError(
                f"the cohort has the pseudonym sub-{lost[0]}, which {self._table} does not list; "
                "give the table that was made with it as --pseudonyms"
            )

    def subject(self, patient: Patient, taken: Collection[str]) -> str:
        """Return a patient's pseudonym. A new one is the first number that neither the table nor `taken` holds."""
        if (key := f"k{digest(patient)}") not in self._subjects:
            used = {*taken, *self._subjects.values()}
            self._subjects[key] = next(label for n in itertools.count(1) if (label := f"{n:04d}") not in used)
            self._new.append(dict(zip(COLUMNS, (f"sub-{self._subjects[key]}", *patient, key), strict=True)))
        return self._subjects[key]

    def save(self) -> None:
        """Add the new patients to the table, which only its owner may read."""
        if not self._new:
            return
        heading, _, rows = table_bytes(COLUMNS, self._new).partition(b"\n")
        after = (self._before or heading).rstrip(b"\n") + b"\n" + rows
        self._table.parent.require_writable()
        mask = os.umask(0o077)
        try:
            OwnedFolder(self._table.parent).amend(self._table.name, self._before, after)
        finally:
            os.umask(mask)
