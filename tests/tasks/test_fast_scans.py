"""Scans as scanners deliver them: filtered, interpolated, coarse, rounded, and with a phase."""

from functools import cache

import numpy as np
import pytest
from scipy import ndimage

from infra.errors import InputError
from tasks.anatomy.sampling import read_fast, read_full
from tasks.demo.cohort import weighted_images
from tasks.synthesis.heads import make_head
from tests.scans import WINDOWS, in_12_bits, scanned, stored

AFFINE = np.array([[1.1, 0, 0, -92], [0, 1.1, 0, -126], [0, 0, 7, -20], [0, 0, 0, 1]])
SHAPE = (168, 200, 12)
STATED = {"PhaseEncodingDirection": "j-", "AcquisitionMatrixPE": 25}


@cache
def t2w():
    return weighted_images(np.random.default_rng(0), make_head(0, SHAPE, AFFINE))[1].astype(np.float32)


def fast(folder, voxels, affine, **sidecar):
    return read_fast(stored(folder, "acq-fast_T2w", in_12_bits(voxels), affine, **sidecar))


def left_over(acquired, lines):
    """Return how far a scan is from ideal zero-filling, relative to how far that is from the full scan."""
    ideal, ours = scanned(t2w(), AFFINE, lines)[0], acquired.volume.viewed_like(AFFINE).voxels
    head = ideal > 0.1 * ideal.max()
    ours = ours[head] * (ours[head] @ ideal[head]) / (ours[head] @ ours[head])
    return np.linalg.norm(ours - ideal[head]) / np.linalg.norm((t2w() - ideal)[head])


@pytest.mark.parametrize("lines", [25, 49])
@pytest.mark.parametrize("window", WINDOWS)
def test_a_filter_that_no_sidecar_names_is_divided_out(tmp_path, window, lines):
    acquired = fast(tmp_path, *scanned(t2w(), AFFINE, lines, window=window))
    found = acquired.acquisition
    assert (found.phase_axis, found.lines, found.phase_axis_source) == ("j", lines, "spectrum")
    assert (found.window == "none") == (window == "none")
    assert left_over(acquired, lines) < (0.01 if window == "none" else 0.2)


@pytest.mark.parametrize("size", [50, 64, 150])
def test_a_coarse_scan_is_put_on_square_pixels(tmp_path, size):
    acquired = fast(tmp_path, *scanned(t2w(), AFFINE, 25, size=size), **STATED)
    assert acquired.result_affine == pytest.approx(AFFINE, abs=1e-4) and left_over(acquired, 25) < 0.02
    assert acquired.acquisition.ratio == 8


def test_a_scan_with_one_voxel_for_each_line_needs_no_sidecar(tmp_path):
    acquired = fast(tmp_path, *scanned(t2w(), AFFINE, 25, size=25))
    assert (acquired.acquisition.phase_axis_source, acquired.band) == ("voxel size", (168, 25))
    assert left_over(acquired, 25) < 0.3


def test_an_image_phase_and_an_even_count_change_neither_band_nor_filter(tmp_path):
    x, y = np.meshgrid(*(np.linspace(-1, 1, size) for size in SHAPE[:2]), indexing="ij")
    phase = np.exp(1j * (0.9 * x - 1.3 * y + 0.8 * x * y + 0.6 * y**2))[..., None]
    found = fast(tmp_path, *scanned(t2w() * phase, AFFINE, 26)).acquisition
    assert (found.lines, found.window) == (26, "none")


def twice_interpolated(voxels, affine, lines):
    return scanned(*scanned(voxels, affine, SHAPE[0] - 1, axis=0, size=2 * SHAPE[0]), lines, size=2 * SHAPE[1])


def test_the_ratio_of_an_interpolated_scan_counts_acquired_lines(tmp_path):
    found = fast(tmp_path, *twice_interpolated(t2w(), AFFINE, 25), **STATED).acquisition
    assert found.ratio == pytest.approx(8, rel=0.05) and found.ratio_within(2, 12) and not found.is_box
    recorded = found.for_sidecar()["Sampling"]
    assert recorded["Interpolation"] == pytest.approx(2, rel=0.05)
    assert (recorded["StatedLines"], recorded["MeasuredLines"], recorded["Filter"]) == (25, 25, "none")


