"""ISMRMRD files as they are stored: a header, and acquisitions in the order in which they were made.

Nothing here assumes a trajectory or gives the counters a meaning.
"""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntFlag
from functools import cached_property

import h5py
import numpy as np

from infra.errors import InputError, naming
from infra.hdf5 import damage_explained, open_hdf5
from infra.mrd_header import MrdHeader, parse_header
from infra.storage import Location

MAX_ACQUISITIONS = 2**18
MAX_COILS = 64
_BLOCK = 64
"""This many acquisitions are read at once."""
_CONVERT_THE_LAST = "convert the imaging measurement alone, as `siemens_to_ismrmrd -z -1` does"
_HEAD_FIELDS = {"flags", "number_of_samples", "active_channels", "center_sample", "idx", "position", "read_dir"}


class Flag(IntFlag):
    """The bits of an acquisition's `flags`. The standard's flag n is bit n - 1."""

    NOISE = 1 << 18
    CALIBRATION = 1 << 19
    CALIBRATION_AND_IMAGING = 1 << 20
    REVERSE = 1 << 21
    NAVIGATION = 1 << 22
    PHASE_CORRECTION = 1 << 23
    HP_FEEDBACK = 1 << 25
    DUMMY = 1 << 26
    RT_FEEDBACK = 1 << 27
    COIL_CORRECTION = 1 << 28
    PHASE_STABILISATION_REFERENCE = 1 << 29
    PHASE_STABILISATION = 1 << 30
    AUXILIARY = (
        NAVIGATION
        | PHASE_CORRECTION
        | HP_FEEDBACK
        | DUMMY
        | RT_FEEDBACK
        | COIL_CORRECTION
        | PHASE_STABILISATION_REFERENCE
        | PHASE_STABILISATION
    )
    """Readouts that carry line numbers too, but are neither image nor calibration data."""


@dataclass(frozen=True)
class Measurement:
    """The one measurement of an open file."""

    location: Location
    header: MrdHeader
    _acquisitions: h5py.Dataset

    @cached_property
    def heads(self) -> np.ndarray:
        """The headers of all acquisitions in file order, as a structured array with the standard's field names."""
        blocks = []
        with damage_explained(self.location):
            for start in range(0, len(self._acquisitions), _BLOCK):
                rows = self._acquisitions[start : start + _BLOCK]  # h5py leaks the samples if asked for `head` alone.
                heads = rows["head"].copy()
                stated = 2 * heads["number_of_samples"].astype(int) * heads["active_channels"]
                if not np.array_equal(stated, [len(values) for values in rows["data"]]) or not stated.all():
                    raise InputError(f"{self.location}: an acquisition lacks samples; the file is truncated or damaged")
                if (coils := heads["active_channels"].max()) > MAX_COILS:
                    raise InputError(f"{self.location}: {coils} coils, past the limit of {MAX_COILS}")
                blocks.append(heads)
        return np.concatenate(blocks)

    def flagged(self, flags: Flag) -> np.ndarray:
        """Mark the acquisitions that have any of these flags."""
        return np.asarray(self.heads["flags"] & np.uint64(flags) != 0)

    @cached_property
    def encoded(self) -> np.ndarray:
        """The numbers of the acquisitions that hold image or calibration data. They all have the same coils."""
        numbers = np.flatnonzero(~self.flagged(Flag.NOISE | Flag.AUXILIARY))
        if not len(numbers):
            raise InputError(f"{self.location}: it holds only noise, adjustment or navigator data; {_CONVERT_THE_LAST}")
        if len(counts := np.unique(self.heads["active_channels"][numbers])) > 1:
            listed = " and ".join(map(str, counts))
            raise InputError(f"{self.location}: it mixes readouts of {listed} coils; {_CONVERT_THE_LAST}")
        return numbers

    def samples(self, numbers: Iterable[int]) -> Iterator[np.ndarray]:
        """Yield acquisitions as they were acquired, neither flipped nor cropped, each of shape (coils, samples)."""
        wanted = np.fromiter(numbers, int)
        for start in range(0, len(wanted), _BLOCK):
            ascending, places = np.unique(wanted[start : start + _BLOCK], return_inverse=True)
            with damage_explained(self.location):
                rows = self._acquisitions[ascending]
            for row in rows[places]:
                if not (np.abs(row["data"]) < 1e18).all():
                    raise InputError(f"{self.location}: some samples are not finite numbers; the file is damaged")
                yield row["data"].astype(np.float32).view(np.complex64).reshape(row["head"]["active_channels"], -1)


def _measurements(location: Location, file: h5py.File) -> list[Measurement]:
    found = []
    for group in file.values():
        if isinstance(group, h5py.Group) and "xml" in group and "data" in group:
            if not set(group["data"].dtype["head"].names) >= _HEAD_FIELDS:
                raise InputError("its acquisitions do not have ISMRMRD's fields")
            found.append(Measurement(location, parse_header(bytes(np.ravel(group["xml"][()])[0])), group["data"]))
    return found


@contextmanager
def open_mrd(location: Location) -> Iterator[Measurement]:
    """Open the one measurement in a file that is no adjustment scan. Only its header is read until more is asked."""
    with open_hdf5(location) as file:
        with damage_explained(location), naming(location):
            found = _measurements(location, file)
            if not found and "kspace" in file:
                raise InputError("a fastMRI file and not ISMRMRD; add it with `quickmri import`")
            imaging = [each for each in found if not each.header.is_adjustment]
            counts = [len(each._acquisitions) for each in imaging]
        if found and not imaging:
            raise InputError(f"{location}: it holds only a coil adjustment scan; {_CONVERT_THE_LAST}")
        if len(imaging) > 1:
            raise InputError(f"{location}: it holds {len(imaging)} measurements; {_CONVERT_THE_LAST}")
        if not any(counts):
            raise InputError(f"{location}: it holds no ISMRMRD header with acquisitions")
        if counts[0] > MAX_ACQUISITIONS:
            raise InputError(f"{location}: {counts[0]:,} acquisitions, past the limit of {MAX_ACQUISITIONS:,}")
        yield imaging[0]


def blank_heads(count: int) -> np.ndarray:
    """Return the headers of this many acquisitions, to be filled in for `mrd_bytes`."""
    from ismrmrd.hdf5 import (
        acquisition_header_dtype,
    )  # The package takes a while to load, and reading needs none of it.

    heads = np.zeros(count, acquisition_header_dtype)
    heads["version"] = 1
    return heads


def mrd_bytes(xml: bytes, blocks: Iterable[tuple[np.ndarray, np.ndarray]]) -> bytes:
    """Return the content of a file. Each block has headers, and samples of shape (acquisitions, coils, samples)."""
    from ismrmrd.hdf5 import acquisition_dtype

    content = io.BytesIO()
    with h5py.File(content, "w") as file:
        file.create_dataset("dataset/xml", data=[xml], dtype=h5py.string_dtype("ascii"))
        stored = file.create_dataset("dataset/data", (0,), acquisition_dtype, maxshape=(None,), chunks=(_BLOCK,))
        for heads, samples in blocks:
            rows = np.zeros(len(heads), acquisition_dtype)
            rows["head"] = heads
            rows["head"]["active_channels"] = rows["head"]["available_channels"] = samples.shape[1]
            rows["head"]["number_of_samples"] = samples.shape[2]
            for number, values in enumerate(samples):
                rows["traj"][number] = np.zeros(0, np.float32)
                rows["data"][number] = np.ascontiguousarray(values, np.complex64).view(np.float32).ravel()
            stored.resize((len(stored) + len(rows),))
            stored[len(stored) - len(rows) :] = rows
    return content.getvalue()
