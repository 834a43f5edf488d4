"""Importing raw k-space from BART, fastMRI and ISMRMRD files."""

import h5py
import ismrmrd
import nibabel as nib
import numpy as np
import pytest

from infra.errors import InputError
from tests.cohorts import call
from tests.raw_files import PATIENT, centred_fft, coil_fields, combined, lopsided, raw_file

OBJECT = lopsided((2, 33, 40))
COIL_IMAGES = OBJECT[:, None] * coil_fields(4, OBJECT.shape[1:])
KSPACE = centred_fft(COIL_IMAGES).astype("c8")
KEPT = np.union1d(np.arange(0, 40, 4), np.arange(15, 25))


def cfl(folder, values, sizes):
    """`values` has BART's dimensions in order."""
    (folder / "k.hdr").write_text(f"# Dimensions\n{' '.join(map(str, sizes))} \n# Command\nfft {PATIENT}\n")
    (folder / "k.cfl").write_bytes(values.tobytes("F"))
    return folder / "k.cfl"


def fastmri(folder, kspace, acquisition="AXT2"):
    with h5py.File(folder / "k.h5", "w") as file:
        file["kspace"], file["ismrmrd_header"] = kspace, raw_file(OBJECT).xml.encode()
        file.attrs.update(acquisition=acquisition, patient_id=PATIENT)
    return folder / "k.h5"


def imported(source, *options):
    call("import", source, source.parent / "cohort", "--subject", "1", *options)
    (path,) = (source.parent / "cohort/sub-1/anat").iterdir()
    assert PATIENT.encode() not in path.read_bytes()
    return path, *combined(path)


def test_bart_slices_get_the_geometry_that_is_stated(tmp_path):
    source = cfl(tmp_path, KSPACE.transpose(2, 3, 1, 0), [33, 40, 1, 4, *[1] * 9, 2])
    path, image, scan = imported(source, "--voxel-mm", 2, 3, 5, "--orientation", "PIL")
    affine = np.array(scan.geometry.affine)
    assert path.name == "sub-1_T2w.mrd" and np.allclose(image, OBJECT, atol=1e-4)
    assert nib.aff2axcodes(affine) == tuple("PIL") and np.allclose(nib.affines.voxel_sizes(affine), [2, 3, 5])
    with ismrmrd.Dataset(path, mode="r") as file:
        assert ismrmrd.xsd.CreateFromDocument(file.read_xml_header()).encoding[0].reconSpace.matrixSize.x == 33
        assert np.array_equal(file.read_acquisition(41).data, KSPACE[1, :, :, 1])


@pytest.mark.parametrize("order", [(1, 2, 0), (2, 1, 0)])
def test_a_plane_of_a_3d_scan_is_a_slice_whose_empty_lines_were_skipped(tmp_path, order):
    plane = (KSPACE[0] * np.isin(np.arange(40), KEPT)).transpose(order)
    path, _, scan = imported(cfl(tmp_path, plane, [1, *plane.shape]))
    assert path.name == "sub-1_acq-fast_T2w.mrd" and list(scan.lines(0)) == list(KEPT - 20)
    assert not scan.geometry.oriented


@pytest.mark.parametrize("swapped", [False, True])
def test_fastmri_loses_its_oversampling_and_keeps_its_voxel_size(tmp_path, swapped):
    kspace = centred_fft(np.pad(COIL_IMAGES, ((0, 0), (0, 0), (17, 16), (0, 0)))).astype("c8")
    _, image, scan = imported(fastmri(tmp_path, kspace.swapaxes(2, 3) if swapped else kspace))
    assert np.allclose(image, OBJECT, atol=1e-4) and scan.sequence == {"EchoTime": 0.09}
    assert np.allclose(np.diag(scan.geometry.affine), [4, 4, 4, 1]) and not scan.geometry.oriented


def test_an_ismrmrd_file_is_copied_without_its_patient(tmp_path):
    source = raw_file(OBJECT, lines=np.arange(-20, 20, 2), reference=12, noise=0.01).write(tmp_path / "k.h5")
    (_, image, scan), (expected, original) = imported(source), combined(source)
    assert np.array_equal(image, expected) and scan.geometry == original.geometry
    assert len(scan.reference_lines(0)) == 12


POINTS = np.random.default_rng(0).random((33, 40, 1)) < 0.5
PLANE = KSPACE[0].transpose(1, 2, 0)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda folder: cfl(folder, PLANE, [33, 40, 2, 2]), "a 3D scan"),
        (lambda folder: cfl(folder, PLANE, [33, 40, 1, 5]), "truncated"),
        (lambda folder: cfl(folder, PLANE, [33, 40, 1, 2, 1, 2]), "along dimension 5"),
        (lambda folder: cfl(folder, PLANE, [99999, 99999, 1, 4]), "the limit is 2 GB"),
        (lambda folder: cfl(folder, PLANE, ["none"]), "states no dimensions"),
        (lambda folder: cfl(folder, PLANE * POINTS, [33, 40, 1, 4]), "whole lines"),
        (
            lambda folder: cfl(folder, PLANE * (np.arange(40) % 2 == 0)[:, None], [33, 40, 1, 4]),
            "calibration is missing",
        ),
        (lambda folder: fastmri(folder, KSPACE), "readouts of 66 samples"),
        (lambda folder: fastmri(folder, KSPACE.real), "complex"),
        (lambda folder: fastmri(folder, KSPACE, "AXFLAIR"), "a FLAIR scan"),
    ],
)
def test_bad_files_are_refused_before_anything_is_written(tmp_path, make, cause):
    with pytest.raises(InputError, match=rf"k\.\w+: .*{cause}"):
        imported(make(tmp_path))
    assert not (tmp_path / "cohort").exists()
