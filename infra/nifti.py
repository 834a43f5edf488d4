"""The one NIfTI reader and writer. World coordinates are RAS millimetres."""

import gzip
import io
import logging
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.spatialimages import HeaderDataError
from nibabel.wrapstruct import WrapStructError

from infra.errors import InputError
from infra.storage import Location

MAX_VOXELS = 2**28
MAX_EXTENT_MM = 2000
MAX_HEADER_BYTES = 2**26
_MILLIMETRES = {1: 1000.0, 3: 0.001}  # By NIfTI unit code: metres and microns.


@dataclass(frozen=True)
class Geometry:
    """Where an image lies, as a result takes it over from its source. It holds JSON values only."""

    affine: list[list[float]]
    """From voxel indices to RAS millimetres."""
    units: int = 2
    """The NIfTI code of the spatial unit that the file uses."""
    oriented: bool = True


@dataclass(frozen=True)
class Header:
    shape: tuple[int, ...]
    """At least three axes; further ones only where they are longer than one."""
    affine: np.ndarray
    oriented: bool
    """Whether the file says where it lies in the scanner."""
    is_complex: bool
    slice_axis: int | None
    units: int

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.affine.tolist(), self.units, self.oriented)

    @property
    def spacing(self) -> np.ndarray:
        return np.linalg.norm(self.affine[:3, :3], axis=0)


@contextmanager
def _opened(location: Location, content: bytes) -> Iterator[io.BufferedIOBase]:
    try:
        stream = io.BytesIO(content)
        yield gzip.GzipFile(fileobj=stream) if content.startswith(b"\x1f\x8b") else stream
    except (EOFError, OSError, zlib.error, ValueError, OverflowError, HeaderDataError, WrapStructError):
        raise InputError(f"{location}: the file is truncated or damaged") from None


def _parse(location: Location, stream: io.BufferedIOBase) -> tuple[Header, Any]:
    start = stream.read(nib.Nifti2Header.sizeof_hdr)
    kinds = [kind for kind in (nib.Nifti2Header, nib.Nifti1Header) if kind.may_contain_header(start)]
    if not kinds:
        raise InputError(f"{location}: not a NIfTI file, or truncated within its header")
    raw = kinds[0](start[: kinds[0].sizeof_hdr], check=False)
    raw.check_fix(logger=logging.getLogger(__name__), error_level=logging.ERROR)
    stored = tuple(int(size) for size in raw.get_data_shape())
    if not stored or min(stored) < 1:
        raise InputError(f"{location}: the image has no voxels")
    if math.prod(stored) > MAX_VOXELS or raw.get_data_offset() > MAX_HEADER_BYTES:
        raise InputError(f"{location}: the header claims {stored} voxels, past the limit of {MAX_VOXELS:,}")
    if raw.get_data_dtype().kind not in "iufc":
        raise InputError(f"{location}: holds colour or other non-numeric voxels")
    shape = (*stored, 1, 1)[:3] + tuple(size for size in stored[3:] if size > 1)
    units = int(raw["xyzt_units"]) % 8
    affine = raw.get_best_affine()
    affine[:3] *= _MILLIMETRES.get(units, 1.0)
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise InputError(f"{location}: the header's voxel-to-world matrix is singular or not finite")
    oriented = bool(raw["sform_code"] or raw["qform_code"])
    header = Header(shape, affine, oriented, raw.get_data_dtype().kind == "c", raw.get_dim_info()[2], units)
    if (extent := (header.spacing * shape[:3]).max()) > MAX_EXTENT_MM:
        raise InputError(f"{location}: the header claims a field of view of {extent:.0f} mm; check its units")
    return header, raw


def read_header(location: Location) -> Header:
    """Reads only the first few kilobytes."""
    with _opened(location, location.read(16384)) as stream:
        return _parse(location, stream)[0]


def read_image(location: Location) -> tuple[np.ndarray, Header]:
    """Scaled float32 or complex64 voxels in storage order, with zero for NaN and infinity."""
    read_header(location)
    with _opened(location, location.read()) as stream:
        header, raw = _parse(location, stream)
        voxels = raw.data_from_fileobj(stream)
        # gzip verifies its checksum only at the end, and damage can make the stream longer.
        if len(stream.read(MAX_HEADER_BYTES)) == MAX_HEADER_BYTES:
            raise InputError(f"{location}: the file holds far more than its header describes")
    voxels = np.array(voxels, np.complex64 if header.is_complex else np.float32).reshape(header.shape)
    return np.nan_to_num(voxels, copy=False, posinf=0, neginf=0), header


def make_image(voxels: np.ndarray, geometry: Geometry) -> nib.Nifti1Image:
    """Return an image under a fresh header, in its source's units so that the two overlay in any viewer."""
    units, stored = geometry.units, np.array(geometry.affine)
    stored[:3] /= _MILLIMETRES.get(units, 1.0)
    image = nib.Nifti1Image(voxels.astype(np.uint8) if voxels.dtype == bool else voxels, stored)
    image.header.set_xyzt_units(units if units in _MILLIMETRES else "mm", "sec")
    image.set_sform(stored, "scanner")
    image.set_qform(stored, "scanner")
    if not np.allclose(image.get_qform(), stored, atol=1e-3 / _MILLIMETRES.get(units, 1.0)):
        image.set_qform(None, 0)  # A qform cannot hold shear.
    if not geometry.oriented:
        image = nib.Nifti1Image(image.dataobj, None, image.header)
        image.header["sform_code"] = image.header["qform_code"] = 0
    return image


def image_bytes(image: nib.Nifti1Image) -> bytes:
    """Return the content of a `.nii.gz` file."""
    # Noisy floats have no repeats to find, and run-length coding packs the background three times faster.
    packer = zlib.compressobj(1, wbits=31, strategy=zlib.Z_RLE)
    return packer.compress(image.to_bytes()) + packer.flush()


def write_image(
    location: Location, voxels: np.ndarray, affine: np.ndarray, units: int = 2, oriented: bool = True
) -> None:
    location.write(image_bytes(make_image(voxels, Geometry(affine.tolist(), units, oriented))))
