"""How a T2w scan was sampled, and the fast scan on its zero-filled grid."""

from dataclasses import dataclass

import numpy as np
from scipy import signal

from infra.errors import InputError
from infra.nifti import Header
from models.recon.sampling import Band, measure_band, share_beyond
from tasks.cohort.scans import Scan
from tasks.cohort.sidecars import stated_sampling
from tasks.cohort.volumes import Volume, acquisition_order, read_anatomy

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
    band: Band | None
    """What a fast scan holds."""


def _narrow_bands(volume: Volume) -> dict[int, int]:
    """The lines along each axis whose spectrum is zero-filled, the most zero-filled axis first."""
    bands = {axis: lines for axis in range(3) if (lines := measure_band(volume.voxels, axis))}
    shares = {axis: lines / volume.voxels.shape[axis] for axis, lines in bands.items()}
    # Scanners often interpolate an axis up to twofold. That counts only as one side of a square box.
    limit = np.clip(1.3 * min(shares.values(), default=0), 0.45, 0.75)
    return {axis: bands[axis] for axis in sorted(bands, key=shares.__getitem__) if shares[axis] < limit}


def _find_phase_axis(scan: Scan, header: Header, limited: list[int]) -> int:
    if len(limited) == 2:  # A box, of which either side will do.
        return limited[0]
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
    narrow = _narrow_bands(volume) if fast else {}
    if fast:
        phase_axis = _find_phase_axis(scan, header, list(narrow)) if phase_axis is None else phase_axis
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
    if len(narrow) == 2 and phase_axis in narrow:
        slice_axis = 3 - sum(narrow)  # The box lies within the slices.
    arrangement = acquisition_order(volume, phase_axis, header.slice_axis if slice_axis is None else slice_axis)
    readout_axis = arrangement[:, 0].tolist().index(1)
    band = (narrow.get(readout_axis, header.shape[readout_axis]), lines) if fast and lines else None
    return Acquired(volume.rearranged(arrangement), volume.affine, header.units, band)
