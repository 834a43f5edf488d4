"""The one NIfTI reader and writer. World coordinates are RAS millimetres."""

import gzip
import io
import logging
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import nibabel as nib
import numpy as np
from nibabel.affines import voxel_sizes
from nibabel.spatialimages import HeaderDataError
from nibabel.wrapstruct import WrapStructError

from infra.errors import InputError
from infra.placeholders import read_fetched
from infra.storage import Location

MAX_VOXELS = 2**28
MAX_EXTENT_MM = 2000
MAX_HEAD_SCAN_MM = 400
"""No scan of a head has a wider field of view. This decides between two voxel sizes that one header gives."""
MAX_HEADER_BYTES = 2**26
SCANNER_SPACE = 1
"""The NIfTI code for the scanner's own coordinates. Code 0 means that a matrix is not set."""
_MILLIMETRES = {1: 1000.0, 3: 0.001}
"""The millimetres in a metre and in a micron, by their NIfTI unit codes. Any other code is read as millimetres."""


@dataclass(frozen=True)
class Geometry:
    """Where an image lies, as a result takes it over from its source. It holds JSON values only."""

    affine: list[list[float]]
    """The matrix from voxel indices to RAS millimetres: the sform if there is one, and otherwise the qform."""
    units: int = 2
    """The NIfTI code of the spatial unit that the file uses."""
    oriented: bool = True
    """Whether the file says where it lies. If not, `affine` gives only the voxel sizes and no code is written."""
    sform_code: int = SCANNER_SPACE
    qform_code: int = SCANNER_SPACE
    to_qform_space: list[list[float]] | None = None
    """The matrix from the sform's world to the qform's, in millimetres, if the two differ."""

    def with_affine(self, affine: np.ndarray) -> Self:
        """Return the geometry of another grid in the same world, such as a zero-filled or a permuted one."""
        return replace(self, affine=affine.tolist())


@dataclass(frozen=True)
class Header:
    """What a NIfTI header says about its image."""

    shape: tuple[int, ...]
    """There are at least three axes, and further ones only if they are longer than one."""
    geometry: Geometry
    is_complex: bool
    slice_axis: int | None
    """The axis across which the slices were acquired, if the header names it."""
    holds_integers: bool
    overflow_period: float
    """How much too low a voxel reads if it has overflowed a signed integer: 2^16 (or 2^8) times the file's slope."""
    sform_ignored: bool
    """Whether the file's sform is evidently broken, so that its qform was used instead."""

    @property
    def affine(self) -> np.ndarray:
        """The 4x4 matrix from voxel indices to RAS millimetres."""
        return np.array(self.geometry.affine)

    @property
    def spacing(self) -> np.ndarray:
        """The voxel sizes in millimetres."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def oriented(self) -> bool:
        return self.geometry.oriented

    @property
    def units(self) -> int:
        return self.geometry.units


@contextmanager
def _opened(location: Location, content: bytes) -> Iterator[io.BufferedIOBase]:
    try:
        stream = io.BytesIO(content)
        yield gzip.GzipFile(fileobj=stream) if content.startswith(b"\x1f\x8b") else stream
    except (EOFError, OSError, zlib.error, ValueError, OverflowError, HeaderDataError, WrapStructError):
        raise InputError(f"{location}: the file is truncated or damaged") from None


def _is_invertible(affine: np.ndarray) -> bool:
    return bool(np.isfinite(affine).all() and np.linalg.matrix_rank(affine[:3, :3]) == 3)


def _usable_qform(raw: Any) -> np.ndarray | None:
    try:
        qform = raw.get_qform(coded=True)[0]
    except (ValueError, HeaderDataError):  # Its quaternion is not a rotation.
        return None
    return qform if qform is not None and _is_invertible(qform) else None


def _sform_fault(raw: Any, shape: tuple[int, ...], millimetres: float) -> str:
    """Say what is evidently wrong with a header's sform, or return an empty string.

    An sform may differ from the header's voxel sizes, as after an affine registration. But columns of length one
    beside other voxel sizes are bare direction cosines, unless those sizes would be too large for a head.
    """
    if not _is_invertible(sform := raw.get_sform()):
        return "is singular or not finite"
    sizes = raw["pixdim"][1:4]
    is_bare = np.allclose(voxel_sizes(sform), 1, atol=1e-4) and not np.allclose(sizes, 1, atol=0.01)
    if is_bare and (sizes * millimetres * shape[:3]).max() <= MAX_HEAD_SCAN_MM:
        return f"lacks the voxel sizes, which the header gives as {' x '.join(f'{size:.3g}' for size in sizes)}"
    return ""


def _read_geometry(location: Location, raw: Any, shape: tuple[int, ...]) -> Geometry:
    units = int(raw["xyzt_units"]) % 8
    to_millimetres = np.diag([*[_MILLIMETRES.get(units, 1.0)] * 3, 1])
    sform_code, qform_code, qform = int(raw["sform_code"]), int(raw["qform_code"]), _usable_qform(raw)
    if sform_code and (fault := _sform_fault(raw, shape, to_millimetres[0, 0])):
        if qform is None:
            raise InputError(
                f"{location}: the header's voxel-to-world matrix (sform) {fault}, and there is no qform to use "
                "instead; repair the header, or convert the scan again"
            )
        sform_code = 0
    affine = to_millimetres @ (
        raw.get_sform() if sform_code else raw.get_qform() if qform_code else raw.get_base_affine()
    )
    if not _is_invertible(affine):
        raise InputError(f"{location}: the header's voxel-to-world matrix is singular or not finite")
    if (extent := (voxel_sizes(affine) * shape[:3]).max()) > MAX_EXTENT_MM:
        raise InputError(f"{location}: the header claims a field of view of {extent:.0f} mm; check its units")
    to_qform_space = None
    if qform is not None and not np.allclose(to_millimetres @ qform, affine, atol=1e-3):
        to_qform_space = (to_millimetres @ qform @ np.linalg.inv(affine)).tolist()
    oriented = bool(sform_code or qform_code)
    return Geometry(affine.tolist(), units, oriented, sform_code, 0 if qform is None else qform_code, to_qform_space)


def _parse(location: Location, stream: io.BufferedIOBase) -> tuple[Header, Any]:
    """Read the header at the start of a stream. Return it together with nibabel's own, which can read the voxels."""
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
    geometry, stored_type = _read_geometry(location, raw, shape), raw.get_data_dtype()
    header = Header(
        shape=shape,
        geometry=geometry,
        is_complex=stored_type.kind == "c",
        slice_axis=raw.get_dim_info()[2],
        holds_integers=stored_type.kind in "iu",
        overflow_period=2 ** min(16, 8 * stored_type.itemsize) * abs(raw.get_slope_inter()[0] or 1.0),
        sform_ignored=bool(raw["sform_code"]) and not geometry.sform_code,
    )
    return header, raw


