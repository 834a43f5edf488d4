from copy import deepcopy

import numpy as np
import pytest
import torch

from models.engine import BATCH_PIXELS, tuned
from models.kspace import to_image, to_kspace
from models.mapping.features import echo_features
from models.mapping.field_map import undistorted
from models.mapping.network import Mapper, MappingSpec
from models.mapping.pretraining import MaskedPretraining, patch_mask
from models.mapping.separation import fit_echoes
from models.networks.backbone import Backbone, has_bfloat16
from models.networks.spec import MAPPING_NETWORKS, RECON_NETWORKS
from models.physics.signal import Phantom, simulate
from models.recon.consistency import DETAIL_GAIN
from models.recon.network import ReconSpec, Reconstructor
from models.recon.sampling import Sampling
from models.recon.volumes import reconstruct
from models.training.muon import orthogonalised
from models.training.trainer import rate_factor
from tasks.protocols.loading import load_protocol

THREE_LINES = Sampling.central((16, 16), 3)


def disturbed(model):
    torch.manual_seed(0)
    for parameter in model.backbone.layers.last.parameters():
        torch.nn.init.normal_(parameter, std=0.02)
    return model.eval()


def disc_kspace(protocol, **fields):
    x, y = np.ogrid[-128:128, -128:128]
    signals = simulate(protocol, Phantom((np.hypot(x, y) < 80) * 1.0, 2.0, 0.08, 0.12, **fields))
    return np.stack([train.in_k_order(signal) for train, signal in zip(protocol.trains, signals, strict=True)])[None]


@pytest.mark.parametrize(("name", "millions"), [("dense-unet", 3.2), ("dense-unet-small", 0.84), ("unet", 9.5)])
def test_sizes_are_near_the_papers(name, millions):
    count = sum(parameter.numel() for parameter in Backbone(RECON_NETWORKS[name], 6, 3).parameters())
    assert count == pytest.approx(millions * 1e6, rel=0.08)


@pytest.mark.parametrize("box", [False, True])
@pytest.mark.parametrize("name", ["compact", "dense-unet", "dense-unet-small", "unet"])
def test_the_measured_band_survives_any_network_at_odd_sizes(name, box):
    model = disturbed(Reconstructor(ReconSpec(RECON_NETWORKS[name], 3, "both", keeps_band=True)))
    t1, t2 = 1 + torch.rand(2, 1, 3, 21, 45)
    sampling = Sampling.at_ratio(t2.shape, 8, box)
    fast = sampling.zero_filled(t2)
    result = model(t1, fast, sampling).image
    assert torch.allclose(sampling.low_pass(result), fast, atol=1e-4) and not torch.allclose(result, fast, atol=1e-4)


def test_windows_are_averaged_where_they_overlap_and_every_other_is_mirrored():
    model = disturbed(Reconstructor(ReconSpec(RECON_NETWORKS["compact"], 3, "both", keeps_band=False)))
    t1, fast = torch.rand(2, 5, 16, 16)
    first, third = (model(t1[None, n : n + 3], fast[None, n : n + 3], THREE_LINES).image[0].detach() for n in (0, 2))
    second = model(t1[None, 1:4].flip(2), fast[None, 1:4].flip(2), THREE_LINES).image[0].detach().flip(1)
    volume = reconstruct(model, t1.numpy(), fast.numpy(), THREE_LINES).image
    assert volume[0] == pytest.approx(first[0].numpy(), abs=1e-5)
    assert volume[2] == pytest.approx(((first[2] + second[1] + third[0]) / 3).numpy(), abs=1e-5)


@pytest.mark.parametrize("bfloat16", [False, True])
@pytest.mark.parametrize("name", ["compact", "dense-unet-small", "unet"])
def test_tuning_a_network_keeps_its_output(name, bfloat16, monkeypatch):
    if bfloat16 and not has_bfloat16(torch.device("cpu")):
        pytest.skip("this CPU has no bfloat16")
    monkeypatch.setattr("models.networks.dense_inference.STRIP_VALUES", 2**16)
    monkeypatch.setattr("models.networks.backbone.has_bfloat16", lambda _: bfloat16)
    model = disturbed(Reconstructor(ReconSpec(RECON_NETWORKS[name], 3, "both", keeps_band=False)))
    for norm in (each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)):
        for values in (norm.weight, norm.bias, norm.running_mean):
            torch.nn.init.uniform_(values, -1, 1)
        torch.nn.init.uniform_(norm.running_var, 0.5, 2)
    images = torch.rand(2, 6, 50, 36)
    found, expected = tuned(deepcopy(model), "cpu").backbone(images), model.backbone(images)
    assert (found - expected).abs().max() < (0.03 if bfloat16 else 1e-4) * expected.abs().max()


def test_cores_that_share_out_the_batches_give_what_one_does(monkeypatch):
    monkeypatch.setitem(BATCH_PIXELS, "cpu", 1)
    model = disturbed(Reconstructor(ReconSpec(RECON_NETWORKS["compact"], 3, "both", keeps_band=True)))
    (t1, fast), before, results = torch.rand(2, 30, 16, 16).numpy(), torch.get_num_threads(), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(reconstruct(model, t1, fast, THREE_LINES).image)
        assert torch.get_num_threads() == threads
    torch.set_num_threads(before)
    assert np.array_equal(*results)


