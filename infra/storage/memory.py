"""A file that exists only in memory, so that the readers also serve images that a Python caller holds."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NoReturn

from infra.storage.location import Location


@dataclass(frozen=True)
class MemoryFile(Location):
    """It can be read and nothing else. Its `url` is the name that messages call it by."""

    content: bytes = field(default=b"", repr=False, compare=False)

    def read(self, limit: int | None = None) -> bytes:
        return self.content[:limit]

    def identity(self) -> str:
        return f"{len(self.content)}-0"

    def explained(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"{self} is a file in memory, which can only be read")

    write = delete = files = modification_times = locked = require_writable = object_store = _refuse
