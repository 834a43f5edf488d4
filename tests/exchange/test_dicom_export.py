import shutil
import socket
import subprocess
import time

import dcm2niix
import nibabel as nib
import numpy as np
import pytest

from flows.exchange_commands import export_dicom
from infra.dicom.series import read_folder
from infra.errors import InputError
from infra.storage import locate
from tasks.cohort.volumes import Volume
from tasks.demo.cohort import moled_exam
from tasks.export.derived import ResultVolume, derived_files
from tasks.export.settings import DicomExportSettings
from tasks.protocols.loading import load_protocol
from tests import dicom
from tests.cohorts import anat, load, outcomes, run, save
from tests.dicom import noise, read_series, world_points, write_series
from tests.exchange.test_dicom_import import imported


def program(name):
    return shutil.which(name) or pytest.skip(f"needs {name}, from Debian's dicom3tools or dcmtk")


def converted(folder, into):
    into.mkdir()
    subprocess.run([dcm2niix.bin, "-g", "i", "-f", "x", "-o", into, folder.url], capture_output=True, check=True)
    (path,) = into.glob("*.nii")
    image = nib.load(path)
    return Volume(image.get_fdata(), image.affine)


def written(folder, result, source):
    for name, content in derived_files(result, *read_folder(source).series[:1]).items():
        (folder / name).write(content)
    return read_series(folder)


def require_equal(found, expected, step):
    found = found.arranged_like(expected.affine)
    corner = [*expected.voxels.shape, 1]
    assert np.abs(found.affine - expected.affine)[:, 3].max() < 0.01
    assert np.abs((found.affine - expected.affine) @ corner).max() < 0.01
    assert np.abs(found.voxels - expected.voxels).max() <= step


@pytest.mark.parametrize("directions", [dicom.OBLIQUE, dicom.SAGITTAL, dicom.CORONAL], ids=["oblique", "sag", "cor"])
@pytest.mark.parametrize("kind", ["2D", "3D"])
def test_each_file_has_its_source_slices_position_and_pixel_order(tmp_path, directions, kind):
    source = locate(tmp_path / "dicom")
    write_series(source, 3, noise(3), directions, MRAcquisitionType=kind, **dicom.T2)
    result = ResultVolume("T2w", converted(source, tmp_path / "nifti"), {"Retrospective": True}, "model")
    originals = sorted(read_series(source), key=lambda each: each.InstanceNumber)
    for new, old in zip(written(locate(tmp_path / "new"), result, source), originals, strict=True):
        assert np.array_equal(new.pixel_array, old.pixel_array) and np.array_equal(world_points(new), world_points(old))
        assert (new.PatientName, new.FrameOfReferenceUID) == ("Müller^Jürgen", old.FrameOfReferenceUID)
        assert new.SourceImageSequence[0].ReferencedSOPInstanceUID == old.SOPInstanceUID != new.SOPInstanceUID
        assert new.SeriesDescription == "Research, not for diagnosis: T2w retrospective"


@pytest.mark.parametrize(
    ("suffix", "units", "scale", "factor", "step"),
    [
        ("T2w", None, 1e5, 1, 10),
        ("T2w", None, 0.5, 1, 1e-4),
        ("T2starmap", "s", 0.3, 1000, 1),
        ("fieldmap", "Hz", -90, 1, 0.01),
    ],
)
def test_a_result_on_a_finer_grid_is_valid_and_converts_back(tmp_path, suffix, units, scale, factor, step):
    source, new = locate(tmp_path / "dicom"), locate(tmp_path / "new")
    write_series(source, 3, noise(3), dicom.OBLIQUE, **dicom.T2)
    finer = converted(source, tmp_path / "nifti").affine @ np.diag([1, 1 / 3, 1, 1])
    volume = Volume(scale * np.random.default_rng(0).random((24, 60, 6), np.float32), finer)
    sidecar = {"Units": units, "Doubts": ["it is odd"], "Retrospective": suffix == "T2w"}
    first = written(new, ResultVolume(suffix, volume, sidecar, "model"), source)[0]
    assert "DOUBT" in first.SeriesDescription and "it is odd" in first.ImageComments
    require_equal(converted(new, tmp_path / "back"), volume.with_voxels(factor * volume.voxels), step / 2 * 1.01)
    findings = subprocess.run(
        [program("dciodvfy"), (new / "0001.dcm").url], capture_output=True, errors="replace"
    ).stderr
    assert "MRImage" in findings and "Error" not in findings, findings


