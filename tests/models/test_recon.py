import numpy as np
import pytest
import torch

from models.networks.spec import NetworkSpec
from models.recon.augmentation import CROP, PATCH, Patches, training_patches
from models.recon.cascade import Cascade, local_regression
from models.recon.consistency import Estimate, missing_band
from models.recon.lesions import measure_lesions
from models.recon.losses import ERROR_FLOOR, PatchLoss, interval_loss
from models.recon.painting import paint_slab
from models.recon.ratios import draw_ratio
from models.recon.sampling import Sampling
from models.recon.self_test import readout_self_test
from models.recon.volumes import keep_measured_band, reconstruct


def small_cascade():
    torch.manual_seed(0)
    model = Cascade(NetworkSpec("cascade", (8, 8), depth=2), 3)
    for stage in model.stages:
        torch.nn.init.normal_(stage.last.weight, std=0.05)
    return model.eval()


def nested_labels():
    radius = np.linalg.norm(np.indices((64, 64, 64)).T - 32, axis=-1).T
    return np.select([radius < 8, radius < 20, radius < 25, radius < 27, radius < 31], [4, 2, 3, 24, 511]).astype("i2")


@pytest.mark.parametrize("lines", [5, 8, 21])
def test_the_cascade_keeps_the_measured_band_of_any_width_at_odd_sizes(lines):
    t1, t2 = (1 + torch.rand(2, 6, 21, 45)).numpy()
    sampling = Sampling.central(t2.shape, lines)
    fast = sampling.zero_filled(t2)
    image, half_width = reconstruct(small_cascade(), t1, fast, sampling)
    paired = np.s_[..., : (lines + 1) // 2]
    assert np.fft.rfft(image)[paired] == pytest.approx(np.fft.rfft(t2)[paired], abs=1e-3)
    assert np.abs(image - fast).mean() > 1e-3
    assert half_width == pytest.approx(0.05)  # The untrained width, however many windows hold a slice.


@pytest.mark.parametrize("slices", [1, 2, 3, 4, 9])
def test_mirrored_and_cropped_windows_land_where_they_came_from(slices, monkeypatch):
    monkeypatch.setattr(Cascade, "forward", lambda self, t1, fast, sampling: Estimate(t1, fast))
    truth = np.zeros((slices, 90, 32), np.float32)
    truth[:, 30:41] = 1 + np.random.default_rng(0).random((slices, 11, 32))
    sampling = Sampling.central(truth.shape, 5)
    image, half_width = reconstruct(small_cascade(), truth, sampling.zero_filled(truth), sampling)
    assert image == pytest.approx(truth, abs=1e-4) and half_width == pytest.approx(sampling.zero_filled(truth))


def test_the_last_step_keeps_all_of_a_scan_with_a_phase():
    rng, sampling = np.random.default_rng(0), Sampling.central((8, 64), 15)
    truth = 1 + rng.random((2, 8, 64), np.float32)
    fast = np.abs(sampling.adjoint(sampling.forward(truth * np.exp(1j * np.arange(64) / 3).astype("c8"))))
    detail = missing_band(truth, sampling)
    estimate = 1 + detail
    keep_measured_band(small_cascade(), estimate, fast, sampling)
    assert estimate == pytest.approx(fast + detail, abs=1e-5) and np.abs(missing_band(fast, sampling)).max() > 0.01


@pytest.mark.parametrize(("trust", "benefit_db", "best_share"), [(0.5, 6.02, 1), (3, -6.02, 1 / 3), (-1, -6.02, 0)])
def test_the_self_test_measures_what_the_t1w_adds(trust, benefit_db, best_share, monkeypatch):
    def copying(self, t1, fast, sampling):  # With equal images, this leaves (1 - trust) of zero-filling's error.
        return Estimate(fast + trust * missing_band(t1, sampling), None)

    monkeypatch.setattr(Cascade, "forward", copying)
    image, sampling = 2 + np.random.default_rng(0).random((5, 48, 64), np.float32), Sampling.central((48, 64), 15)
    found = readout_self_test(small_cascade(), image, sampling.zero_filled(image), image > 0, sampling)
    assert found == pytest.approx((benefit_db, best_share), abs=0.01)


def test_the_local_regression_finds_each_regions_own_slope():
    t1 = torch.rand(1, 1, 32, 96)
    slope, correlation = local_regression(torch.cat([2 - 1.5 * t1[..., :48], 0.5 * t1[..., 48:]], -1), t1)
    assert slope[..., :30].numpy() == pytest.approx(-1.5, abs=0.01)
    assert slope[..., 66:].numpy() == pytest.approx(0.5, abs=0.01)
    assert correlation[..., :30].numpy() == pytest.approx(-1, abs=0.01)


def test_the_interval_loss_is_least_at_the_90_percent_quantile():
    errors, widths = torch.randn(20000, generator=torch.Generator().manual_seed(0)), torch.linspace(1, 2.5, 76)
    assert widths[interval_loss(widths[:, None], errors).mean(1).argmin()] == pytest.approx(1.645, abs=0.05)


def test_decoys_cost_their_weight_times_the_squared_change_that_they_make():
    (t1, fast, t2), sampling = torch.rand(3, 4, 3, 16, 16), Sampling.central((16, 16), 3)
    loss = PatchLoss(lambda t1, fast, _: Estimate(fast + 0.5 * t1, None), decoy_weight=8)
    plain, both = (
        loss(Patches(each, fast, t2, t2, torch.ones_like(t2)), sampling) for each in (t1, torch.cat([t1, t1[:1] + 0.2]))
    )
    baseline = missing_band(t2[0], sampling).square().mean() + ERROR_FLOOR
    assert float(both - plain) == pytest.approx(8 * 0.1**2 / float(baseline), rel=1e-3)


def test_patches_are_aligned_pairs_whose_fast_scan_is_the_band_of_their_t2w():
    anatomy = torch.nn.functional.interpolate(torch.rand(1, 1, 40, 40), CROP, mode="bilinear")[0].expand(3, *CROP)
    crops = (
        torch.stack([1 - 0.8 * anatomy, 0.2 + 0.8 * anatomy, torch.ones_like(anatomy)]).half().expand(24, 3, 3, *CROP)
    )
    sampling = Sampling.at_ratio(PATCH, 4)
    first, again = (
        training_patches(crops, torch.ones(24, 3), sampling, 2, torch.Generator().manual_seed(1)) for _ in range(2)
    )
    assert all(torch.equal(a, b) for a, b in zip(first, again, strict=True))
    assert len(first.t1) == 26 and 0 < (first.t1[24:] != first.t1[:2]).float().mean() < 0.2
    pairs = zip(first.t1.flatten(1).numpy(), first.t2.flatten(1).numpy(), strict=False)
    assert np.median([np.corrcoef(t1, t2)[0, 1] for t1, t2 in pairs if t1.any()]) < -0.7
    departures = (first.fast - sampling.zero_filled(first.noisy_t2)).abs().mean((1, 2, 3))
    assert departures.median() < 0.002 < departures.max()  # Only some scans have a phase or a filter.


def test_ratios_span_two_to_twelve_and_favour_eight():
    rng = np.random.default_rng(0)
    lines = np.array([len(Sampling.at_ratio(PATCH, draw_ratio(rng)).lines) for _ in range(2000)])
    assert set(range(9, 64, 2)) <= set(lines) and np.isin(lines, [15, 17]).mean() > 0.35


@pytest.mark.parametrize("seed", range(4))
def test_painted_slabs_have_the_contrasts_of_a_t1w_and_a_t2w(seed):
    (t1, t2, brain), spacing_mm = paint_slab(nested_labels(), 5, np.random.default_rng(seed))
    assert t1.shape == (5, 64, 64) and tuple(spacing_mm[1:]) == (1, 1) and not t2[:, 0, 0].any()
    assert np.corrcoef(t1[brain > 0], t2[brain > 0])[0, 1] < -0.3


def test_each_lesion_is_measured_on_its_own():
    truth, lesions = np.ones((5, 40, 40)), np.zeros((5, 40, 40), bool)
    for box, level in ((np.s_[1:4, 5:15, 5:15], 1.5), (np.s_[2, 30:32, 30:33], 2), (np.s_[2, 30:32, 5:7], 1.01)):
        truth[box], lesions[box] = level, True
    result = np.where(truth == 2, 1.1, truth)
    large, faint, small = measure_lesions({"result": result}, truth, lesions, truth > 0, np.array([4, 0.5, 0.5]))
    assert (large.volume_mm3, small.volume_mm3, small.centre) == (300, 6, (2, 30.5, 31))
    assert (large.contrast, small.contrast, faint.kept) == (0.5, 1, {})
    assert (large.kept["result"], small.kept["result"]) == pytest.approx((1, 0.1))
