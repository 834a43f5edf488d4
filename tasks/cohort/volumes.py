"""Anatomical images in one arrangement, [slice, readout, phase], whatever order their files store."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from nibabel import orientations

from infra.errors import InputError
from infra.nifti import Header, read_header, read_image
from infra.storage import Location
from tasks.cohort.scans import Scan

THICK = 1.15
"""An axis is the slice axis when its voxels are this much longer than both others'."""
MIN_SIDE = 16


@dataclass(frozen=True)
class Volume:
    voxels: np.ndarray
    affine: np.ndarray

    @property
    def spacing(self) -> np.ndarray:
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def voxel_litres(self) -> float:
        return float(abs(np.linalg.det(self.affine[:3, :3]))) / 1e6

    def with_voxels(self, voxels: np.ndarray) -> Self:
        return type(self)(voxels, self.affine)

    def shares_grid(self, other: "Volume") -> bool:
        return self.voxels.shape == other.voxels.shape and np.allclose(self.affine, other.affine, atol=2e-3)

    def _copied(self) -> Self:
        return self.with_voxels(np.ascontiguousarray(self.voxels))

    def _viewed(self, arrangement: np.ndarray) -> Self:
        voxels = orientations.apply_orientation(self.voxels, arrangement)
        return type(self)(voxels, self.affine @ orientations.inv_ornt_aff(arrangement, self.voxels.shape))

    def rearranged(self, arrangement: np.ndarray) -> Self:
        """`arrangement` gives, for each present axis, its new place and direction."""
        return self._viewed(arrangement)._copied()

    def viewed_like(self, affine: np.ndarray) -> Self:
        """With the axis order and directions of a grid that it is parallel to, and without a copy."""
        return self._viewed(orientations.io_orientation(np.linalg.solve(affine, self.affine)))

    def arranged_like(self, affine: np.ndarray) -> Self:
        return self.viewed_like(affine)._copied()


def require_anatomy(location: Location, header: Header, fourth_axis: int | None = None) -> None:
    """Refuse, from its header, what cannot be an anatomical volume."""
    if header.shape[3:] != ((fourth_axis,) if fourth_axis else ()):
        raise InputError(f"{location}: a 4D image of shape {header.shape}, where one volume is needed; split it")
    if sorted(header.shape[:3])[1] < MIN_SIDE:
        raise InputError(f"{location}: too small for anatomy, at {header.shape} voxels")
    if not header.oriented:
        raise InputError(f"{location}: no orientation (neither qform nor sform), so left and right are unknown")


def read_anatomy(location: Location, fourth_axis: int | None = None) -> tuple[Volume, Header]:
    """A magnitude image in storage order. Negative values, which interpolation leaves, become zero."""
    require_anatomy(location, read_header(location), fourth_axis)
    voxels, header = read_image(location)
    voxels = np.abs(voxels) if header.is_complex else np.maximum(voxels, 0, out=voxels)
    if not voxels.any():
        raise InputError(f"{location}: the image is empty: no voxel is above zero")
    return Volume(voxels, header.affine), header


def _stated_axis(location: Location, metadata: dict[str, Any], key: str) -> int | None:
    if (value := metadata.get(key)) is None:
        return None
    if (letter := str(value).strip().lower().rstrip("-")) not in ("i", "j", "k"):
        raise InputError(f"{location}: its sidecar's {key} is {value!r}, and must be i, j or k")
    return "ijk".index(letter)


def stated_sampling(scan: Scan) -> tuple[int | None, int | None, int | None]:
    """The phase axis, the slice axis and the number of lines, as far as the sidecars give them."""
    metadata = scan.metadata()
    key = "PhaseEncodingDirection" if "PhaseEncodingDirection" in metadata else "PhaseEncodingAxis"
    lines = metadata.get("AcquisitionMatrixPE")
    if lines is not None and not (str(lines).strip().removesuffix(".0").isdecimal() and float(lines) > 0):
        raise InputError(f"{scan.location}: its sidecar's AcquisitionMatrixPE is {lines!r}, and must be a count")
    axes = (_stated_axis(scan.location, metadata, name) for name in (key, "SliceEncodingDirection"))
    return next(axes), next(axes), lines and int(float(lines))


def acquisition_order(volume: Volume, phase_axis: int | None = None, slice_axis: int | None = None) -> np.ndarray:
    """The arrangement to [slice, readout, phase], each running towards right, anterior or superior.

    Slices lie across the thickest axis, else the stated one, else they are axial. Unless stated, phase
    encoding runs anterior-posterior, and left-right in coronal slices.
    """
    world, direction = orientations.io_orientation(volume.affine).T
    free = [axis for axis in range(3) if axis != phase_axis]
    thinner, thickest = sorted(free, key=lambda axis: volume.spacing[axis])[-2:]
    if volume.spacing[thickest] > THICK * volume.spacing[thinner]:
        slice_axis = thickest
    elif slice_axis not in free:
        slice_axis = max(free, key=lambda axis: world[axis])
    in_plane = [axis for axis in range(3) if axis != slice_axis]
    if phase_axis is None:
        phase_axis = min(in_plane, key=lambda axis: (1, 0, 2)[int(world[axis])])
    places = [0 if axis == slice_axis else 2 if axis == phase_axis else 1 for axis in range(3)]
    return np.column_stack([places, direction])


def read_slices(location: Location) -> Volume:
    volume, header = read_anatomy(location)
    return volume.rearranged(acquisition_order(volume, slice_axis=header.slice_axis))


def foreground(voxels: np.ndarray) -> np.ndarray:
    """What is brighter than the background noise."""
    sample = voxels.ravel()[::7]
    return voxels > 0.12 * np.percentile(sample[sample >= sample.mean()], 75)
