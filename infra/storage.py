"""Locations on disk or S3, behind one interface. Every write is atomic."""

from __future__ import annotations

import fcntl
import json
import logging
import os
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import quote

from infra.errors import InputError, StorageError

if TYPE_CHECKING:
    from obstore.store import LocalStore, S3Store


def absolute(place: str) -> str:
    """The form of a path or URL that means the same in every process."""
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
    """In bytes; zero for a missing file."""
    return int((identity or "0").partition("-")[0])


def locate(place: str | os.PathLike[str]) -> Location:
    url = absolute(os.fspath(place))
    if url.startswith("s3://"):
        from infra.s3 import S3Location

        return S3Location(url)
    return DiskLocation(url)


@dataclass(frozen=True)
class Location(ABC):
    """A file or a folder. An identity is a string that changes whenever a file's content does."""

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

    def holds(self, other: Location) -> bool:
        return f"{other.url}/".startswith(f"{self.url}/")

    def read_json(self) -> Any:
        try:
            return json.loads(self.read())
        except ValueError as error:
            raise InputError(f"{self}: not valid JSON ({error})") from None

    def write_json(self, value: object) -> None:
        self.write(json.dumps(value, indent=2, allow_nan=False).encode() + b"\n")

    @abstractmethod
    def read(self, limit: int | None = None) -> bytes:
        """The file's content, or its first `limit` bytes."""

    @abstractmethod
    def write(self, content: bytes) -> None: ...

    @abstractmethod
    def identity(self) -> str | None:
        """None where there is no such file."""

    @abstractmethod
    def files(self, enter: Callable[[str], bool] = lambda _: True) -> dict[str, str]:
        """Identities by relative path. `enter` chooses, by relative path, the folders to look into."""

    @abstractmethod
    def modified_since(self, time: float, enter: Callable[[str], bool]) -> list[str]:
        """The files in this folder that were written after a Unix time."""

    @abstractmethod
    @contextmanager
    def locked(self, waiting: Callable[[], None]) -> Iterator[None]:
        """Hold this file against other processes. `waiting` is called if one has it. A dead holder loses it."""

    @abstractmethod
    def delete(self) -> None:
        """Remove this file, or this folder with all in it, if it exists."""

    @abstractmethod
    def require_writable(self) -> None:
        """Refuse, without writing, a folder that results evidently cannot go to."""

    @abstractmethod
    def object_store(self) -> LocalStore | S3Store:
        """An obstore store rooted here, for zarr."""

    @abstractmethod
    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turn the backend's errors into ones that name this location and the cause."""


class DiskLocation(Location):
    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError) as error:
            raise InputError(f"{self}: {error.strerror or 'not found'}") from None
        except OSError as error:
            raise StorageError(f"{self}: {error.strerror}") from None

    def read(self, limit: int | None = None) -> bytes:
        with self.explained(), open(self.url, "rb") as file:
            return file.read(limit)

    def write(self, content: bytes) -> None:
        path = Path(self.url)
        partial = path.with_name(f".{uuid.uuid4().hex}.partial")
        with self.explained():
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                partial.write_bytes(content)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

    def identity(self) -> str | None:
        if not os.path.isfile(self.url):
            return None
        status = os.stat(self.url)
        return f"{status.st_size}-{status.st_mtime_ns}"

    def files(self, enter: Callable[[str], bool] = lambda _: True) -> dict[str, str]:
        found: dict[str, str] = {}
        for folder, folders, names in os.walk(self.url, followlinks=True):
            prefix = f"{folder}/"[len(self.url) :].lstrip("/")
            folders[:] = [name for name in folders if enter(prefix + name)]
            # A dangling link stays in the list, so that its subject fails by name and does not vanish.
            found |= {prefix + name: DiskLocation(f"{folder}/{name}").identity() or "" for name in names}
        return found

    def modified_since(self, time: float, enter: Callable[[str], bool]) -> list[str]:
        return [
            path for path, identity in self.files(enter).items() if int(identity.partition("-")[2] or 0) > time * 1e9
        ]

    @contextmanager
    def locked(self, waiting: Callable[[], None]) -> Iterator[None]:
        with self.explained():
            os.makedirs(self.parent.url, exist_ok=True)
            handle = os.open(self.url, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                waiting()
                fcntl.flock(handle, fcntl.LOCK_EX)
            except OSError as error:  # Some cluster file systems are mounted without locks.
                logging.getLogger(__name__).warning("%s cannot be locked: %s", self, error.strerror)
            yield
        finally:
            os.close(handle)

    def delete(self) -> None:
        with self.explained():
            if os.path.isdir(self.url):
                shutil.rmtree(self.url)
            else:
                Path(self.url).unlink(missing_ok=True)

    def require_writable(self) -> None:
        existing = next(path for path in (Path(self.url), *Path(self.url).parents) if path.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise InputError(f"cannot write to {self}: {existing} is {'read-only' if existing.is_dir() else 'a file'}")

    def object_store(self) -> LocalStore:
        from obstore.store import LocalStore

        with self.explained():
            os.makedirs(self.url, exist_ok=True)
        return LocalStore(self.url)
