"""Anatomical images in one arrangement, [slice, readout, phase], whatever order their files store."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from nibabel import orientations

from infra.errors import InputError
from infra.nifti import Header, read_header, read_image
from infra.storage import Location
from tasks.cohort.voxel_values import ValueFigures, negative_share, remove_spikes, undo_overflow

THICK_SLICE_RATIO = 1.15
"""An axis is the slice axis when its voxels are this much longer than both others'."""
MIN_SIDE = 16
"""An anatomical image has at least this many voxels along two of its axes."""


@dataclass(frozen=True)
class Volume:
    """An array of voxels, with the 4x4 matrix from its indices to RAS millimetres."""

    voxels: np.ndarray
    affine: np.ndarray

    @property
    def spacing(self) -> np.ndarray:
        """The voxel sizes in millimetres."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def voxel_litres(self) -> float:
        """The volume of one voxel in litres."""
        return float(abs(np.linalg.det(self.affine[:3, :3]))) / 1e6

    def with_voxels(self, voxels: np.ndarray) -> Self:
        """Put other voxels on this grid."""
        return type(self)(voxels, self.affine)

    def shares_grid(self, other: "Volume") -> bool:
        """Say whether both volumes have the same shape and position."""
        return self.voxels.shape == other.voxels.shape and np.allclose(self.affine, other.affine, atol=2e-3)

    def _copied(self) -> Self:
        return self.with_voxels(np.ascontiguousarray(self.voxels))

    def _viewed(self, arrangement: np.ndarray) -> Self:
        voxels = orientations.apply_orientation(self.voxels, arrangement)
        return type(self)(voxels, self.affine @ orientations.inv_ornt_aff(arrangement, self.voxels.shape))

    def rearranged(self, arrangement: np.ndarray) -> Self:
        """Permute and flip the axes. `arrangement` gives each present axis its new place and direction."""
        return self._viewed(arrangement)._copied()

    def viewed_like(self, affine: np.ndarray) -> Self:
        """Return a view with the axis order and directions of the parallel grid `affine`."""
        return self._viewed(orientations.io_orientation(np.linalg.solve(affine, self.affine)))

    def arranged_like(self, affine: np.ndarray) -> Self:
        """Return a contiguous copy with the axis order and directions of the parallel grid `affine`."""
        return self.viewed_like(affine)._copied()


def require_anatomy(location: Location, header: Header, fourth_axis: int | None = None) -> None:
    """Refuse, from its header, what cannot be an anatomical volume."""
    if header.shape[3:] != ((fourth_axis,) if fourth_axis else ()):
        raise InputError(f"{location}: a 4D image of shape {header.shape}, where one volume is needed; split it")
    if sorted(header.shape[:3])[1] < MIN_SIDE:
        raise InputError(f"{location}: too small for anatomy, at {header.shape} voxels")
    if not header.oriented:
        raise InputError(f"{location}: no orientation (neither qform nor sform), so left and right are unknown")


@dataclass(frozen=True)
class Magnitude:
    """An anatomical image as the reader corrected it."""

    volume: Volume
    """The image in the order that its file stores."""
    header: Header
    figures: ValueFigures
    doubts: list[str]
    """What is unusual about the image's values, in words."""

    def in_slices(self) -> Volume:
        """Arrange the image as [slice, readout, phase], going by its header alone."""
        return self.volume.rearranged(acquisition_order(self.volume, slice_axis=self.header.slice_axis))


def _read_voxels(location: Location, fourth_axis: int | None) -> tuple[np.ndarray, Header]:
    require_anatomy(location, read_header(location), fourth_axis)
    voxels, header = read_image(location)
    voxels = np.abs(voxels) if header.is_complex else voxels
    if voxels.max() <= 0:
        raise InputError(f"{location}: the image is empty: no voxel is above zero")
    return voxels, header


def read_magnitude(location: Location, fourth_axis: int | None = None) -> Magnitude:
    """Read an anatomical image, undoing integer overflow and removing isolated spikes.

    The few negative values that interpolation leaves become zero, and an image with many is refused.
    `fourth_axis` is the number of echoes that the file must hold, if it holds several.
    """
    voxels, header = _read_voxels(location, fourth_axis)
    overflowed, negative = undo_overflow(voxels, header), negative_share(voxels)
    np.maximum(voxels, 0, out=voxels)
    spikes = sum(map(remove_spikes, np.moveaxis(voxels, 3, 0) if fourth_axis else [voxels]))
    figures = ValueFigures(
        overflowed_voxels=overflowed, spikes=spikes, negative_share=negative, sform_ignored=header.sform_ignored
    )
    return Magnitude(Volume(voxels, header.affine), header, figures, figures.judge(location).doubts)


def read_map(location: Location) -> tuple[Volume, Header]:
    """Read a mask or a quantitative map in the order that its file stores. Negative values become zero."""
    voxels, header = _read_voxels(location, None)
    return Volume(np.maximum(voxels, 0, out=voxels), header.affine), header


def read_anatomy(location: Location, fourth_axis: int | None = None) -> tuple[Volume, Header]:
    """Return the volume and the header of `read_magnitude`."""
    image = read_magnitude(location, fourth_axis)
    return image.volume, image.header


def acquisition_order(volume: Volume, phase_axis: int | None = None, slice_axis: int | None = None) -> np.ndarray:
    """Return the arrangement to [slice, readout, phase], each running towards right, anterior or superior.

    Slices lie across the thickest axis, else the stated one, else they are axial. Unless stated, phase
    encoding runs anterior-posterior, and left-right in coronal slices.
    """
    world, direction = orientations.io_orientation(volume.affine).T
    free = [axis for axis in range(3) if axis != phase_axis]
    thinner, thickest = sorted(free, key=lambda axis: volume.spacing[axis])[-2:]
    if volume.spacing[thickest] > THICK_SLICE_RATIO * volume.spacing[thinner]:
        slice_axis = thickest
    elif slice_axis not in free:
        slice_axis = max(free, key=lambda axis: world[axis])
    in_plane = [axis for axis in range(3) if axis != slice_axis]
    if phase_axis is None:
        phase_axis = min(in_plane, key=lambda axis: (1, 0, 2)[int(world[axis])])
    places = [0 if axis == slice_axis else 2 if axis == phase_axis else 1 for axis in range(3)]
    return np.column_stack([places, direction])


def read_slices(location: Location) -> Volume:
    """Read an anatomical image as [slice, readout, phase]."""
    return read_magnitude(location).in_slices()


def foreground(voxels: np.ndarray) -> np.ndarray:
    """Mark the voxels that are brighter than the background noise."""
    sample = voxels.ravel()[::7]
    return voxels > 0.12 * np.percentile(sample[sample >= sample.mean()], 75)
