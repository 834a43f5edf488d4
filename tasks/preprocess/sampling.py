"""How a T2w scan was sampled, and the fast scan on its zero-filled grid."""

from dataclasses import dataclass

import numpy as np
from scipy import signal

from infra.errors import InputError
from infra.nifti import Header
from models.kspace import measure_band, share_beyond
from tasks.cohort.scans import Scan
from tasks.cohort.volumes import Volume, acquisition_order, read_anatomy, stated_sampling

COARSE = 1.8
"""Voxels this many times longer along phase encoding than along readout have not been zero-filled."""
MAX_SHARE_BEYOND = 0.05


@dataclass(frozen=True)
class Acquired:
    volume: Volume
    """Arranged [slice, readout, phase]."""
    stored_affine: np.ndarray
    """Of the grid that results are written on."""
    units: int
    lines: int | None
    """How many lines a fast scan holds."""


def _find_phase_axis(scan: Scan, volume: Volume, header: Header) -> int:
    bands = {axis: measure_band(volume.voxels, axis) for axis in range(3)}
    limited = [axis for axis, lines in bands.items() if lines and lines < 0.55 * header.shape[axis]]
    if not limited:
        # On its own grid the phase axis is the coarse one, unless that could as well be the slice axis.
        coarse = np.flatnonzero(header.spacing > COARSE * header.spacing.min()).tolist()
        axial = int(np.abs(header.affine[2, :3] / header.spacing).argmax())
        limited = [axis for axis in coarse if axis != (axial if header.slice_axis is None else header.slice_axis)]
    if len(limited) != 1:
        raise InputError(
            f"{scan.location}: its spectrum shows no single under-sampled axis; "
            "give PhaseEncodingDirection and AcquisitionMatrixPE in its sidecar"
        )
    return limited[0]


def _zero_filled(volume: Volume, axis: int, size: int) -> Volume:
    stretch = np.ones(4)
    stretch[axis] = volume.voxels.shape[axis] / size
    return Volume(np.abs(signal.resample(volume.voxels, size, axis=axis)).astype(np.float32), volume.affine * stretch)


def read_t2(scan: Scan, fast: bool) -> Acquired:
    volume, header = read_anatomy(scan.location)
    phase_axis, slice_axis, lines = stated_sampling(scan)
    if fast:
        phase_axis = _find_phase_axis(scan, volume, header) if phase_axis is None else phase_axis
        size, finest = header.shape[phase_axis], np.delete(header.spacing, phase_axis).min()
        measured = measure_band(volume.voxels, phase_axis)
        if header.spacing[phase_axis] > COARSE * finest:
            volume = _zero_filled(volume, phase_axis, round(size * header.spacing[phase_axis] / finest))
            lines = min(size, lines or measured or size)
        elif lines and measured and abs(lines - measured) > max(2, 0.2 * lines):
            raise InputError(f"{scan.location}: its sidecar says {lines} lines, but its spectrum holds {measured}")
        elif not (lines := lines or measured):
            raise InputError(f"{scan.location}: its spectrum shows no under-sampling; give AcquisitionMatrixPE")
        elif not measured and share_beyond(volume.voxels, phase_axis, lines) > MAX_SHARE_BEYOND:
            raise InputError(
                f"{scan.location}: its sidecar says {lines} lines along {'ijk'[phase_axis]}, but its spectrum is wider"
            )
    arrangement = acquisition_order(volume, phase_axis, header.slice_axis if slice_axis is None else slice_axis)
    return Acquired(volume.rearranged(arrangement), volume.affine, header.units, lines if fast else None)
