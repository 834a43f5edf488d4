"""One exported file into a cohort, as magnitude and phase."""

import numpy as np
from nibabel import orientations

from infra.errors import InputError
from infra.nifti import Geometry, image_bytes, make_image
from infra.storage import Location, json_bytes, size_of
from models.mapping.orientation import EchoCheckError, check_echoes
from models.physics.protocol import Protocol
from tasks.cohort.scans import Exam
from tasks.importing.charles import read_charles
from tasks.importing.filing import file_scan, require_room
from tasks.importing.matlab import read_matlab
from tasks.importing.settings import ImportSettings
from tasks.protocols.comparison import echo_times, suffix_of
from tasks.protocols.loading import load_protocol

MAX_BYTES = 2**31
READERS = {"charles": read_charles, "mat": read_matlab}


def _affine(protocol: Protocol, settings: ImportSettings) -> np.ndarray:
    arrangement = orientations.axcodes2ornt((settings.orientation or "RAS").upper())
    if len(set(arrangement[:, 0])) < 3:
        raise InputError(f"--orientation {settings.orientation} needs one of R or L, one of A or P, and one of S or I")
    spacing = [*protocol.spacing_mm, settings.slice_spacing_mm or 1e3 * protocol.slice_thickness]
    affine = np.diag([0, 0, 0, 1.0])
    affine[arrangement[:, 0].astype(int), range(3)] = arrangement[:, 1] * spacing
    return affine


def import_scan(source: Location, cohort: Location, settings: ImportSettings) -> list[str]:
    """Add the scan in `source` to a cohort, and return what the user should know."""
    protocol, exam = load_protocol(settings.protocol), Exam(settings.subject, settings.session or "")
    geometry = Geometry(_affine(protocol, settings).tolist(), oriented=bool(settings.orientation))
    name, suffix = f"{exam.name}_acq-moled" + (f"_run-{settings.run}" if settings.run else ""), suffix_of(protocol)
    folder = f"{exam.name.replace('_', '/')}/anat"
    require_room(cohort, folder, name, suffix, settings.overwrite)
    if settings.trains and len(settings.trains) != len(protocol.trains):
        raise InputError(f"--trains names {len(settings.trains)}, and {protocol.name} has {len(protocol.trains)}")
    if (reader := READERS.get(source.name.rpartition(".")[2].lower())) is None:
        raise InputError(f"{source}: only .Charles and .mat files can be imported; NIfTI goes into a cohort as it is")
    if size_of(source.identity()) > MAX_BYTES:
        raise InputError(f"{source}: larger than the limit of {MAX_BYTES // 2**30} GB")
    content = source.read()
    try:
        images = reader(content, protocol, settings)
        check_echoes(images, protocol)
    except (InputError, EchoCheckError) as error:
        raise InputError(f"{source}: {error}") from None

    voxels = images.transpose(2, 3, 0, 1) if len(protocol.trains) > 1 else images[:, 0].transpose(1, 2, 0)
    sidecar = {"MOLEDProtocol": protocol.name, "MOLEDEchoTimes": echo_times(protocol).round(5).tolist()}
    files = {}
    for part, values, units in (("phase", np.angle(voxels), "rad"), ("mag", np.abs(voxels), "arbitrary")):
        stem = f"{name}_part-{part}_{suffix}"
        files[f"{stem}.json"] = json_bytes(sidecar | {"Units": units})
        files[f"{stem}.nii.gz"] = image_bytes(make_image(values.astype(np.float32), geometry))
    file_scan(cohort, folder, name, suffix, files, settings.overwrite)
    notes = [f"Wrote {len(images)} slice(s) to {cohort / folder}/{name}_part-{{mag,phase}}_{suffix}.nii.gz"]
    if not settings.trains:
        notes.append("The file's first echo trains were taken as the protocol's; --trains chooses others.")
    if not settings.orientation:
        notes.append(
            "Geometry: voxel sizes are the protocol's, and left and right are unknown; --orientation states them."
        )
    return notes
