"""Putting an imported scan into a cohort. It replaces only a scan that quickmri imported, and only when asked to."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from infra.errors import InputError
from infra.ownership import OwnedFolder
from infra.records import Record
from infra.storage import Location, json_bytes
from tasks.cohort.scans import Exam
from tasks.derivatives import DESCRIPTION
from tasks.format_1.imports import imported_earlier
from tasks.runner.locks import Locks
from tasks.runner.observer import Observer


@dataclass(frozen=True)
class NewScan:
    """What the reader of a format makes of its source."""

    entities: str
    """The entities between the session and the run, such as `acq-moled`. It may be empty."""
    suffix: str
    files: Mapping[tuple[str, str], bytes]
    """The contents by the entities after the run and by extension, as in `("part-mag", ".json")` or `("", ".mrd")`."""
    summary: str
    """What the scan holds, such as `20 slice(s)`."""
    notes: Sequence[str] = ()
    """What the user should know, in sentences."""


@dataclass(frozen=True)
class Place:
    """Where a scan lies in a cohort."""

    exam: Exam
    entities: str
    suffix: str
    run: int | None = None

    @property
    def folder(self) -> str:
        return f"{self.exam.name.replace('_', '/')}/anat"

    @property
    def name(self) -> str:
        """The entities that all its files start with, as in `sub-01_acq-moled_run-2`."""
        return "_".join(filter(None, [self.exam.name, self.entities, f"run-{self.run}" * bool(self.run)]))

    @property
    def pattern(self) -> str:
        return f"{self.name}*_{self.suffix}.*"

    @property
    def record_name(self) -> str:
        return f"import/{self.name}_{self.suffix}"

    def path(self, last_entities: str, extension: str) -> str:
        return f"{self.folder}/{'_'.join(filter(None, [self.name, last_entities, self.suffix]))}{extension}"


def require_room(cohort: Location, place: Place, overwrite: bool) -> Record | None:
    """Refuse if the cohort has this scan in any form, unless quickmri may replace it. Return its record, if any."""
    same_scan = re.compile(rf"{re.escape(place.name)}(_echo-\d+)?(_part-[a-z]+)?_{re.escape(place.suffix)}\.[\w.]+")
    folder = cohort / place.folder
    present = [f"{place.folder}/{path}" for path in sorted(folder.files()) if same_scan.fullmatch(path)]
    record = OwnedFolder(cohort).read(place.record_name) or imported_earlier(cohort, present)
    for path in present:
        if not record or path not in record.paths:
            raise InputError(
                f"{cohort / path} is in the way, and quickmri did not import it; "
                "give --run or --session, or move it elsewhere"
            )
    if record and not record.pending and set(present) == record.paths and not overwrite:
        raise InputError(f"{folder} already holds {place.name}_{place.suffix}; give --run or --session, or --overwrite")
    return record


@contextmanager
def writing_to(root: Location) -> Iterator[OwnedFolder]:
    """Keep other runs from writing to a cohort for a while."""
    with Locks(Observer().say) as locks:
        locks.keep(root)
        yield OwnedFolder(root)


def file_scan(
    cohort: OwnedFolder, place: Place, scan: NewScan, overwrite: bool, details: Mapping[str, Any] | None = None
) -> None:
    """Write a scan's files, and the cohort's description if it has none. `details` go into the scan's record."""
    if earlier := require_room(cohort.root, place, overwrite):
        cohort.revise(place.record_name, earlier)
        cohort.save()
    if not (cohort.root / DESCRIPTION).exists():
        cohort.amend(DESCRIPTION, None, json_bytes({"Name": "Imported scans", "BIDSVersion": "1.10.0"}))
    cohort.store(place.record_name, {place.path(*key): content for key, content in scan.files.items()}, details)
