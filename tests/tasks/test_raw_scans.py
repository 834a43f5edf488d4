"""Reading raw Cartesian scans: each test builds a file with one trap, and expects the object that went in."""

import shutil
import subprocess

import h5py
import numpy as np
import pytest
from nibabel.affines import apply_affine, from_matvec
from scipy.spatial.transform import Rotation

from infra.errors import InputError
from infra.fingerprints import content_fingerprint, file_fingerprint
from infra.storage import locate
from tasks.raw_scans.scan import open_scan
from tests.raw_files import PATIENT, bit, combined, lopsided, raw_file

OBJECT = lopsided()


def lines_of(file):
    return file.heads["idx"]["kspace_encode_step_1"]


@pytest.mark.skipif(not shutil.which("ismrmrd_recon_cartesian_2d"), reason="Debian's ismrmrd-tools is not installed")
def test_the_standards_phantom_matches_its_own_reconstruction(tmp_path):
    path = tmp_path / "phantom.h5"
    subprocess.run(["ismrmrd_generate_cartesian_shepp_logan", "-m", "96", "-C", "-o", path], check=True)
    subprocess.run(["ismrmrd_recon_cartesian_2d", path], check=True)
    with h5py.File(path) as file:
        theirs = file["dataset/cpp/data"][0, 0, 0].T
    (ours,), scan = combined(path)
    assert np.allclose(ours * theirs.sum() / ours.sum(), theirs, atol=1e-4 * theirs.max())
    assert not scan.geometry.oriented and scan.is_full and not scan.doubts


@pytest.mark.parametrize("shape", [(5, 40, 48), (4, 33, 37), (1, 32, 35)])
@pytest.mark.parametrize("degrees", [(17, -25, 40), (0, 90, 0), (90, 0, 0)], ids=["oblique", "sagittal", "coronal"])
def test_a_marker_lands_where_it_was(tmp_path, shape, degrees):
    axes = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() * [2, -3, 5]
    affine, volume, marker = from_matvec(axes, [11, -70, 23]), lopsided(shape), (len(lopsided(shape)) - 1, 9, 21)
    volume[marker] = 5
    image, scan = combined(raw_file(volume, affine, phase_margin=5).write(tmp_path / "scan.mrd"))
    found = np.unravel_index(image.argmax(), image.shape)
    where, expected = apply_affine(scan.geometry.affine, np.roll(found, -1)), apply_affine(affine, np.roll(marker, -1))
    assert np.linalg.norm(where - expected) < 0.01
    assert np.allclose(image, volume, atol=1e-4) and not scan.doubts


def with_auxiliary_readouts(file):
    for name in ("NAVIGATION_DATA", "PHASECORR_DATA", "DUMMYSCAN_DATA", "RTFEEDBACK_DATA", "PHASE_STABILIZATION"):
        heads = file.heads[24:25].copy()
        heads["flags"] = bit(name)
        file.add(heads, [np.full((2, 7), 99)])


def with_averages_of_some_lines(file):
    again, offsets = file.heads[20:30].copy(), np.random.default_rng(0).normal(size=(10, 4, 80))
    again["idx"]["average"] = 1
    file.add(again, np.array(file.samples[20:30]) + offsets)
    file.samples[20:30] = np.array(file.samples[20:30]) - offsets


def with_reversed_lines(file):
    file.heads["flags"][::2] |= bit("REVERSE")
    file.samples[::2] = [values[:, ::-1] for values in file.samples[::2]]


def with_discarded_samples(file):
    file.heads["discard_pre"], file.heads["discard_post"], file.heads["center_sample"] = 6, 2, 46
    file.samples = [np.pad(values, ((0, 0), (6, 2)), constant_values=99) for values in file.samples]


def with_shuffled_order(file):
    file.keep(np.random.default_rng(0).permutation(len(file.heads)))


def with_interpolation(file):
    file.xml = file.xml.replace("<x>40</x><y>48</y>", "<x>80</x><y>96</y>")


