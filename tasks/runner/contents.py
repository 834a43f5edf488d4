"""The fingerprints of a run's input files. A file is read only if no record knows it at its place, size and date."""

from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from infra.errors import InputError, StorageError
from infra.fingerprints import content_fingerprint, file_fingerprint
from infra.storage import Location

UNREADABLE = ""
"""The fingerprint of a file that cannot be read now. Nothing is concluded from it; its item fails by name."""
READERS = 8


@cache
def place_of(location: Location) -> str:
    """Return the digest under which a record knows a file's location."""
    return content_fingerprint(location.url.encode(errors="surrogateescape"))[:16]


def _fingerprint(location: Location) -> str:
    try:
        return file_fingerprint(location)
    except (InputError, StorageError):
        return UNREADABLE


class Contents:
    def __init__(self) -> None:
        self._known: dict[tuple[str, str], str] = {}

    def remember(self, inputs: Iterable[tuple[str, str, str]]) -> None:
        """Take in the inputs of a record."""
        self._known.update({(place, identity): fingerprint for place, identity, fingerprint in inputs if fingerprint})

    def knows(self, files: Mapping[Location, str]) -> bool:
        return all((place_of(each), identity) in self._known for each, identity in files.items())

    def learn(self, files: Mapping[Location, str]) -> None:
        """Read, several at a time, those of the files that are not known yet."""
        if unknown := [each for each, identity in files.items() if (place_of(each), identity) not in self._known]:
            with ThreadPoolExecutor(READERS) as pool:
                for location, fingerprint in zip(unknown, pool.map(_fingerprint, unknown), strict=True):
                    self._known[place_of(location), files[location]] = fingerprint

    def describe(self, files: Mapping[Location, str]) -> list[tuple[str, str, str]]:
        """Return the place, the identity and the fingerprint of each file, as a record holds them."""
        self.learn(files)
        return [(place_of(each), identity, self._known[place_of(each), identity]) for each, identity in files.items()]

    def fingerprints(self, files: Mapping[Location, str]) -> list[str]:
        return [fingerprint for *_, fingerprint in self.describe(files)]
