"""Which acquisitions of a measurement are image lines and calibration lines, and of which slice."""

from dataclasses import dataclass

import numpy as np

from infra.errors import InputError
from infra.mrd import Flag, Measurement
from infra.mrd_header import Encoding
from infra.nifti import MAX_EXTENT_MM

MAX_MATRIX = 2048
"""The limit on the encoded matrix, which includes the oversampling."""
MIN_MATRIX = 16
MAX_SLICES = 512
_SERIES = {"contrast": "echoes", "phase": "cardiac phases", "repetition": "repetitions", "set": "sets"}
"""Counters that tell images apart which share their line numbers. Only `average` may be averaged."""
_ONLY_2D = "only 2D multi-slice Cartesian scans can be reconstructed"


def require_cartesian(measurement: Measurement) -> Encoding:
    """Return the image's encoding. What its header already rules out is refused without reading an acquisition."""
    encoding, source = measurement.header.encodings[0], measurement.location
    if encoding.trajectory != "cartesian":
        raise InputError(f"{source}: a non-Cartesian scan (its trajectory is '{encoding.trajectory}'); {_ONLY_2D}")
    if (partitions := encoding.encoded.matrix[2]) > 1:
        raise InputError(f"{source}: a 3D scan with {partitions:.0f} partitions; {_ONLY_2D}")
    for name, space in (("encoded", encoding.encoded), ("recon", encoding.recon)):
        matrix, extent = space.matrix[:2], space.field_of_view_mm[:2]
        if not all(1 <= size <= MAX_MATRIX for size in matrix) or not all(1 <= mm <= MAX_EXTENT_MM for mm in extent):
            raise InputError(
                f"{source}: its header is impossible: the {name} space has a matrix of {matrix[0]:g} x {matrix[1]:g} "
                f"over {extent[0]:g} x {extent[1]:g} mm, and the limits are {MAX_MATRIX} and 1 to {MAX_EXTENT_MM} mm"
            )
    return encoding


@dataclass(frozen=True)
class Sorted:
    """The numbers of a measurement's acquisitions, by the counter of their slice."""

    image: dict[int, np.ndarray]
    reference: dict[int, np.ndarray]
    """The lines of a separate calibration scan. It has another contrast, so they never join the image's lines."""


def _by_slice(measurement: Measurement, numbers: np.ndarray) -> dict[int, np.ndarray]:
    heads, source = measurement.heads[numbers], measurement.location
    counters = heads["idx"]
    if len(partitions := np.unique(counters["kspace_encode_step_2"])) > 1:
        raise InputError(f"{source}: a 3D scan with {len(partitions)} partitions; {_ONLY_2D}")
    for counter, name in _SERIES.items():
        if len(values := np.unique(counters[counter])) > 1:
            raise InputError(f"{source}: it holds {len(values)} {name} (the counter '{counter}'); keep one in a file")
    layouts = [heads[name] for name in ("number_of_samples", "discard_pre", "discard_post", "encoding_space_ref")]
    if len(np.unique(np.column_stack(layouts), axis=0)) > 1:
        raise InputError(
            f"{source}: its lines differ in length or encoding; navigator or reference scans may lack their flags"
        )
    places = np.column_stack([counters[name] for name in ("slice", "kspace_encode_step_1", "average")])
    distinct, counts = np.unique(places, axis=0, return_counts=True)
    if (counts > 1).any():
        level, line, _ = distinct[counts.argmax()]
        raise InputError(
            f"{source}: {counts.max()} readouts claim line {line} of slice {level}; it may be a 3D scan without "
            "partition numbers, or hold stabilisation scans without their flags, as older converters write them"
        )
    if len(levels := np.unique(counters["slice"])) > MAX_SLICES:
        raise InputError(f"{source}: {len(levels)} slices, past the limit of {MAX_SLICES}")
    return {int(level): numbers[counters["slice"] == level] for level in levels}


def sort_acquisitions(measurement: Measurement) -> Sorted:
    """Tell the image's lines, which include integrated calibration, from those of a separate calibration scan."""
    encoding, numbers, source = require_cartesian(measurement), measurement.encoded, measurement.location
    both = measurement.flagged(Flag.CALIBRATION_AND_IMAGING)[numbers]
    is_integrated = encoding.calibration_mode in ("embedded", "interleaved") or (
        not encoding.calibration_mode and both.any()
    )
    is_reference = measurement.flagged(Flag.CALIBRATION)[numbers] & ~both & (not is_integrated)
    if is_reference.all():
        raise InputError(f"{source}: it holds calibration lines only")
    spaces = measurement.heads["encoding_space_ref"][numbers]
    if spaces[~is_reference].any() or spaces.max() >= len(measurement.header.encodings):
        raise InputError(f"{source}: its lines do not belong to the header's first encoding")
    extents = [measurement.header.encodings[space].encoded.field_of_view_mm[:2] for space in np.unique(spaces)]
    if not np.allclose(extents, extents[0], rtol=0.01):
        raise InputError(f"{source}: its calibration scan has another field of view than the image")
    # Lines that serve both purposes complete a calibration scan that is otherwise separate.
    reference = numbers[is_reference | both] if is_reference.any() else numbers[:0]
    found = Sorted(_by_slice(measurement, numbers[~is_reference]), _by_slice(measurement, reference))
    if found.reference and (lacking := found.image.keys() - found.reference.keys()):
        raise InputError(f"{source}: calibration is missing for {len(lacking)} of its {len(found.image)} slices")
    if lacking := found.reference.keys() - found.image.keys():
        raise InputError(f"{source}: {len(lacking)} slices have calibration lines only; the scan was cut short")
    return found