@pytest.mark.parametrize(("sidecar", "lines"), [({"AcquisitionMatrixPE": 160}, 19), ({}, pytest.approx(24, abs=1))])
def test_a_retrospective_ratio_counts_acquired_lines(tmp_path, sidecar, lines):
    voxels, affine = twice_interpolated(t2w(), AFFINE, sidecar.get("AcquisitionMatrixPE", SHAPE[1] - 1))
    assert read_full(stored(tmp_path, "T2w", in_12_bits(voxels), affine, **sidecar), 8, False).band == (336, lines)


def test_a_central_box_is_recognised(tmp_path):
    box = scanned(*scanned(t2w() + 300, AFFINE, 59, axis=0), 69)
    found = fast(tmp_path, *box)
    assert found.acquisition.is_box and sorted(found.band) == [59, 69]
    assert found.acquisition.ratio == pytest.approx(168 * 200 / 59 / 69)


@pytest.mark.parametrize(
    ("direction", "cosines", "axis", "source"),
    [
        ("ROW", [0, 1, 0, 0, 0, -1], "j", "DICOM orientation"),  # Sagittal.
        ("ROW", [1, 0, 0, 0, 0, -1], "i", "DICOM orientation"),  # Coronal.
        ("COL", [1, 0, 0, 0, 0, -1], "k", "DICOM orientation"),
        ("ROW", None, "j", "assumed"),
    ],
)
def test_dicom_rows_and_columns_are_placed_by_their_cosines(tmp_path, direction, cosines, axis, source):
    sidecar = {"InPlanePhaseEncodingDirectionDICOM": direction, "ImageOrientationPatientDICOM": cosines}
    noise = np.random.default_rng(0).random((24, 28, 32), np.float32)
    written = read_full(stored(tmp_path, "T2w", noise, np.eye(4), **sidecar), 4, False).acquisition.for_sidecar()
    assert (written["PhaseEncodingAxis"], written["Sampling"]["PhaseEncodingAxisSource"]) == (axis, source)


def test_dicom_cosines_run_to_the_left_and_the_back(tmp_path):
    turn = np.array([[0.8, 0, 0.6, 0], [0, 1, 0, 0], [-0.6, 0, 0.8, 0], [0, 0, 0, 1]])
    sidecar = {"InPlanePhaseEncodingDirectionDICOM": "ROW", "ImageOrientationPatientDICOM": [-0.8, 0, -0.6, 0, 1, 0]}
    noise = np.random.default_rng(0).random((24, 28, 32), np.float32)
    assert read_full(stored(tmp_path, "T2w", noise, turn, **sidecar), 4, False).acquisition.phase_axis == "i"


@pytest.mark.parametrize(
    ("make", "sidecar", "cause"),
    [
        (t2w, {}, "no single under-sampled axis"),
        (t2w, {"PhaseEncodingDirection": "j"}, "shows no under-sampling"),
        (t2w, STATED, "spectrum is wider"),
        (t2w, STATED | {"AcquisitionMatrixPE": 99}, "spectrum is wider"),
        (lambda: t2w() + np.roll(t2w(), 100, 1), STATED | {"AcquisitionMatrixPE": 100}, "sidecar says 100 lines"),
        (lambda: scanned(t2w(), AFFINE, 49)[0], STATED, "says 25 lines, but its spectrum holds 49"),
        (lambda: scanned(t2w(), AFFINE, 21, axis=0)[0], STATED, "spectrum is wider"),
        (lambda: scanned(t2w(), AFFINE, 25)[0], STATED | {"EchoTime": 0.009}, "too short for a T2w"),
    ],
)
def test_a_scan_whose_sampling_is_not_established_fails_by_name(tmp_path, make, sidecar, cause):
    with pytest.raises(InputError, match=f"acq-fast_T2w.nii: .*{cause}"):
        fast(tmp_path, make(), AFFINE, **sidecar)


def test_a_proton_density_echo_is_no_full_t2w(tmp_path):
    with pytest.raises(InputError, match="too short for a T2w"):
        read_full(stored(tmp_path, "T2w", t2w(), AFFINE, EchoTime=0.009), 8, False)


def test_a_distortion_correction_does_not_hide_the_band(tmp_path):
    voxels = scanned(t2w(), AFFINE, 25)[0]
    places = np.indices(SHAPE, float)
    places[1] += 3 * (places[1] / 100 - 1) ** 3
    warped = ndimage.map_coordinates(voxels, places, order=1)
    assert fast(tmp_path, warped, AFFINE).acquisition.lines == pytest.approx(25, abs=2)
