"""Reading a T2w scan as it comes, and establishing how it was sampled."""

from dataclasses import dataclass

import numpy as np

from infra.errors import InputError
from models.preprocessing.band import interpolate_magnitude, measure_band, share_beyond
from models.preprocessing.kspace_filter import estimate_filter, remove_filter
from models.recon.sampling import Band, central_lines
from tasks.anatomy.acquisition import Acquisition, AxisSource
from tasks.cohort.scans import Scan
from tasks.cohort.sidecars import require_t2_weighting, stated_sampling
from tasks.cohort.volumes import Magnitude, Volume, acquisition_order, read_magnitude

COARSE = 1.2
"""A fast scan is zero-filled to square pixels if they are this many times longer along phase encoding."""
SURELY_COARSE = 1.8
"""No full scan has pixels this many times longer than wide."""
INTERPOLATED = 0.68
"""An axis counts as interpolated if its band fills less of the grid than this. Filters alone narrow it to 0.73."""
NARROW = 0.75
"""An under-sampled axis fills less of the grid than this."""
BOX_SIDES = 1.3
"""The two sides of a central box fill the same share of their axes, within this factor."""
LINES_TOLERANCE = 0.2
"""The spectrum confirms a stated number of lines if it differs by no more than this share, or by two lines."""
MAX_SHARE_BEYOND = 0.05
MAX_LEAK = 0.6
"""Beyond its band a fast scan has less than this share of the amplitude that it has along the readout."""
ADVICE = "give PhaseEncodingDirection and AcquisitionMatrixPE in its sidecar"


@dataclass(frozen=True)
class Acquired:
    """A T2w scan on the grid that it is prepared on."""

    volume: Volume
    """Indexed [slice, readout, phase]. A fast scan is zero-filled, and free of its k-space filter."""
    source: Magnitude
    """The scan as it is stored."""
    result_affine: np.ndarray
    """The same grid as `volume`, in the storage order of the file."""
    band: Band
    """What a fast scan holds, or what is to be kept of a full one."""
    acquisition: Acquisition
    filter_misfit: float | None = None


def _axis_from_dicom(scan: Scan, volume: Volume) -> int | None:
    """Return the voxel axis along which DICOM's rows or columns were phase-encoded.

    "ROW" and "COL" are no voxel axes, since converters reorient 3D volumes. DICOM's direction cosines place them.
    """
    metadata = scan.metadata()
    try:
        cosines = np.array(metadata["ImageOrientationPatientDICOM"], float).reshape(2, 3)
        direction = cosines[["ROW", "COL"].index(str(metadata["InPlanePhaseEncodingDirectionDICOM"])[:3])]
    except (KeyError, TypeError, ValueError):
        return None
    alignment = np.abs(direction * (-1, -1, 1) @ volume.affine[:3, :3] / volume.spacing)  # DICOM's world is LPS.
    return int(alignment.argmax()) if alignment.max() > 0.8 else None


def _arranged(volume: Volume, phase_axis: int | None, slice_axis: int | None) -> tuple[Volume, list[int]]:
    """Return a volume as [slice, readout, phase], with the axes of the file that these were."""
    arrangement = acquisition_order(volume, phase_axis, slice_axis)
    return volume.rearranged(arrangement), arrangement[:, 0].argsort().tolist()


def _acquired_points(size: int, measured: int | None) -> int:
    """Return the number of points that were acquired along an axis of `size` voxels."""
    return measured if measured and measured < INTERPOLATED * size else size


def _lines_at_square_pixels(volume: Volume, samples: int) -> int:
    extent = volume.spacing * volume.voxels.shape
    return int(min(volume.voxels.shape[2], round(samples * extent[2] / extent[1])))


def read_full(scan: Scan, ratio: float, box: bool) -> Acquired:
    """Read a full T2w, and choose the central 1 / `ratio` of what it acquired."""
    require_t2_weighting(scan)
    image, stated = read_magnitude(scan.location), stated_sampling(scan)
    axis, source = stated.phase_axis, "sidecar"
    if axis is None:
        axis = _axis_from_dicom(scan, image.volume)
        source = "assumed" if axis is None else "DICOM orientation"
    slice_axis = image.header.slice_axis if stated.slice_axis is None else stated.slice_axis
    volume, axes = _arranged(image.volume, axis, slice_axis)
    _, height, width = volume.voxels.shape
    samples = _acquired_points(height, measure_band(volume.voxels, 1))
    full_lines = min(width, stated.lines or (_lines_at_square_pixels(volume, samples) if samples < height else width))
    side = ratio**0.5 if box else ratio
    band = central_lines(samples, side) if box else height, central_lines(full_lines, side)
    acquisition = Acquisition.model_validate(
        {
            "retrospective": True,
            "phase_axis": "ijk"[axes[2]],
            "phase_axis_source": source,
            "lines": band[1],
            "full_lines": full_lines,
            "full_lines_source": "sidecar" if stated.lines else "square pixels",
            "readout_share": band[0] / samples if box else 1,
            "interpolation": 1 if box else height / samples,
            "stated_lines": stated.lines,
        }
    )
    return Acquired(volume, image, image.volume.affine, band, acquisition)


