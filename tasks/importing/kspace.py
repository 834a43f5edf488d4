"""Raw Cartesian k-space into a cohort, as an ISMRMRD file that holds nothing but the samples and listed numbers."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np

from infra.errors import InputError, naming
from infra.hdf5 import damage_explained, open_hdf5
from infra.mrd import Flag, blank_heads, mrd_bytes, open_mrd
from infra.mrd_header import Encoding, Space, header_xml
from infra.storage import Location, size_of
from infra.storage.memory import MemoryFile
from tasks.importing.dense_kspace import MAX_BYTES, DenseKspace, read_cfl, read_fastmri
from tasks.importing.filing import NewScan
from tasks.importing.moled import oriented_affine
from tasks.importing.settings import ImportSettings
from tasks.raw_scans.geometry import DIRECTIONS, LPS_TO_RAS
from tasks.raw_scans.scan import open_scan
from tasks.raw_scans.sorting import sort_acquisitions

WHOLE_LINE = 0.9
"""A line counts as whole if it has this share of the samples that any line has. Integer samples can be zero."""
_COPIED = ("flags", "idx", "center_sample", "discard_pre", "discard_post", "sample_time_us", "position", *DIRECTIONS)
Blocks = Iterator[tuple[np.ndarray, np.ndarray]]


def _encoding(dense: DenseKspace, settings: ImportSettings) -> Encoding:
    """Return the header's grids, at the sizes that the data really have and with any voxel sizes that were given."""
    matrix = np.array([*dense.slices.shape[2:], 1])
    if stated := dense.encoding:
        extent = np.array([*stated.encoded.field_of_view_mm[:2], stated.recon.field_of_view_mm[2] or 1])
        if not (extent > 0).all():
            raise InputError("its header is impossible: it states no field of view")
        kept = np.minimum(1, np.array([*stated.recon.field_of_view_mm[:2], extent[2]]) / extent)
        if stated.encoded.matrix[2] > 1:
            return stated  # The reader refuses it by name.
    else:
        extent, kept = matrix.astype(float), np.array([1 / settings.oversampling, 1, 1])
    extent = matrix * settings.voxel_mm if settings.voxel_mm else extent
    extent[2] = settings.slice_spacing_mm or extent[2]
    encoded, recon = (Space(tuple((matrix * share).tolist()), tuple((extent * share).tolist())) for share in (1, kept))
    return Encoding(encoded, recon, stated.trajectory if stated else "cartesian", int(matrix[1]) // 2)


def _lines(dense: DenseKspace, encoding: Encoding, settings: ImportSettings) -> Blocks:
    """Yield each slice's measured lines. With an orientation, the middle of the stack lies at the origin."""
    spacing = np.divide(encoding.encoded.field_of_view_mm, encoding.encoded.matrix)
    steps = (LPS_TO_RAS @ oriented_affine(settings.orientation, spacing.tolist()))[:3, :3]
    for number, kspace in enumerate(dense.slices):
        is_measured = (kspace != 0).any(0)
        if not len(lines := np.flatnonzero(is_measured.any(0))):
            raise InputError(f"its slice {number} is empty")
        rows = np.flatnonzero(is_measured.any(1))
        if is_measured[rows[0] : rows[-1] + 1, lines].mean() < WHOLE_LINE:
            raise InputError("it is not sampled in whole lines along the readout, as a 2D Cartesian scan is")
        heads = blank_heads(len(lines))
        heads["idx"]["slice"], heads["idx"]["kspace_encode_step_1"] = number, lines
        heads["center_sample"] = kspace.shape[1] // 2
        if settings.orientation:
            heads["position"] = steps[:, 2] * (number - len(dense.slices) // 2)
            for name, direction in zip(DIRECTIONS, (steps / spacing).T, strict=True):
                heads[name] = direction
        yield heads, kspace[..., lines].transpose(2, 0, 1)


def _converted(dense: DenseKspace, settings: ImportSettings) -> tuple[bytes, list[str]]:
    notes, has_sizes = list(dense.notes), bool(dense.encoding or settings.voxel_mm)
    if settings.orientation and not has_sizes:
        raise InputError("it states no voxel sizes, so --orientation needs --voxel-mm")
    if not has_sizes:
        notes.append("It states no voxel sizes, so 1 mm was taken; --voxel-mm states them.")
    if not settings.orientation:
        notes.append("Left and right are unknown, so no T1w can guide it; --orientation states them.")
    elif dense.encoding and not (settings.voxel_mm or settings.slice_spacing_mm):
        notes.append("The slices were taken to have no gaps; --slice-spacing-mm states their distance.")
    encoding = _encoding(dense, settings)
    return mrd_bytes(header_xml(encoding, dense.sequence), _lines(dense, encoding, settings)), notes


def _without_patient(source: Location) -> bytes:
    """Copy an ISMRMRD file's image, calibration and noise readouts, under a fresh header."""
    with open_mrd(source) as measurement:
        if size_of(source.identity()) > MAX_BYTES:
            raise InputError(f"{source}: past the import's limit of {MAX_BYTES // 2**30} GB; copy it into the cohort")
        sort_acquisitions(measurement)
        numbers = np.union1d(measurement.encoded, np.flatnonzero(measurement.flagged(Flag.NOISE)))

        def blocks() -> Blocks:
            readouts = zip(numbers, measurement.samples(numbers), strict=True)
            for _, block in groupby(readouts, lambda readout: (readout[0] // 256, readout[1].shape)):
                chosen, samples = zip(*block, strict=True)
                heads = blank_heads(len(chosen))
                for name in _COPIED:
                    heads[name] = measurement.heads[name][list(chosen)]
                yield heads, np.stack(samples)

        return mrd_bytes(header_xml(measurement.header.encodings[0], measurement.header.sequence), blocks())


def _as_mrd(source: Location, settings: ImportSettings) -> tuple[bytes, list[str]]:
    if source.name.lower().endswith(".cfl"):
        with naming(source):
            return _converted(read_cfl(source), settings)
    with open_hdf5(source) as file, damage_explained(source), naming(source):
        if "kspace" in file:
            return _converted(read_fastmri(file), settings)
    if settings.voxel_mm or settings.orientation or settings.slice_spacing_mm:
        raise InputError(f"{source}: an ISMRMRD file keeps its own geometry; leave out the options that state one")
    return _without_patient(source), []


def import_kspace(source: Location, settings: ImportSettings) -> NewScan:
    """Read an ISMRMRD, fastMRI or BART file. What the reconstruction would refuse is refused here."""
    content, notes = _as_mrd(source, settings)
    with open_scan(MemoryFile(source.url, content)) as scan:
        for index in range(len(scan)):
            scan.read(index)
        summary = f"{len(scan)} slice(s) of {len(scan.lines(0))} of {scan.phase.size} lines from {scan.coils} coil(s)"
        doubts = [f"Doubt: {doubt}." for doubt in scan.doubts]
        return NewScan("" if scan.is_full else "acq-fast", "T2w", {("", ".mrd"): content}, summary, notes + doubts)
