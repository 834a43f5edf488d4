"""Complex MOLED images from a file without geometry, as a scan of magnitude and phase."""

from collections.abc import Callable
from typing import Any

import numpy as np
from nibabel import orientations

from infra.errors import InputError
from infra.nifti import Geometry, image_bytes, make_image
from infra.storage import Location, json_bytes, size_of
from models.mapping.orientation import EchoCheckError, check_echoes
from models.physics.protocol import Protocol
from tasks.importing.filing import NewScan
from tasks.importing.settings import ImportSettings
from tasks.protocols.comparison import echo_times, suffix_of
from tasks.protocols.loading import load_protocol

MAX_BYTES = 2**31


def oriented_affine(orientation: str | None, spacing: list[float]) -> np.ndarray:
    """Return the matrix of a grid with these voxel sizes in mm, whose axes run as --orientation says."""
    arrangement = orientations.axcodes2ornt((orientation or "RAS").upper())
    if len(set(arrangement[:, 0])) < 3:
        raise InputError(f"--orientation {orientation} needs one of R or L, one of A or P, and one of S or I")
    affine = np.diag([0, 0, 0, 1.0])
    affine[arrangement[:, 0].astype(int), range(3)] = arrangement[:, 1] * spacing
    return affine


def protocol_keys(protocol: Protocol) -> dict[str, Any]:
    """Return the keys with which a sidecar states its scan's protocol."""
    return {
        "MOLEDProtocol": protocol.name,
        "MOLEDEchoTimes": echo_times(protocol).round(5).tolist(),
        "SliceThickness": 1e3 * protocol.slice_thickness,
        "FlipAngle": round(float(np.degrees(protocol.pulses[0].flip)), 2),
    }


def moled_scan(images: np.ndarray, protocol: Protocol, settings: ImportSettings) -> NewScan:
    """Make a scan of complex images with shape (slices, trains, readout, phase), on the protocol's nominal grid."""
    spacing = [*protocol.spacing_mm, settings.slice_spacing_mm or 1e3 * protocol.slice_thickness]
    geometry = Geometry(oriented_affine(settings.orientation, spacing).tolist(), oriented=bool(settings.orientation))
    voxels = images.transpose(2, 3, 0, 1) if len(protocol.trains) > 1 else images[:, 0].transpose(1, 2, 0)
    files, notes = {}, []
    for part, values, units in (("phase", np.angle(voxels), "rad"), ("mag", np.abs(voxels), "arbitrary")):
        files[f"part-{part}", ".json"] = json_bytes(protocol_keys(protocol) | {"Units": units})
        files[f"part-{part}", ".nii.gz"] = image_bytes(make_image(values.astype(np.float32), geometry))
    if not settings.trains:
        notes.append("The file's first echo trains were taken as the protocol's; --trains chooses others.")
    if not settings.orientation:
        notes.append(
            "Geometry: voxel sizes are the protocol's, and left and right are unknown; --orientation states them."
        )
    return NewScan("acq-moled", suffix_of(protocol), files, f"{len(images)} slice(s)", notes)


def moled_reader(
    decode: Callable[[bytes, Protocol, ImportSettings], np.ndarray],
) -> Callable[[Location, ImportSettings], NewScan]:
    """Return the reader of a format whose content `decode` turns into the images that `moled_scan` takes."""

    def read(source: Location, settings: ImportSettings) -> NewScan:
        if not settings.protocol:
            raise InputError(f"{source}: give --protocol, since the file does not say how it was acquired")
        protocol = load_protocol(settings.protocol)
        if settings.trains and len(settings.trains) != len(protocol.trains):
            raise InputError(f"--trains names {len(settings.trains)}, and {protocol.name} has {len(protocol.trains)}")
        if size_of(source.identity()) > MAX_BYTES:
            raise InputError(f"{source}: larger than the limit of {MAX_BYTES // 2**30} GB")
        content = source.read()
        try:
            images = decode(content, protocol, settings)
            check_echoes(images, protocol)
        except (InputError, EchoCheckError) as error:
            raise InputError(f"{source}: {error}") from None
        return moled_scan(images, protocol, settings)

    return read
