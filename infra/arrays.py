"""zarr v3 groups at a location. Every shard has exactly one writer."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import zarr
from zarr.codecs import BloscCodec
from zarr.storage import ObjectStore

from infra.records import require_format
from infra.storage import Location

FORMAT = 1


def create_group(location: Location, attributes: Mapping[str, Any]) -> zarr.Group:
    """Start an empty group, in place of whatever was there."""
    location.delete()
    with location.explained():
        store = ObjectStore(location.object_store())
        return zarr.create_group(store, attributes={"format": FORMAT, **attributes})


def add_array(group: zarr.Group, name: str, shape: tuple[int, ...], dtype: Any, shard: int) -> zarr.Array:
    """An array read one entry of its first axis at a time, and written `shard` entries at a time."""
    tabular = len(shape) == 1
    return group.create_array(
        name,
        shape=shape,
        dtype=dtype,
        chunks=(shard,) if tabular else (1, *shape[1:]),
        shards=None if tabular else (shard, *shape[1:]),
        compressors=BloscCodec(cname="lz4", shuffle="shuffle"),
    )


def write_group(location: Location, arrays: Mapping[str, np.ndarray], attributes: Mapping[str, Any]) -> None:
    group = create_group(location, attributes)
    with location.explained():
        for name, values in arrays.items():
            add_array(group, name, values.shape, values.dtype, shard=len(values))[:] = values


class Arrays:
    """An existing group, read and written as numpy arrays."""

    def __init__(self, location: Location) -> None:
        self.location = location
        with location.explained():
            self.group = zarr.open_group(ObjectStore(location.object_store()), mode="r+", zarr_format=3)
        self.attributes: dict[str, Any] = self.group.attrs.asdict()
        require_format(self.attributes.get("format"), FORMAT, location)
        self._opened: dict[str, zarr.Array] = {}

    def array(self, name: str) -> zarr.Array:
        if name not in self._opened:
            self._opened[name] = zarr.open_array(self.group.store, path=name, mode="r+", zarr_format=3)
        return self._opened[name]

    def read(self, name: str, selection: int | slice | np.ndarray = slice(None)) -> np.ndarray:
        with self.location.explained():
            return np.asarray(self.array(name)[selection])

    def write(self, name: str, start: int, values: np.ndarray) -> None:
        with self.location.explained():
            self.array(name)[start : start + len(values)] = values
