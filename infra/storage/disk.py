"""Locations on a local or shared disk."""

import fcntl
import logging
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from infra.errors import InputError, StorageError
from infra.storage.location import FolderFilter, Location, LockCheck


def _identity(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}"


class DiskLocation(Location):
    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError) as error:
            raise InputError(f"{self}: {error.strerror or 'not found'}") from None
        except OSError as error:
            raise StorageError(f"{self}: {error.strerror}") from None

    def resolved(self) -> Self:
        return type(self)(os.path.realpath(self.url))

    def exists(self) -> bool:
        return os.path.lexists(self.url)

    def read(self, limit: int | None = None) -> bytes:
        with self.explained(), open(self.url, "rb") as file:
            return file.read(limit)

    def write(self, content: bytes) -> str:
        path = Path(self.url)
        partial = path.with_name(f".{uuid.uuid4().hex}.partial")
        with self.explained():
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                partial.write_bytes(content)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
            return _identity(path.stat())

    def delete(self) -> None:
        with self.explained():
            Path(self.url).unlink(missing_ok=True)

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            os.rmdir(self.url)

    def identity(self) -> str | None:
        return _identity(os.stat(self.url)) if os.path.isfile(self.url) else None

    def files(
        self, enter: FolderFilter = lambda _: True, unreadable: Callable[[str], None] = lambda _: None
    ) -> dict[str, str]:
        found: dict[str, str] = {}
        # Each folder comes with the real paths of the links that led to it, so that a loop of links ends.
        waiting: list[tuple[str, tuple[str, ...]]] = [("", ())]
        while waiting:
            prefix, followed = waiting.pop()
            try:
                entries = list(os.scandir(f"{self.url}/{prefix}"))
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError:
                unreadable(prefix.rstrip("/"))
                continue
            for entry in entries:
                path = prefix + entry.name
                try:
                    if not entry.is_dir():
                        found[path] = _identity(entry.stat())
                    elif enter(path):
                        above = (*followed, os.path.realpath(os.path.dirname(entry.path))) if entry.is_symlink() else ()
                        if not any(Path(each).is_relative_to(os.path.realpath(entry.path)) for each in above):
                            waiting.append((f"{path}/", above or followed))
                except OSError:
                    found[path] = ""  # A dangling link stays listed, so that its subject fails by name.
        return found

    def modification_times(self, enter: FolderFilter) -> dict[str, float]:
        return {path: int(identity.partition("-")[2] or 0) / 1e9 for path, identity in self.files(enter).items()}

    @contextmanager
    def locked(self, waiting: Callable[[], None]) -> Iterator[LockCheck]:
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
            yield lambda: None  # The kernel keeps the lock for as long as the process lives.
        finally:
            os.close(handle)

    def require_writable(self) -> None:
        existing = next(path for path in (Path(self.url), *Path(self.url).parents) if path.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise InputError(f"cannot write to {self}: {existing} is {'read-only' if existing.is_dir() else 'a file'}")

    def object_store(self) -> Any:
        from obstore.store import LocalStore

        if not os.path.isdir(self.url):
            raise InputError(f"{self}: no such folder")
        return LocalStore(self.url)