def _narrowest_axes(scan: Scan, stored: Volume, bands: list[int | None]) -> list[int]:
    """Return the axis whose spectrum is zero-filled most, or the two sides of a central box."""
    shares = np.array([(lines or size) / size for lines, size in zip(bands, stored.voxels.shape, strict=True)])
    axes = [int(axis) for axis in shares.argsort() if shares[axis] < min(NARROW, BOX_SIDES * shares.min())]
    if len(axes) == 1 or scan.metadata().get("MRAcquisitionType") == "2D":
        # Only a box under-samples two axes, so a scan's sharpest axis was merely interpolated.
        return [axis for axis in axes if axis != (stored.spacing / shares).argmin()][:1]
    return axes


def _find_phase_axis(scan: Scan, image: Magnitude, narrow: list[int]) -> tuple[int, AxisSource]:
    spacing, slice_axis = image.header.spacing, image.header.slice_axis
    if len(narrow) in (1, 2):  # Of a box, either side will do.
        return max(narrow, key=lambda axis: spacing[axis] > COARSE * spacing.min()), "spectrum"
    if (axis := _axis_from_dicom(scan, image.volume)) is not None:
        return axis, "DICOM orientation"
    # On its own grid the phase axis is the coarse one, unless that could as well be the slice axis.
    if slice_axis is None:
        slice_axis = int(np.abs(image.header.affine[2, :3] / spacing).argmax())
    coarse = [axis for axis in range(3) if spacing[axis] > SURELY_COARSE * spacing.min() and axis != slice_axis]
    if len(coarse) != 1:
        raise InputError(f"{scan.location}: its spectrum shows no single under-sampled axis; {ADVICE}")
    return coarse[0], "voxel size"


def _agreed_lines(scan: Scan, stated: int | None, measured: int | None, stored: int, is_coarse: bool) -> int:
    """Return the number of lines, if the sidecar and the spectrum establish one between them."""
    if stated and is_coarse:
        stated = min(stated, stored)
    if stated and measured and abs(stated - measured) > max(2, LINES_TOLERANCE * stated):
        raise InputError(f"{scan.location}: its sidecar says {stated} lines, but its spectrum holds {measured}")
    if not (stated or measured or is_coarse):
        raise InputError(f"{scan.location}: its spectrum shows no under-sampling; {ADVICE}")
    return min(stored, stated or measured or stored)


def _on_square_pixels(volume: Volume, axis: int, pixel_mm: float, lines: int) -> Volume:
    stored = volume.voxels.shape[axis]
    size, stretch = round(stored * volume.spacing[axis] / pixel_mm), np.ones(4)
    stretch[axis] = stored / size
    return Volume(interpolate_magnitude(volume.voxels, axis, size, lines).astype(np.float32), volume.affine * stretch)


def read_fast(scan: Scan) -> Acquired:
    """Read a fast T2w, check its sidecar against its spectrum, and undo what the scanner did to the measured lines."""
    require_t2_weighting(scan)
    image, stated = read_magnitude(scan.location), stated_sampling(scan)
    stored, shape = image.volume, image.volume.voxels.shape
    bands = [measure_band(stored.voxels, axis) for axis in range(3)]
    narrow = _narrowest_axes(scan, stored, bands)
    axis, source = (
        (stated.phase_axis, "sidecar") if stated.phase_axis is not None else _find_phase_axis(scan, image, narrow)
    )
    pixel_mm = float(np.delete(stored.spacing, axis).min())
    is_coarse = bool(stored.spacing[axis] > COARSE * pixel_mm)
    lines = _agreed_lines(scan, stated.lines, bands[axis], shape[axis], is_coarse)
    filled = _on_square_pixels(stored, axis, pixel_mm, lines) if is_coarse else stored
    slice_axis = image.header.slice_axis if stated.slice_axis is None else stated.slice_axis
    may_be_box = len(narrow) == 2 and axis in narrow and not is_coarse
    volume, axes = _arranged(filled, axis, 3 - sum(narrow) if may_be_box else slice_axis)
    is_box, height = may_be_box and axes[1] in narrow, volume.voxels.shape[1]
    samples = height if is_box else _acquired_points(height, bands[axes[1]])
    band = (bands[axes[1]] or height) if is_box else height, lines

    window = None if is_box else estimate_filter(volume.voxels, volume.spacing, lines, samples)
    is_wider = share_beyond(stored.voxels, axis, lines) > MAX_SHARE_BEYOND or (window and window.leak > MAX_LEAK)
    if is_wider and not bands[axis]:
        raise InputError(
            f"{scan.location}: its sidecar says {lines} lines along {'ijk'[axis]}, but its spectrum is wider, as that "
            "of a full scan or of lines that are not central is"
        )
    if window and window.window != "none":
        volume = volume.with_voxels(remove_filter(volume.voxels, lines, window.gains))
        band = height, 2 * len(window.gains) - 1
    acquisition = Acquisition.model_validate(
        {
            "retrospective": False,
            "phase_axis": "ijk"[axis],
            "phase_axis_source": source,
            "lines": lines,
            "full_lines": volume.voxels.shape[2] if is_box else _lines_at_square_pixels(volume, samples),
            "full_lines_source": "square pixels",
            "readout_share": band[0] / height,
            "interpolation": height / samples,
            "stated_lines": stated.lines,
            "measured_lines": bands[axis],
            "window": window and window.window,
            "window_gains": window.gains.round(3).tolist() if window and window.window != "none" else [],
        }
    )
    return Acquired(volume, image, filled.affine, band, acquisition, window.misfit if window else None)
