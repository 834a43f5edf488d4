"""Completion records. Work is finished only when its record exists and lists outputs that are unchanged."""

import hashlib
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from typing import Any

from infra.errors import InputError
from infra.storage import Location

FORMAT = 1


def digest(*parts: object) -> str:
    """A key for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def require_format(found: object, expected: int, where: Location) -> None:
    if found != expected:
        raise InputError(f"{where} has format {found}, and this release reads format {expected}")


@dataclass(frozen=True)
class Record:
    key: str
    outputs: dict[str, str]
    """Identities by path, relative to the stage's root."""
    figures: dict[str, Any] = field(default_factory=dict)
    paths: list[str] = field(default_factory=list)
    """The files and folders that hold the outputs."""
    format: int = FORMAT

    def write(self, location: Location) -> None:
        location.write_json(asdict(self))

    def intact(self, listing: dict[str, str]) -> bool:
        return all(listing.get(path) == identity for path, identity in self.outputs.items())


def read_record(location: Location) -> Record | None:
    """A damaged record counts as none, so that its work is redone."""
    try:
        record = Record(**location.read_json())
    except (InputError, TypeError):
        return None
    require_format(record.format, FORMAT, location)
    return record


def read_records(folder: Location, names: Iterable[str] | None = None) -> dict[str, Record]:
    """The records in a folder by name: all, or those of `names` that exist."""
    present = {path.removesuffix(".json") for path in folder.files() if path.endswith(".json")}
    wanted = sorted(present if names is None else present.intersection(names))
    with ThreadPoolExecutor(16) as pool:
        records = pool.map(lambda name: read_record(folder / f"{name}.json"), wanted)
    return {name: record for name, record in zip(wanted, records, strict=True) if record}


def identities(root: Location, paths: Iterable[str]) -> dict[str, str]:
    """What is stored now at each path; a folder stands for all the files in it."""
    found = {}
    for path in paths:
        if identity := (root / path).identity():
            found[path] = identity
        else:
            found |= {f"{path}/{name}": identity for name, identity in (root / path).files().items()}
    return found
