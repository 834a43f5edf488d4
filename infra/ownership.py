"""The one piece of code that replaces or deletes a stored file.

It touches a file only if a record lists it and its content is still what quickmri wrote. A listed file that somebody
has changed is moved to `stale/`, and any other file in the way is refused. A record lists a file before it is written,
so a run that is killed at any moment leaves nothing behind that the next run would take for a stranger's.
"""

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import Any

from infra.errors import InputError
from infra.fingerprints import content_fingerprint
from infra.records import UNVOUCHED, Record, Written, read_record
from infra.storage import DiskLocation, Location

OWN_FOLDER = ".quickmri"
RECORDS = f"{OWN_FOLDER}/records"
STALE = "stale"
TEMPORARY = re.compile(r"(.*/)?\.[0-9a-f]{32}\.partial")
"""The name under which a file is written on disk until it is complete."""


def single_file(path: str) -> str:
    """Return the name of the record of a file that `OwnedFolder.store_file` writes."""
    return f"files/{path}"


def _folders_above(paths: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for path in paths:
        while (path := path.rpartition("/")[0]) and path not in found:
            found.add(path)
    return found


class OwnedFolder:
    """A folder that quickmri writes to, and that may hold the user's files as well."""

    def __init__(self, root: Location) -> None:
        self.root = root
        self._identities: dict[str, str | None] = {}
        self._unsaved: dict[str, None] = {}

    @cached_property
    def records(self) -> dict[str, Record]:
        """All records by name. They are read once, so hold the folder's lock while you rely on them."""
        names = sorted(path.removesuffix(".json") for path in (self.root / RECORDS).files() if path.endswith(".json"))
        # Threads hide a bucket's latency. On disk they would only contend for the interpreter.
        with ThreadPoolExecutor(32) as pool:
            read = list((map if isinstance(self.root, DiskLocation) else pool.map)(self.read, names))
        return {name: record for name, record in zip(names, read, strict=True) if record}

    def read(self, name: str) -> Record | None:
        """Return one record as it is stored now."""
        return read_record(self._record_file(name))

    def look_up(self, paths: Iterable[str]) -> None:
        """Learn with one listing what lies at these paths, for `is_intact` and `require_free`."""
        if unknown := {path for path in paths if path not in self._identities}:
            listing = self.root.files(_folders_above(unknown).__contains__)
            self._identities |= {path: listing.get(path) for path in unknown}

    def is_intact(self, name: str, ignoring: Collection[str] = ()) -> bool:
        """Return whether a record is finished and its files are unchanged. Only files with a new date are read."""
        record = self.records[name]
        self.look_up(record.outputs)
        copied = {}
        for path, written in record.outputs.items():
            if (identity := self._identities[path]) == written.identity:
                continue
            if identity and self._fingerprint(path) == written.fingerprint.removeprefix(UNVOUCHED):
                copied[path] = Written(identity, written.fingerprint)
            elif path not in ignoring:
                return False
        if copied:
            self.revise(name, replace(record, outputs=record.outputs | copied))
        return not record.pending

    def require_free(self, paths: Iterable[str], owners: Iterable[str]) -> None:
        """Refuse if one of `paths` holds a file that none of the records named in `owners` lists."""
        self.look_up(paths := list(paths))
        listed = {path for name in owners if name in self.records for path in self._claimed(self.records[name])}
        for path in paths:
            if self._identities[path] is not None and path not in listed:
                raise self._in_the_way(path)

    def require_replaceable(self, path: str) -> None:
        """Refuse unless `store_file` would find nothing at `path`, or just what it wrote there before."""
        record = self._revised(single_file(path)) or Record()
        if (self.root / path).exists() and self._fingerprint(path) not in record.fingerprints(path):
            raise self._in_the_way(path)

    def revise(self, name: str, record: Record) -> None:
        """Change a record in memory. `save` stores it, so that planning writes nothing."""
        self.records[name] = record
        self._unsaved.setdefault(name)

    def save(self) -> None:
        """Store the records that were revised. The last of them is stored only after all the others."""

        def write(name: str) -> None:
            self._record_file(name).write(self.records[name].to_bytes())

        if self._unsaved:
            *others, last = self._unsaved
            with ThreadPoolExecutor(16) as pool:
                list(pool.map(write, others))
            write(last)
            self._unsaved.clear()

    def refresh(self, name: str, record: Record | None) -> None:
        """Take note of what has become of a record, here or in a worker."""
        if (known := vars(self).get("records")) is not None:
            for path in known.pop(name, Record()).paths:
                self._identities.pop(path, None)
            known.update({name: record} if record else {})
        self._unsaved.pop(name, None)
        self._identities |= {path: written.identity for path, written in (record or Record()).outputs.items()}

    def store(
        self,
        name: str,
        files: Mapping[str, bytes],
        details: Mapping[str, Any] | None = None,
        replacing: Iterable[str] = (),
    ) -> Record:
        """Write `files`, in their order, as the work called `name`, and return its record.

        They take the place of all that this record and the records in `replacing` listed.
        """
        earlier = {each: record for each in (name, *replacing) if (record := self.read(each))}
        own = earlier.get(name, Record())
        known: dict[str, set[str]] = {}
        for record in earlier.values():
            for path in self._claimed(record):
                known.setdefault(path, set()).update(record.fingerprints(path))
        for path in files:
            if path not in known and (self.root / path).exists():
                raise self._in_the_way(path)

        new = {path: content_fingerprint(content) for path, content in files.items()}
        pending = {path: sorted(known.get(path, set()) | {new.get(path, "")}) for path in known | new}
        self._record_file(name).write(replace(own, pending=pending).to_bytes())
        outputs = {}
        for path, content in files.items():
            if path in known:
                self._rescue(path, pending[path])
            outputs[path] = Written((self.root / path).write(content), new[path])
        for path in known.keys() - files.keys():
            self._rescue(path, known[path])
            self._delete(path)
        for other in earlier.keys() - {name}:
            self._forget(other)
        record = Record(outputs, dict(details or {}))
        self._record_file(name).write(record.to_bytes())
        self.refresh(name, record)
        return record

    def store_file(self, path: str, content: bytes) -> None:
        """Write a file that belongs to no item, such as the report."""
        self.store(single_file(path), {path: content})

    def amend(self, path: str, before: bytes | None, after: bytes) -> None:
        """Rewrite a file that quickmri and the user share. `after` must keep all that the user put into `before`."""
        file = self.root / path
        if (file.read() if file.exists() else None) != before:
            raise InputError(f"{file} changed while quickmri was adding to it; run again")
        file.write(after)

    def set_aside(self, name: str) -> None:
        """Move a record's files to `stale/`, which quickmri never deletes from."""
        self._remove(name, lambda *_: ())

    def discard(self, name: str) -> None:
        """Delete a record and its files. A file that somebody has changed moves to `stale/`."""
        self._remove(name, Record.fingerprints)

    def delete_scratch(self, paths: Iterable[str], pattern: re.Pattern[str]) -> None:
        """Delete those of `paths` that match a pattern which only quickmri's scratch files have."""
        for path in filter(pattern.fullmatch, paths):
            self._delete(path)

    def _remove(self, name: str, expendable: Callable[[Record, str], Collection[str]]) -> None:
        record = self.read(name) or Record()
        for path in sorted(self._claimed(record)):
            self._rescue(path, expendable(record, path))
            self._delete(path)
        self._forget(name)

    def _claimed(self, record: Record) -> set[str]:
        """Return a record's paths, without those that a killed run never came to write."""
        unfinished = record.pending.keys() - record.outputs.keys()
        return {*record.outputs, *(path for path in unfinished if self._fingerprint(path) in record.pending[path])}

    def _revised(self, name: str) -> Record | None:
        return self.records[name] if name in self._unsaved else self.read(name)

    def _record_file(self, name: str) -> Location:
        return self.root / f"{RECORDS}/{name}.json"

    def _forget(self, name: str) -> None:
        self._record_file(name).delete()
        self.refresh(name, None)

    def _fingerprint(self, path: str) -> str | None:
        file = self.root / path
        return content_fingerprint(file.read()) if file.identity() else None

    def _in_the_way(self, path: str) -> InputError:
        return InputError(
            f"{self.root / path} is in the way: quickmri did not write it, or it was changed since. "
            "Move it elsewhere, or choose another place for the results"
        )

    def _rescue(self, path: str, expendable: Collection[str]) -> None:
        """Copy a file to `stale/` unless its fingerprint is among the expendable ones."""
        if not (self.root / path).identity():
            return
        content = (self.root / path).read()
        if content_fingerprint(content) in expendable:
            return
        for number in itertools.count(1):
            copy = self.root / (f"{STALE}/{path}" if number == 1 else f"{STALE}/{number}/{path}")
            if not copy.exists():
                copy.write(content)
            if copy.identity() and copy.read() == content:
                return

    def _delete(self, path: str) -> None:
        (self.root / path).delete()
        self._identities.pop(path, None)
        for folder in sorted(_folders_above([path]), reverse=True):
            (self.root / folder).remove_if_empty()


def store_named_file(file: Location, content: bytes) -> None:
    """Write a single file that the user named, such as a plot. It replaces only what quickmri wrote there."""
    if file.identity() and file.read(len(content) + 1) == content:
        return
    folder = OwnedFolder(file.parent)
    folder.require_replaceable(file.name)
    folder.store_file(file.name, content)
