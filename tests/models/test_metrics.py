import numpy as np
import pytest
from scipy import ndimage

from models.metrics import image_scores, map_errors, psnr, robust_peak, ssim_map


@pytest.fixture
def scan():
    rng = np.random.default_rng(0)
    truth = ndimage.gaussian_filter(rng.uniform(0, 1000, (12, 60, 60)), 1).astype(np.float32)
    brain = np.zeros(truth.shape, bool)
    brain[:, 10:50, 10:50] = True
    lesion = np.zeros_like(brain)
    lesion[6, 28:33, 28:33] = True
    regions = {"brain": brain, "whole": np.ones_like(brain), "lesions": lesion}
    return truth + rng.normal(0, 20, truth.shape).astype(np.float32), truth, regions


def test_the_psnr_of_a_sound_scan_is_the_textbook_one(scan):
    estimate, truth, regions = scan
    for name in ("brain", "whole"):
        mask = regions[name]
        expected = 20 * np.log10(truth[mask].max() / np.sqrt(np.mean((estimate - truth)[mask] ** 2)))
        assert psnr(estimate, truth, mask) == pytest.approx(expected)
        assert image_scores(*scan)[name]["psnr_db"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("place", "value"), [(np.s_[6, 30, 30], 32767), (np.s_[6, 30, 30], 1000), (np.s_[1:4, 20:23, 20:23], 5000)]
)
@pytest.mark.parametrize("is_reproduced", [False, True])
def test_bright_voxels_decide_no_score(scan, place, value, is_reproduced):
    estimate, truth, regions = scan
    expected = image_scores(*scan)
    truth[place] = value
    if is_reproduced:
        estimate[place] = 0.9 * value
    found = image_scores(estimate, truth, regions)
    assert psnr(estimate, truth, regions["brain"]) == pytest.approx(expected["brain"]["psnr_db"], abs=0.02)
    for name in ("brain", "whole"):
        assert found[name] == pytest.approx(expected[name], rel=0.01)
    assert found["lesions"]["psnr_db"] == pytest.approx(expected["lesions"]["psnr_db"], abs=1)


def test_a_bright_voxel_that_the_estimate_invents_is_an_error(scan):
    estimate, truth, regions = scan
    before = psnr(estimate, truth, regions["brain"])
    estimate[6, 30, 30] = 32767
    assert psnr(estimate, truth, regions["brain"]) < before - 10


def test_a_small_object_in_an_empty_image_is_no_outlier():
    assert robust_peak(np.pad([3.0, 5.0], 10_000)) == 5


def test_ssim_is_equation_13_of_wang_et_al(scan):
    x, y = (each[0, 7:14, 17:24].astype(float) for each in scan[:2])
    c1, c2, covariance = (0.01 * 700) ** 2, (0.03 * 700) ** 2, np.mean((x - x.mean()) * (y - y.mean()))
    expected = (2 * x.mean() * y.mean() + c1) * (2 * covariance + c2)
    expected /= (x.mean() ** 2 + y.mean() ** 2 + c1) * (x.var() + y.var() + c2)
    assert ssim_map(scan[0][0], scan[1][0], 700)[10, 20] == pytest.approx(expected, abs=1e-4)


def test_scores_of_a_known_offset():
    truth, inside = np.full((2, 16, 16), 4.0), np.ones((2, 16, 16), bool)
    scores = image_scores(truth + 0.4, truth, {"brain": inside, "lesions": ~inside})
    assert scores == {"brain": pytest.approx({"psnr_db": 20, "normalised_mae": 0.1, "ssim": 2.2001 / 2.2101})}


def test_map_errors_leave_out_fluid_and_tell_stripes_from_bias():
    truth, everywhere = np.full((1, 8, 24), 0.1), np.ones((1, 8, 24), bool)
    striped = truth * np.where(np.arange(24) % 2, 1.1, 0.9)
    truth[..., 8:] = 2
    assert map_errors(striped, truth, everywhere) == pytest.approx({"voxel_error": 0.1, "region_error": 0, "bias": 0})
    assert map_errors(0.8 * truth, truth, everywhere)["bias"] == pytest.approx(-0.2)
