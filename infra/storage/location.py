"""What every kind of storage offers. Each write is atomic."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from infra.errors import InputError

FolderFilter = Callable[[str], bool]
"""Says, from a folder's relative path, whether a listing looks into it."""
LockCheck = Callable[[], None]
"""Raises an error if the lock that it belongs to has been lost."""


def absolute(place: str) -> str:
    """Return the form of a path or URL that means the same in every process."""
    scheme, is_url, rest = place.partition("://")
    if not place.strip():
        raise ValueError("a location cannot be empty")
    if not is_url:
        return os.path.abspath(os.path.expanduser(place))
    if scheme.lower() != "s3" or not rest.strip("/"):
        raise ValueError("a location is a path or s3://bucket/prefix")
    if "@" in rest.partition("/")[0]:
        raise ValueError("give S3 credentials in the environment or an AWS profile, not in the URL")
    return "s3://" + "/".join(part for part in rest.split("/") if part)


def size_of(identity: str | None) -> int:
    """Return the size in bytes that a file's identity states, or zero for a missing file."""
    return int((identity or "0").partition("-")[0])


def json_bytes(value: object) -> bytes:
    """Return the content of a JSON file that holds `value`."""
    return json.dumps(value, indent=2, allow_nan=False).encode() + b"\n"


@dataclass(frozen=True)
class Location(ABC):
    """A file or a folder.

    A file's *identity* is its size with its modification time or ETag. A listing gives it at no cost, and it changes
    whenever the content does. It also changes when a file is merely copied; `infra.fingerprints` tells the two apart.
    """

    url: str

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, path: str) -> Self:
        return type(self)(f"{self.url.rstrip('/')}/{path}")

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return type(self)(self.url.rpartition("/")[0] or "/")

    @property
    def uri(self) -> str:
        return f"s3://{quote(self.url[5:])}" if self.url.startswith("s3://") else Path(self.url).as_uri()

    def holds(self, other: "Location") -> bool:
        """Return whether `other` is this folder or lies within it."""
        return f"{other.url}/".startswith(f"{self.url}/")

    def resolved(self) -> Self:
        """Return this location with all symbolic links followed."""
        return self

    def exists(self) -> bool:
        """Return whether anything has this name, so that writing a file here would replace it."""
        return self.identity() is not None

    def read_json(self) -> Any:
        try:
            return json.loads(self.read())
        except ValueError as error:
            raise InputError(f"{self}: not valid JSON ({error})") from None

    def write_json(self, value: object) -> None:
        self.write(json_bytes(value))

    def remove_if_empty(self) -> None:  # noqa: B027
        """Remove this folder if nothing is left in it. Only a disk has empty folders."""

    @abstractmethod
    def read(self, limit: int | None = None) -> bytes:
        """Return the file's content, or its first `limit` bytes."""

    @abstractmethod
    def write(self, content: bytes) -> str:
        """Write the file and return its identity. Stages leave this to `infra.ownership`."""

    @abstractmethod
    def delete(self) -> None:
        """Remove this one file if it exists. Stages leave this to `infra.ownership`."""

    @abstractmethod
    def identity(self) -> str | None:
        """Return the file's identity, or None where there is no such file."""

    @abstractmethod
    def files(
        self, enter: FolderFilter = lambda _: True, unreadable: Callable[[str], None] = lambda _: None
    ) -> dict[str, str]:
        """Return the identities of the files in this folder, by relative path.

        `unreadable` is called with the relative path of each folder that cannot be listed.
        """

    @abstractmethod
    def modification_times(self, enter: FolderFilter) -> dict[str, float]:
        """Return the Unix times at which the files in this folder were written, by relative path."""

    @abstractmethod
    def locked(self, waiting: Callable[[], None]) -> AbstractContextManager[LockCheck]:
        """Hold this file against other processes. `waiting` is called if one has it. A dead holder loses it."""

    @abstractmethod
    def require_writable(self) -> None:
        """Refuse, without writing, a folder that results evidently cannot go to."""

    @abstractmethod
    def object_store(self) -> Any:
        """Return an obstore store rooted here, for zarr to read from."""

    @abstractmethod
    def explained(self) -> AbstractContextManager[None]:
        """Turn the backend's errors into ones that name this location and the cause."""
