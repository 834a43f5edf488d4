"""Putting an imported scan into a cohort. It replaces only a scan that quickmri imported, and only when asked to."""

import re
from collections.abc import Mapping

from infra.errors import InputError
from infra.ownership import OwnedFolder
from infra.records import Record
from infra.storage import Location, json_bytes
from tasks.derivatives import DESCRIPTION
from tasks.format_1.imports import imported_earlier
from tasks.runner.locks import Locks
from tasks.runner.observer import Observer


def _record_name(name: str, suffix: str) -> str:
    return f"import/{name}_{suffix}"


def require_room(cohort: Location, folder: str, name: str, suffix: str, overwrite: bool) -> Record | None:
    """Refuse if the cohort has this scan in any form, unless quickmri may replace it. Return its record, if any.

    `folder` is the scan's folder within the cohort, and `name` holds its entities, as in `sub-01_acq-moled`.
    """
    same_scan = re.compile(rf"{re.escape(name)}(_part-[a-z]+)?_{re.escape(suffix)}\.[\w.]+")
    present = [f"{folder}/{path}" for path in sorted((cohort / folder).files()) if same_scan.fullmatch(path)]
    record = OwnedFolder(cohort).read(_record_name(name, suffix)) or imported_earlier(cohort, present)
    for path in present:
        if not record or path not in record.paths:
            raise InputError(
                f"{cohort / path} is in the way, and quickmri did not import it; "
                "give --run or --session, or move it elsewhere"
            )
    if record and not record.pending and set(present) == record.paths and not overwrite:
        raise InputError(f"{cohort / folder} already holds {name}; give --run or --session, or --overwrite")
    return record


def file_scan(
    cohort: Location, folder: str, name: str, suffix: str, files: Mapping[str, bytes], overwrite: bool
) -> None:
    """Write a scan's files, given by their names, and the cohort's description if it has none."""
    owned = OwnedFolder(cohort)
    with Locks(Observer().say) as locks:
        locks.keep(cohort)
        if earlier := require_room(cohort, folder, name, suffix, overwrite):
            owned.revise(_record_name(name, suffix), earlier)
            owned.save()
        if not (cohort / DESCRIPTION).exists():
            owned.amend(DESCRIPTION, None, json_bytes({"Name": "Imported scans", "BIDSVersion": "1.10.0"}))
        owned.store(_record_name(name, suffix), {f"{folder}/{path}": content for path, content in files.items()})
