"""Reading files that may be larger than memory."""

from collections.abc import Iterator
from functools import partial

from infra.storage import DiskLocation, Location
from infra.storage.memory import MemoryFile

BLOCK_BYTES = 2**22


def read_blocks(location: Location) -> Iterator[bytes]:
    """Yield a file's content piece by piece."""
    with location.explained():
        if isinstance(location, MemoryFile):
            yield location.content
        elif isinstance(location, DiskLocation):
            with open(location.url, "rb") as file:
                yield from iter(partial(file.read, BLOCK_BYTES), b"")
        else:
            yield from location.parent.object_store().get(location.name)