def test_a_real_enhanced_source_gives_valid_files_that_an_archive_accepts(data, tmp_path):
    source, new, archive = locate(tmp_path / "dicom"), locate(tmp_path / "new"), tmp_path / "archive"
    (source / "t1").write((data / "dicom/siemens-enhanced/0000.dcm").read_bytes())
    volume = converted(source, tmp_path / "nifti")
    assert (
        written(new, ResultVolume("T2w", volume, {}, "model"), source)[5].SourceImageSequence[0].ReferencedFrameNumber
        == 6
    )
    assert (
        "Error"
        not in subprocess.run([program("dciodvfy"), (new / "0006.dcm").url], capture_output=True, text=True).stderr
    )
    archive.mkdir()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    with subprocess.Popen([program("storescp"), "-od", archive, port], env={"TCP_NODELAY": "1"}) as server:
        try:
            for _ in range(100):
                if not subprocess.run(["echoscu", "127.0.0.1", port], capture_output=True).returncode:
                    break
                time.sleep(0.2)
            subprocess.run(
                [program("storescu"), "+sd", "127.0.0.1", port, new.url], check=True, env={"TCP_NODELAY": "1"}
            )
        finally:
            server.terminate()
    require_equal(converted(locate(archive), tmp_path / "back"), volume, 0.5)


def moled_study(folder, seed, **patient):
    image, mm = moled_exam(seed, load_protocol("se-moled"), 2)[0], (1.71875, 1.71875, 4.8)
    write_series(folder, 7, np.abs(image) * 4000 / np.abs(image).max(), dicom.OBLIQUE, mm, **dicom.EPI, **patient)
    write_series(
        folder, 8, dicom.phase_pixels(np.angle(image)), dicom.OBLIQUE, mm, **dicom.EPI, **dicom.PHASE, **patient
    )


@pytest.mark.usefixtures("no_cluster")
def test_maps_go_from_dicom_to_dicom_and_only_to_their_own_patient(tmp_path, capsys):
    root = locate(tmp_path)
    moled_study(root / "dicom/own", 3)
    moled_study(root / "dicom/other", 4, PatientID="Y31337", PatientName="Okafor^Ada")
    assert imported(root / "dicom/own", root / "cohort", subject="a", protocol="se-moled")[0] == 0
    for part in ("mag", "phase"):  # Subject b stands for the same scan from another converter.
        name = f"acq-moled_part-{part}_T2w"
        image = load(anat(root / "cohort", "a", f"{name}.nii.gz"))
        save(anat(root / "cohort", "b", f"{name}.nii"), image.get_fdata() * (3 if part == "mag" else 1), image.affine)
        anat(root / "cohort", "b", f"{name}.json").write(anat(root / "cohort", "a", f"{name}.json").read())
    rows = run(root / "out", infer={"cohort": (root / "cohort").url, "model": "se-moled"})
    assert set(outcomes(rows, "infer").values()) == {"done"}

    def export(folder, source, **settings):
        settings = DicomExportSettings(source=(root / source).url, **settings)
        return export_dicom((root / "out").url, (root / folder).url, settings=settings)

    assert export("new", "dicom/other") == 2 and "other voxels" in capsys.readouterr().out
    assert not (tmp_path / "new").exists()
    for inside in ("out/new", "cohort/new"):
        with pytest.raises(InputError, match="name their patients"):
            export(inside, "dicom")
    assert export("new", "dicom") == 0
    assert {each.PatientID for each in read_series(root / "new")} == {"X77015"}
    folder, result = (
        root / "new/sub-a/sub-a_acq-moled_desc-recon_T2map",
        load(anat(root / "out", "a", "acq-moled_desc-recon_T2map.nii.gz")),
    )
    require_equal(converted(folder, tmp_path / "back"), Volume(1000 * result.get_fdata(), result.affine), 0.501)

    before = (folder / "0001.dcm").read()
    (tmp_path / "cohort").rename(tmp_path / "moved")
    assert (
        export("new", "dicom") == 1 and "--cohort" in capsys.readouterr().out and (folder / "0001.dcm").read() == before
    )
    assert export("new", "dicom", cohort=(root / "moved").url, participant_label="b") == 0
