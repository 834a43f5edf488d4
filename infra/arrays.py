"""zarr v3 groups. They are built in memory, stored as files by `infra.ownership`, and read from any location."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import zarr
from zarr.codecs import BloscCodec
from zarr.storage import MemoryStore, ObjectStore

from infra.errors import InputError
from infra.records import require_format
from infra.storage import Location

FORMAT = 1
_EVERY_SHARD_IS_STORED = "every_shard_is_stored"
"""zarr leaves out shards of zeros by default, and a deleted shard could then not be told from one of those."""


class NewGroup:
    """A group that is being built in memory."""

    def __init__(self, attributes: Mapping[str, Any]) -> None:
        self._buffers: dict[str, Any] = {}
        attributes = {"format": FORMAT, _EVERY_SHARD_IS_STORED: True, **attributes}
        self._group = zarr.create_group(MemoryStore(self._buffers), attributes=attributes)

    def add(self, name: str, shape: tuple[int, ...], dtype: Any, shard: int) -> zarr.Array:
        """Add an array that is read one entry of its first axis at a time, and stored `shard` entries to a file."""
        return self._group.create_array(
            name,
            shape=shape,
            dtype=dtype,
            chunks=(1, *shape[1:]),
            shards=(shard, *shape[1:]),
            compressors=BloscCodec(cname="lz4", shuffle="shuffle"),
            config={"write_empty_chunks": True},
        )

    def files(self, folder: str) -> dict[str, bytes]:
        """Return the group's files, by their paths under `folder`."""
        return {f"{folder}/{key}": buffer.to_bytes() for key, buffer in self._buffers.items()}


def group_files(folder: str, arrays: Mapping[str, np.ndarray], attributes: Mapping[str, Any]) -> dict[str, bytes]:
    """Return the files of a group that holds each of `arrays` in one shard."""
    group = NewGroup(attributes)
    for name, values in arrays.items():
        group.add(name, values.shape, values.dtype, shard=len(values))[:] = values
    return group.files(folder)


class _WholeStore(ObjectStore):
    """Refuses a missing shard, which zarr would read as zeros."""

    refuses_missing_shards = False

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        found = await super().get(key, prototype, byte_range)
        if found is None and self.refuses_missing_shards:
            raise FileNotFoundError(2, f"its file {key} is missing; run the command that made it again")
        return found


class Arrays:
    """A stored group, read as numpy arrays."""

    def __init__(self, location: Location) -> None:
        self.location = location
        if not (location / "zarr.json").exists():
            raise InputError(f"{location} is missing; run the command that made it again")
        self._store = _WholeStore(location.object_store(), read_only=True)
        with location.explained():
            self.attributes: dict[str, Any] = zarr.open_group(self._store, mode="r", zarr_format=3).attrs.asdict()
        require_format(self.attributes.get("format"), FORMAT, location)
        self._store.refuses_missing_shards = _EVERY_SHARD_IS_STORED in self.attributes
        self._opened: dict[str, zarr.Array] = {}

    def array(self, name: str) -> zarr.Array:
        if name not in self._opened:
            with self.location.explained():
                self._opened[name] = zarr.open_array(self._store, path=name, mode="r", zarr_format=3)
        return self._opened[name]

    def read(self, name: str, selection: Any = slice(None)) -> np.ndarray:
        """Return an array, or the part of it that a numpy index selects."""
        with self.location.explained():
            return np.asarray(self.array(name)[selection])
