"""One exported file into a cohort, as magnitude and phase."""

import numpy as np
from nibabel import orientations

from infra.errors import InputError
from infra.nifti import write_image
from infra.storage import Location, size_of
from models.mapping.orientation import EchoCheckError, check_echoes
from models.physics.protocol import Protocol
from tasks.cohort.scans import Exam
from tasks.importing.charles import read_charles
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
    """Returns what the user should know."""
    protocol, exam = load_protocol(settings.protocol), Exam(settings.subject, settings.session or "")
    affine, suffix = _affine(protocol, settings), suffix_of(protocol)
    name = f"{exam.name}_acq-moled" + (f"_run-{settings.run}" if settings.run else "")
    folder = cohort / f"{exam.name.replace('_', '/')}/anat"
    if not settings.overwrite and all(
        (folder / f"{name}_part-{p}_{suffix}.nii.gz").identity() for p in ("mag", "phase")
    ):
        raise InputError(f"{folder} already holds {name}; give --run or --session, or --overwrite")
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

    if not (cohort / "dataset_description.json").identity():
        (cohort / "dataset_description.json").write_json({"Name": "MOLED scans", "BIDSVersion": "1.10.0"})
    voxels = images.transpose(2, 3, 0, 1) if len(protocol.trains) > 1 else images[:, 0].transpose(1, 2, 0)
    sidecar = {"MOLEDProtocol": protocol.name, "MOLEDEchoTimes": echo_times(protocol).round(5).tolist()}
    for part, values, units in (("phase", np.angle(voxels), "rad"), ("mag", np.abs(voxels), "arbitrary")):
        stem = f"{name}_part-{part}_{suffix}"
        (folder / f"{stem}.json").write_json(sidecar | {"Units": units})
        write_image(folder / f"{stem}.nii.gz", values.astype(np.float32), affine, oriented=bool(settings.orientation))
    notes = [f"Wrote {len(images)} slice(s) to {folder}/{name}_part-{{mag,phase}}_{suffix}.nii.gz"]
    if not settings.trains:
        notes.append("The file's first echo trains were taken as the protocol's; --trains chooses others.")
    if not settings.orientation:
        notes.append(
            "Geometry: voxel sizes are the protocol's, and left and right are unknown; --orientation states them."
        )
    return notes
