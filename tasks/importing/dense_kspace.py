"""fastMRI's and BART's files, which hold k-space as one array with zeros where nothing was measured."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import h5py
import numpy as np

from infra.errors import InputError
from infra.mrd_header import Encoding, parse_header
from infra.placeholders import read_fetched
from infra.storage import Location, size_of

MAX_BYTES = 2**31
_BART_COILS, _BART_SLICES = 3, 13
"""The places of these two among BART's dimensions. The first three are those of k-space."""


@dataclass(frozen=True)
class DenseKspace:
    slices: np.ndarray
    """The shape is (slices, coils, readout, phase), with k = 0 at the index N // 2."""
    encoding: Encoding | None = None
    sequence: dict[str, float] = field(default_factory=dict)
    notes: Sequence[str] = ()


def _require_size(shape: Sequence[int]) -> None:
    if not 0 < 8 * math.prod(shape) <= MAX_BYTES:
        raise InputError(f"its k-space has the shape {tuple(shape)}, and the limit is {MAX_BYTES // 2**30} GB")


def read_fastmri(file: h5py.File) -> DenseKspace:
    """Read `kspace`, which is (slice, coil, readout, phase) or lacks the coils. Errors leave the file unnamed."""
    kspace = file["kspace"]
    if kspace.dtype.kind != "c" or kspace.ndim not in (3, 4):
        raise InputError(
            f"its kspace is {kspace.dtype} of shape {kspace.shape}, and fastMRI's is complex with 3 or 4 axes"
        )
    _require_size(kspace.shape)
    if weighting := re.search(r"FLAIR|T1|PD", str(file.attrs.get("acquisition", ""))):
        raise InputError(f"it is a {weighting[0]} scan, and only T2w scans can be reconstructed")
    slices = kspace[()].reshape(len(kspace), -1, *kspace.shape[-2:])
    if "ismrmrd_header" not in file:
        return DenseKspace(slices)
    header = parse_header(bytes(np.ravel(file["ismrmrd_header"][()])[0]))
    samples = header.encodings[0].encoded.matrix[0]
    if slices.shape[2] != samples and slices.shape[3] != samples:
        raise InputError(
            f"its header states readouts of {samples:g} samples, and its kspace has the shape {kspace.shape}"
        )
    return DenseKspace(
        slices if slices.shape[2] == samples else slices.swapaxes(2, 3), header.encodings[0], header.sequence
    )


def _bart_dimensions(header: Location) -> list[int]:
    """The rest of a header holds the command line that made it, which can name the patient, and is never quoted."""
    if not header.identity():
        raise InputError("its header, the file of the same name that ends in .hdr, is missing")
    if not (found := re.search(rb"# *Dimensions\s*\n((?: *\d{1,9})+) *\r?$", read_fetched(header, 4096), re.MULTILINE)):
        raise InputError("its .hdr file states no dimensions")
    sizes = [int(size) for size in found[1].split()]
    return sizes + [1] * (_BART_SLICES + 1 - len(sizes))


def read_cfl(source: Location) -> DenseKspace:
    """Read a BART array. One plane of a 3D scan is taken as a slice. Errors leave the file unnamed."""
    sizes = _bart_dimensions(source.parent / f"{source.name[:-4]}.hdr")
    _require_size(sizes)
    if others := [axis for axis, size in enumerate(sizes) if size > 1 and axis > _BART_COILS and axis != _BART_SLICES]:
        raise InputError(f"it has {sizes[others[0]]} entries along dimension {others[0]}; keep one with `bart slice`")
    if len(plane := [size for size in sizes[:3] if size > 1]) != 2:
        kind = "a 3D scan" if len(plane) == 3 else "no Cartesian slice"
        raise InputError(f"{kind}, with the dimensions {sizes[:4]}; a 2D scan has its slices along dimension 13")
    if (size := size_of(source.identity())) != 8 * math.prod(sizes):
        raise InputError(f"it has {size:,} bytes, and its header needs {8 * math.prod(sizes):,}; it may be truncated")
    stored = np.frombuffer(source.read(), "<c8").reshape(sizes[_BART_SLICES], sizes[_BART_COILS], *plane[::-1])
    if sizes[0] > 1:
        return DenseKspace(stored.swapaxes(2, 3))
    # Both axes of such a plane are phase encoding. The one along which lines were skipped stays so.
    skipped = [np.count_nonzero(~stored.any((0, 1, axis))) for axis in (3, 2)]  # Along dimensions 2 and 1.
    readout = 2 if skipped[1] > skipped[0] else 1
    note = f"It is one plane of a 3D scan, and was taken as a slice with its readout along dimension {readout}."
    return DenseKspace(stored.swapaxes(2, 3) if readout == 1 else stored, notes=[note])