def test_the_displacement_is_b0_times_the_length_of_the_train():
    protocol, (x, y) = load_protocol("gre-moled-sage"), np.ogrid[-128:128, -128:128]
    b0 = 40 * (x / 80) ** 2 - 30 * y / 80
    found = echo_features(torch.from_numpy(disc_kspace(protocol, b0=b0)), protocol)[0, -1].numpy()
    inside = np.hypot(x, y)[::2, ::2] < 65
    assert (found - b0[::2, ::2] * 128 * 0.3e-3)[inside].std() < 0.25 * (b0[::2, ::2] * 128 * 0.3e-3)[inside].std()


def test_undistorting_inverts_a_stretch():
    place = torch.arange(64.0).view(1, 1, 1, 64)
    # What was at y is seen at 1.1 y - 3, so what is seen at p has moved by p - (p + 3) / 1.1.
    restored = undistorted((place + 3) / 1.1, place - (place + 3) / 1.1)
    assert torch.allclose(restored[..., 5:58], place[..., 5:58], atol=0.01)


def test_secondary_echoes_show_the_flip_angle():
    protocol = load_protocol("se-moled")
    weak, strong = (
        echo_features(torch.from_numpy(disc_kspace(protocol, b1=b1)), protocol)[0, -5, 64, 64] for b1 in (0.8, 1.2)
    )
    # A stimulated echo is tan(a) tan(a / 2) of the main one, which another like it overlaps with the opposite sign.
    shares = np.tan(np.radians([24, 36])) * np.tan(np.radians([12, 18]))
    assert strong / weak == pytest.approx(np.divide(*(shares / (1 - shares))[::-1]), rel=0.1)


def test_the_mask_hides_half_of_the_patches_anew_each_time():
    generator = torch.Generator().manual_seed(0)
    first, second = (patch_mask(torch.Size((2, 1, 32, 32)), generator) for _ in range(2))
    patches = torch.nn.functional.avg_pool2d(first.float(), 4)
    assert set(patches.unique().tolist()) == {0, 1} and patches.mean((1, 2, 3)).tolist() == [0.5, 0.5]
    assert not torch.equal(first, second)


def test_pretraining_scores_hidden_patches_only_and_trains_the_mapper():
    model = Mapper(MappingSpec(MAPPING_NETWORKS["compact"], load_protocol("se-moled"), "echoes"))
    hidden = patch_mask(torch.Size((1, 1, 32, 32)), torch.Generator())
    loss = MaskedPretraining(model)(torch.where(hidden, 0.5, 9.0), torch.ones(1, 1, 32, 32), hidden)
    loss.backward()
    assert loss.item() == pytest.approx(0.5)  # An untrained network gives zero.
    assert model.backbone.layers.last.weight.grad.any() and model.backbone.layers.first.weight.grad is None


def test_features_ignore_global_phase_and_scale():
    protocol = load_protocol("gre-moled")
    kspace = torch.from_numpy(to_kspace(to_image(disc_kspace(protocol))))
    first, second = (echo_features(each, protocol)[..., 40:88, 40:88] for each in (kspace, kspace * (300 - 700j)))
    assert torch.allclose(first, second, atol=1e-3)


@pytest.mark.parametrize(("name", "expected"), [("se-moled", 0.08), ("gre-moled", 0.048)])
def test_the_echo_fit_recovers_a_uniform_disc(name, expected):
    protocol = load_protocol(name)
    fitted = fit_echoes(torch.from_numpy(disc_kspace(protocol)), protocol)[0, 0, 48:80, 48:80]
    # Stimulated echoes fall into the same windows, which the fit does not model.
    assert fitted.median().item() == pytest.approx(expected, rel=0.07)


def test_orthogonalising_keeps_the_singular_vectors_and_evens_the_values():
    matrix = torch.randn(24, 60, generator=torch.Generator().manual_seed(0)) * torch.logspace(-1, 0, 24)[:, None]
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    core = left.T @ orthogonalised(matrix) @ right.T
    assert torch.allclose(core, torch.eye(24), atol=0.35)


def test_the_papers_schedule_drops_tenfold_halfway():
    assert (rate_factor("step", 0.49), rate_factor("step", 0.5)) == (1, 0.1)


def test_perfect_detail_restores_a_sharp_object_whatever_the_network_says_within_the_band():
    model, sampling = (
        Reconstructor(ReconSpec(RECON_NETWORKS["compact"], 3, "both", keeps_band=True)),
        Sampling.central((1, 120), 15),
    )
    truth = torch.zeros(1, 120)
    truth[:, 30:80], truth[:, 86:89], truth[:, 80:86] = 0.5, 1, 0.1
    fast = sampling.low_pass(truth).abs()
    for untrained in (-3, 0, 3):
        error = model.image(DETAIL_GAIN * (truth + untrained), fast, sampling) - truth
        assert error.norm() < 0.6 * (fast - sampling.low_pass(truth)).norm()
