"""The grid of a raw scan's image, and where it lies in the patient."""

from dataclasses import dataclass

import numpy as np

from infra.errors import InputError
from infra.mrd_header import Encoding
from infra.nifti import Geometry

LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])
MAX_UNEVENNESS = 0.02
"""Slices may lie this share of their spacing away from an even stack."""
DIRECTIONS = ("read_dir", "phase_dir", "slice_dir")


@dataclass(frozen=True)
class Axis:
    """One axis of a slice. Sample `size // 2` is k = 0, and voxel `size // 2` lies at the slice's position."""

    size: int
    """The length of the Fourier transform, which spans the oversampled field of view."""
    kept: int
    """The number of voxels within the field of view that was asked for."""
    voxel_mm: float

    @property
    def window(self) -> slice:
        """The voxels that remain once the oversampling is cut off."""
        start = self.size // 2 - self.kept // 2
        return slice(start, start + self.kept)


def size_to_hold(frequencies: np.ndarray) -> int:
    """Return the smallest grid on which these frequencies are distinct and keep their sign."""
    return int(max(-2 * frequencies.min(), 2 * frequencies.max() + 1))


def slice_axes(encoding: Encoding, samples: np.ndarray, lines: np.ndarray) -> tuple[Axis, Axis]:
    """Return the readout and the phase axis for the measured frequencies.

    The scanner's interpolation is left out, but for a reduced phase resolution: that is reconstructed at the
    header's voxel size, as long as this is no finer than the readout's.
    """
    encoded, recon = encoding.encoded, encoding.recon

    def axis(number: int, size: int) -> Axis:
        voxel_mm = encoded.field_of_view_mm[number] / size
        return Axis(size, min(size, round(recon.field_of_view_mm[number] / voxel_mm)), voxel_mm)

    readout = axis(0, max(round(encoded.matrix[0]), size_to_hold(samples)))
    wanted_mm = max(recon.field_of_view_mm[1] / recon.matrix[1], readout.voxel_mm)
    sizes = round(encoded.matrix[1]), size_to_hold(lines), round(encoded.field_of_view_mm[1] / wanted_mm)
    return readout, axis(1, max(sizes))


def stack(heads: np.ndarray, axes: tuple[Axis, Axis], thickness_mm: float) -> tuple[np.ndarray, Geometry]:
    """Return the order of the slices, given one acquisition of each, and the geometry of [readout, phase, slice].

    A file without directions claims no orientation, and keeps the order of its counters.
    """
    directions = np.stack([heads[name] for name in DIRECTIONS], -1).astype(float)
    positions, sizes = heads["position"].astype(float), [axis.voxel_mm for axis in axes]
    thickness_mm = thickness_mm if thickness_mm > 0 else 1.0
    if not directions.any():
        return np.arange(len(heads)), Geometry(np.diag([*sizes, thickness_mm, 1]).tolist(), oriented=False)
    frame = directions[0]
    if not np.allclose(frame.T @ frame, np.eye(3), atol=0.01) or not np.isfinite(positions).all():
        raise InputError("its header is impossible: the directions are not perpendicular unit vectors at a position")
    if not np.allclose(directions, frame, atol=1e-3):
        raise InputError("its slices are not parallel, so they form no volume")
    order = np.argsort(positions @ frame[:, 2], kind="stable")
    positions, step = positions[order], frame[:, 2] * thickness_mm
    if len(order) > 1:
        step = (positions[-1] - positions[0]) / (len(order) - 1)
        if (spacing := step @ frame[:, 2]) < 0.01:
            raise InputError("its header is impossible: all slices lie at one position")
        if np.abs(np.diff(positions, axis=0) - step).max() > MAX_UNEVENNESS * spacing:
            raise InputError("its slices are unevenly spaced, so they form no volume; some may be missing")
    affine = np.eye(4)
    affine[:3, :3] = np.column_stack([frame[:, :2] * sizes, step])
    affine[:3, 3] = positions[0] - affine[:3, :2] @ [axis.kept // 2 for axis in axes]
    return order, Geometry((LPS_TO_RAS @ affine).tolist())
