"""Opening HDF5 files wherever they lie. They can be larger than memory, so none is read whole."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import NamedTemporaryFile

import h5py

from infra.errors import InputError
from infra.placeholders import read_fetched
from infra.storage import DiskLocation, Location
from infra.storage.memory import MemoryFile
from infra.streams import read_blocks

SIGNATURE = b"\x89HDF\r\n\x1a\n"


def is_hdf5(location: Location) -> bool:
    return read_fetched(location, 256).startswith(SIGNATURE)


@contextmanager
def _local(location: Location) -> Iterator[str | io.BytesIO]:
    """Yield what h5py can open. A file in a bucket is copied first, since HDF5 makes thousands of small reads."""
    if isinstance(location, DiskLocation | MemoryFile):
        yield io.BytesIO(location.content) if isinstance(location, MemoryFile) else location.url
        return
    with NamedTemporaryFile() as copy:
        copy.writelines(read_blocks(location))
        copy.flush()
        yield copy.name


@contextmanager
def damage_explained(location: Location) -> Iterator[None]:
    """Turn the errors with which h5py meets a broken file into one that names it."""
    try:
        yield
    except (OSError, KeyError, ValueError, TypeError, RuntimeError, IndexError):
        raise InputError(f"{location}: the file is truncated or damaged") from None


@contextmanager
def open_hdf5(location: Location) -> Iterator[h5py.File]:
    if not is_hdf5(location):
        raise InputError(f"{location}: not an HDF5 file, as ISMRMRD and fastMRI files are")
    with _local(location) as path:
        with damage_explained(location):
            file = h5py.File(path, "r", locking=False)  # Cluster file systems often lack locks.
        with file:
            yield file
