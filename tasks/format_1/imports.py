"""Recognising a scan that a release with format 1 imported. That release kept no record of it."""

from collections.abc import Sequence

from infra.errors import InputError
from infra.fingerprints import content_fingerprint
from infra.records import UNVOUCHED, Record, Written
from infra.storage import Location

_SIDECAR_KEYS = ["MOLEDProtocol", "MOLEDEchoTimes", "Units"]


def imported_earlier(cohort: Location, paths: Sequence[str]) -> Record | None:
    """Return a record of a scan's files if they are just those that `import` wrote. A replacement keeps a copy."""
    stems = [path.removesuffix(".json") for path in paths if path.endswith(".json")]
    if not stems or not set(paths) <= {f"{stem}{ending}" for stem in stems for ending in (".json", ".nii.gz")}:
        return None
    try:
        if any(list((cohort / f"{stem}.json").read_json()) != _SIDECAR_KEYS for stem in stems):
            return None
    except (InputError, TypeError):
        return None
    files = {path: cohort / path for path in paths}
    return Record(
        {
            path: Written(file.identity() or "", UNVOUCHED + content_fingerprint(file.read()))
            for path, file in files.items()
        }
    )