def read_header(location: Location) -> Header:
    """Read an image's header from the first few kilobytes of its file."""
    with _opened(location, read_fetched(location, 16384)) as stream:
        return _parse(location, stream)[0]


def read_image(location: Location) -> tuple[np.ndarray, Header]:
    """Read an image as scaled float32 or complex64 voxels in storage order. NaN and infinity become zero."""
    read_header(location)  # A file past the limits is refused before it is fetched whole.
    with _opened(location, location.read()) as stream:
        header, raw = _parse(location, stream)
        voxels = raw.data_from_fileobj(stream)
        # gzip verifies its checksum only at the end, and damage can make the stream longer.
        if len(stream.read(MAX_HEADER_BYTES)) == MAX_HEADER_BYTES:
            raise InputError(f"{location}: the file holds far more than its header describes")
    voxels = np.array(voxels, np.complex64 if header.is_complex else np.float32).reshape(header.shape)
    return np.nan_to_num(voxels, copy=False, posinf=0, neginf=0), header


def make_image(voxels: np.ndarray, geometry: Geometry) -> nib.Nifti1Image:
    """Return an image under a fresh header, with its source's units, matrices and space codes.

    The two then overlay in any viewer, whether that goes by the sform or by the qform.
    """
    millimetres = _MILLIMETRES.get(geometry.units, 1.0)
    to_stored_units = np.diag([*[1 / millimetres] * 3, 1])
    sform = to_stored_units @ geometry.affine
    qform = to_stored_units @ (geometry.to_qform_space or np.eye(4)) @ geometry.affine
    header = nib.Nifti1Header()
    header.set_data_dtype(np.uint8 if voxels.dtype == bool else voxels.dtype)
    header.set_data_shape(voxels.shape)
    header.set_xyzt_units(geometry.units if geometry.units in _MILLIMETRES else "mm", "sec")
    header.set_sform(sform, geometry.sform_code)
    header.set_qform(qform, geometry.qform_code)
    if not np.allclose(header.get_qform(), qform, atol=1e-3 / millimetres):  # A qform cannot hold shear.
        header.set_sform(sform, geometry.sform_code or geometry.qform_code)
        header.set_qform(sform, 0)
    if not geometry.oriented:
        header["sform_code"] = header["qform_code"] = 0
    return nib.Nifti1Image(voxels.astype(header.get_data_dtype(), copy=False), header.get_best_affine(), header)


def image_bytes(image: nib.Nifti1Image) -> bytes:
    """Return the content of a `.nii.gz` file."""
    # Noisy floats have no repeats to find, and run-length coding packs the background three times faster.
    packer = zlib.compressobj(1, wbits=31, strategy=zlib.Z_RLE)
    return packer.compress(image.to_bytes()) + packer.flush()
