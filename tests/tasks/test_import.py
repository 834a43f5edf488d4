import numpy as np
import pytest
from scipy.io import savemat

from infra.errors import InputError
from infra.storage import locate
from models.kspace import fit_matrix, to_image, to_kspace
from tasks.demo.cohort import moled_exam
from tasks.importing.settings import ImportSettings
from tasks.importing.stage import import_scan
from tasks.protocols.loading import load_protocol
from tests.cohorts import anat, contents, load


@pytest.fixture(scope="module")
def image():
    return moled_exam(3, load_protocol("se-moled"), 1)[0][..., 0]


def imported(path, **settings):
    cohort = locate(path.parent / "cohort")
    import_scan(locate(path), cohort, ImportSettings(protocol="se-moled", subject="sub-1", overwrite=True, **settings))
    magnitude, phase = (load(anat(cohort, "1", f"acq-moled_part-{part}_T2w.nii.gz")) for part in ("mag", "phase"))
    return (magnitude.get_fdata() * np.exp(1j * phase.get_fdata())).squeeze(), magnitude.header


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def raw(image):
    """Eight coils at twofold acceleration, with a ghost of 0.7 samples."""
    x, y = np.ogrid[-1:1:128j, -1:1:128j]
    angles = np.arange(8)[:, None, None] * np.pi / 4
    coils = np.exp(-((x - np.cos(angles)) ** 2 + (y - np.sin(angles)) ** 2) + 1j * angles)
    full = to_kspace(coils / np.linalg.norm(coils, axis=0) * image)

    def ghosted(lines):
        turns = np.outer(np.arange(128) - 64, 0.35 / 128 * (-1) ** np.arange(lines.shape[-1]))
        return to_kspace(to_image(lines, (1,)) * np.exp(2j * np.pi * turns), (1,))

    kspace = np.zeros_like(full)
    kspace[..., 1::2] = ghosted(full[..., 1::2])
    navigators = ghosted(full[..., [16] * 3])
    return {
        "ksp": kspace.transpose(1, 0, 2),
        "knav": navigators.transpose(1, 0, 2),
        "acs": full[..., 36:60].transpose(1, 2, 0),
    }


def test_a_charles_file_gives_its_first_train_on_the_protocols_matrix(image, tmp_path):
    padded = to_image(fit_matrix(to_kspace(image), (256, 256))).T
    np.dstack([padded.real, padded.imag, 2 * padded.real, 2 * padded.imag]).astype("<f4").tofile(
        path := tmp_path / "a.Charles"
    )
    first, header = imported(path)
    assert error(first, image) < 1e-5 and header["sform_code"] == header["qform_code"] == 0
    second, header = imported(path, trains=2, orientation="lps")
    assert error(second, 2 * image) < 1e-5 and np.diag(header.get_sform())[:3] == pytest.approx([-1.71875, -1.71875, 4])
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"a\.Charles.*truncated"):
        imported(path)


def test_raw_coils_are_unghosted_filled_and_combined(image, tmp_path):
    savemat(path := tmp_path / "raw.mat", raw(image))
    assert error(np.abs(imported(path)[0]), np.abs(image)) < 0.06


def test_an_oversampled_readout_is_asked_for_and_then_removed(image, tmp_path):
    savemat(path := tmp_path / "a.mat", {"data": to_kspace(fit_matrix(image, (256, 128)))})
    with pytest.raises(InputError, match="--oversampling 2"):
        imported(path)
    assert error(np.abs(imported(path, oversampling=2)[0]), np.abs(image)) < 1e-5


def test_what_cannot_be_known_or_handled_is_named(image, tmp_path):
    kspace = to_kspace(image)
    cases = {
        "channel layout": {"ksp": np.dstack([kspace] * 3)},
        "ramp sampling": {"ksp": np.pad(kspace, ((16, 16), (0, 0)), "edge")},
        "--variable": {"first": kspace, "second": kspace},
        "needs the phase": {"ksp": np.abs(kspace)},
        "calibration lines": {name: values for name, values in raw(image).items() if name != "acs"},
        "does not show": {"ksp": to_kspace(np.abs(image) > 0.1)},
    }
    for cause, variables in cases.items():
        savemat(tmp_path / "a.mat", variables)
        with pytest.raises(InputError, match=rf"a\.mat.*{cause}"):
            imported(tmp_path / "a.mat")
    assert not (tmp_path / "cohort").exists()


def test_a_scan_is_not_replaced_unasked(image, tmp_path):
    savemat(path := tmp_path / "a.mat", {"ksp": np.dstack([to_kspace(image)] * 2)})
    assert imported(path, axes="rps")[0].shape == (128, 128, 2)
    with pytest.raises(InputError, match="already holds"):
        import_scan(
            locate(path), locate(tmp_path / "cohort"), ImportSettings(protocol="se-moled", subject="1", axes="rps")
        )


def test_a_scan_that_the_user_stored_is_not_replaced_even_when_asked(image, tmp_path):
    savemat(path := tmp_path / "a.mat", {"ksp": to_kspace(image)})
    for ending in ("mag_T2w.nii", "mag_T2w.json", "phase_T2w.nii", "phase_T2w.json"):
        anat(cohort := locate(tmp_path / "cohort"), "1", f"acq-moled_part-{ending}").write(b"mine")
    before = contents(cohort)
    with pytest.raises(InputError, match="in the way"):
        imported(path)
    assert contents(cohort) == before