@pytest.mark.parametrize(
    "change",
    [
        with_auxiliary_readouts,
        with_averages_of_some_lines,
        with_reversed_lines,
        with_discarded_samples,
        with_shuffled_order,
        with_interpolation,
    ],
)
def test_what_scanners_add_leaves_the_image_unchanged(tmp_path, change):
    change(file := raw_file(OBJECT))
    image, scan = combined(file.write(tmp_path / "scan.mrd"))
    assert np.allclose(image, OBJECT, atol=1e-4) and not scan.doubts


@pytest.mark.parametrize("header_is_right", [True, False])
def test_partial_fourier_and_an_asymmetric_echo_are_placed_by_their_centre(tmp_path, header_is_right):
    file = raw_file(OBJECT, lines=np.arange(-12, 24))
    file.samples = [values[:, 20:] for values in file.samples]
    file.heads["center_sample"] = 20 if header_is_right else 30
    lines_of(file)[:] -= 12
    file.xml = file.xml.replace("<center>24", "<center>12" if header_is_right else "<center>24")
    image, scan = combined(file.write(tmp_path / "scan.mrd"))
    assert list(scan.lines(0)) == list(range(-12, 24)) and scan.is_full
    assert np.abs(image - OBJECT).mean() < 0.03
    assert len(scan.doubts) == (0 if header_is_right else 2)


def test_alternating_signs_are_undone_with_a_doubt(tmp_path):
    file = raw_file(OBJECT)
    signs = (-1.0) ** np.add.outer(lines_of(file), np.arange(80))
    file.samples = list(np.array(file.samples) * signs[:, None])
    image, scan = combined(file.write(tmp_path / "scan.mrd"))
    assert np.allclose(image, OBJECT, atol=1e-4) and len(scan.doubts) == 2


def test_separate_calibration_stays_apart_and_integrated_calibration_joins_the_image(tmp_path):
    regular, central = np.arange(-24, 24, 4), np.arange(-6, 6)
    _, scan = combined(raw_file(OBJECT, lines=regular, reference=12).write(tmp_path / "separate.mrd"))
    assert list(scan.lines(1)) == list(regular) and list(scan.calibration_lines(1)) == list(central)

    file = raw_file(OBJECT, lines=np.union1d(regular, central))
    is_central, is_regular = (np.isin(lines_of(file), 24 + each) for each in (central, regular))
    file.heads["flags"][is_central] = bit("PARALLEL_CALIBRATION")
    file.heads["flags"][is_central & is_regular] = bit("PARALLEL_CALIBRATION_AND_IMAGING")
    _, scan = combined(file.write(tmp_path / "integrated.mrd"))
    assert list(scan.lines(1)) == list(np.union1d(regular, central)) and not scan.is_full
    assert list(scan.calibration_lines(1)) == list(central)


def test_the_noise_covariance_is_that_of_the_lines_as_they_are_read(tmp_path):
    mixing = np.eye(4) + 0.3 * np.random.default_rng(1).normal(size=(4, 4))
    file = raw_file(OBJECT, noise=0.1, mixing=mixing)
    file.heads["sample_time_us"] = 5
    file.heads["sample_time_us"][:40], file.samples[:40] = 20, np.array(file.samples[:40]) / 2
    clean = raw_file(OBJECT).write(tmp_path / "clean.mrd")
    with open_scan(locate(str(file.write(tmp_path / "scan.mrd")))) as scan, open_scan(locate(str(clean))) as exact:
        noise = (scan.read(0).image.values - exact.read(0).image.values).reshape(4, -1)
        assert np.allclose(scan.noise_covariance, np.cov(noise), atol=0.002) and exact.noise_covariance is None


