"""Records: for each piece of work, the files that quickmri wrote for it. `infra.ownership` keeps them."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from infra.errors import InputError
from infra.storage import Location

FORMAT = 2
UNVOUCHED = "?"


def digest(*parts: object) -> str:
    """Return a short key for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def require_format(found: object, newest: int, where: Location) -> None:
    """Refuse a stored format that this release does not know. It reads every format up to the newest."""
    if found not in range(1, newest + 1):
        raise InputError(f"{where} has format {found}, and this release reads formats up to {newest}")


class Written(NamedTuple):
    """One file as quickmri left it."""

    identity: str
    fingerprint: str
    """It starts with `UNVOUCHED` for a file of an earlier release that somebody may have changed since."""


@dataclass(frozen=True)
class Record:
    outputs: dict[str, Written] = field(default_factory=dict)
    """The files by their paths, relative to the folder that the record lies in."""
    details: dict[str, Any] = field(default_factory=dict)
    """What the stage wants to know again on its next run."""
    pending: dict[str, list[str]] = field(default_factory=dict)
    """The fingerprints of files that were about to be written. Work is finished only when none are left."""

    def fingerprints(self, path: str) -> set[str]:
        """Return the fingerprints of all that quickmri may have put at a path."""
        return {*self.pending.get(path, ()), *([self.outputs[path].fingerprint] if path in self.outputs else ())}

    @property
    def paths(self) -> set[str]:
        return self.outputs.keys() | self.pending.keys()

    def to_bytes(self) -> bytes:
        return json.dumps({"format": FORMAT, **vars(self)}).encode()


def read_record(location: Location) -> Record | None:
    """Return a record. A missing or damaged one gives None, and its files then count as somebody else's."""
    try:
        stored = json.loads(location.read())
        found = stored["format"]
    except InputError:
        if location.identity():  # It is there and cannot be read, and the error says why.
            raise
        return None
    except (ValueError, KeyError, TypeError):
        return None
    require_format(found, FORMAT, location)
    outputs = {path: Written(*written) for path, written in stored["outputs"].items()}
    return Record(outputs, stored["details"], stored["pending"])
