import numpy as np
import pytest
import torch

from models.engine import reconstruct
from models.kspace import to_image, to_kspace
from models.mapping import Mapper, MappingSpec, MaskedPretraining, echo_features, patch_mask
from models.moled.separation import fit_echoes
from models.moled.signal import Phantom, simulate
from models.networks.backbone import Backbone
from models.networks.spec import MAPPING_NETWORKS, RECON_NETWORKS
from models.recon import ReconSpec, Reconstructor, low_pass
from models.training import _orthogonalised, rate_factor
from tasks.simulate.protocol_files import load_protocol


def disturbed(model):
    torch.manual_seed(0)
    for parameter in model.backbone.layers.last.parameters():
        torch.nn.init.normal_(parameter, std=0.02)
    return model.eval()


def disc_kspace(protocol):
    x, y = np.ogrid[-128:128, -128:128]
    signals = simulate(protocol, Phantom((np.hypot(x, y) < 80) * 1.0, 2.0, 0.08, 0.12))
    return np.stack([train.in_k_order(signal) for train, signal in zip(protocol.trains, signals, strict=True)])[None]


@pytest.mark.parametrize(("name", "millions"), [("dense-unet", 3.2), ("dense-unet-small", 0.84), ("unet", 9.5)])
def test_sizes_are_near_the_papers(name, millions):
    count = sum(parameter.numel() for parameter in Backbone(RECON_NETWORKS[name], 6, 3).parameters())
    assert count == pytest.approx(millions * 1e6, rel=0.08)


@pytest.mark.parametrize("name", RECON_NETWORKS)
def test_the_measured_band_survives_any_network_at_odd_sizes(name):
    model = disturbed(Reconstructor(ReconSpec(RECON_NETWORKS[name], 3, "both", keeps_band=True)))
    t1, t2 = 1 + torch.rand(2, 1, 3, 21, 45)
    result = model(t1, low_pass(t2, 5), 5)
    assert torch.allclose(low_pass(result, 5), low_pass(t2, 5), atol=1e-5)
    assert not torch.allclose(result, low_pass(t2, 5), atol=1e-5)


def test_windows_are_averaged_where_they_overlap():
    model = disturbed(Reconstructor(ReconSpec(RECON_NETWORKS["compact"], 3, "both", keeps_band=False)))
    t1, fast = torch.rand(2, 5, 16, 16)
    windows = [model(t1[None, n : n + 3], fast[None, n : n + 3], 3)[0].detach() for n in range(3)]
    volume = reconstruct(model, t1.numpy(), fast.numpy(), 3)
    assert volume[0] == pytest.approx(windows[0][0].numpy(), abs=2e-3)
    assert volume[2] == pytest.approx(((windows[0][2] + windows[1][1] + windows[2][0]) / 3).numpy(), abs=2e-3)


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
    core = left.T @ _orthogonalised(matrix) @ right.T
    assert torch.allclose(core, torch.eye(24), atol=0.35)


def test_the_papers_schedule_drops_tenfold_halfway():
    assert (rate_factor("step", 0.49), rate_factor("step", 0.5)) == (1, 0.1)