def test_an_adjustment_scan_beside_the_image_is_passed_over(tmp_path):
    adjustment, path = raw_file(OBJECT[:1], coils=2), tmp_path / "scan.mrd"
    name = "<measurementInformation><protocolName>AdjCoilSens</protocolName></measurementInformation>"
    adjustment.xml = adjustment.xml.replace("<encoding>", f"{name}<encoding>")
    with pytest.raises(InputError, match=r"only a coil adjustment scan.*-z -1"):
        combined(adjustment.write(path, "dataset_1"))
    assert np.allclose(combined(raw_file(OBJECT).write(path, "dataset_2"))[0], OBJECT, atol=1e-4)
    with pytest.raises(InputError, match="2 measurements"):
        combined(raw_file(OBJECT).write(path, "dataset_3"))


def in_xml(old, new):
    return lambda file: setattr(file, "xml", file.xml.replace(old, new, 1))


def in_heads(value, *names, where=slice(48, 96)):
    def change(file):
        column = file.heads
        for name in names:
            column = column[name]
        column[where] = value

    return change


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (in_xml("cartesian", "radial"), "non-Cartesian.*radial"),
        (in_xml("cartesian", PATIENT), "non-Cartesian"),
        (in_xml("<z>1</z>", "<z>32</z>"), "3D scan"),
        (in_heads(1, "idx", "kspace_encode_step_2"), "3D scan"),
        (in_xml("<x>80</x>", "<x>1000000000</x>"), "header is impossible"),
        (in_xml("<x>320.0</x>", "<x>-5</x>"), "header is impossible"),
        (in_xml("<y>48</y>", f"<y>{PATIENT}</y>"), "header is impossible"),
        (in_xml("<y>48</y>", "<y>1024</y>"), "limits are 16 to 640"),
        (in_xml("</encoding>", ""), "not valid XML"),
        (in_heads(1, "idx", "contrast"), "2 echoes"),
        (in_heads(1, "idx", "repetition"), "2 repetitions"),
        (in_heads(0, "idx", "slice"), "2 readouts claim line"),
        (in_heads([-80, -96, 17], "position"), "unevenly spaced"),
        (in_heads(0, "position", where=slice(None)), "one position"),
        (in_heads([0, 0, 1], "read_dir"), "not parallel"),
        (in_heads(bit("NOISE_MEASUREMENT"), "flags", where=slice(None)), "only noise"),
        (lambda file: file.keep(lines_of(file) % 2 == 0), "calibration is missing"),
        (lambda file: file.keep(slice(-20)), "cut short"),
        (lambda file: file.add(file.heads[:1], [np.ones((2, 80))]), "mixes readouts of 2 and 4 coils"),
        (lambda file: file.add(file.heads[:1], [np.ones((65, 80))]), "65 coils"),
        (lambda file: file.samples[70].fill(np.nan), "not finite"),
    ],
)
def test_bad_input_is_refused_by_name(tmp_path, change, cause):
    change(file := raw_file(OBJECT))
    with pytest.raises(InputError, match=rf"scan\.mrd: .*{cause}") as refusal:
        combined(file.write(tmp_path / "scan.mrd"))
    assert PATIENT not in str(refusal.value)


@pytest.mark.parametrize(("share", "cause"), [(0, "not an HDF5 file"), (0.01, "truncated"), (0.9, "truncated")])
def test_a_truncated_file_is_refused(tmp_path, share, cause):
    content = (path := raw_file(OBJECT).write(tmp_path / "scan.mrd")).read_bytes()
    path.write_bytes(content[: int(share * len(content))])
    with pytest.raises(InputError, match=cause):
        combined(path)


def test_a_scan_is_read_and_fingerprinted_in_a_bucket(tmp_path, bucket):
    (bucket / "scan.mrd").write(raw_file(OBJECT).write(tmp_path / "scan.mrd").read_bytes())
    assert np.allclose(combined(bucket / "scan.mrd")[0], OBJECT, atol=1e-4)
    expected = content_fingerprint((tmp_path / "scan.mrd").read_bytes())
    assert file_fingerprint(bucket / "scan.mrd") == file_fingerprint(locate(tmp_path / "scan.mrd")) == expected
