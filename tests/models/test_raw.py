"""The mathematics of the reconstruction from raw k-space."""

import numpy as np
import pytest
import torch

from models.networks.spec import NetworkSpec
from models.raw.cascade import RawCascade
from models.raw.coils import fine_maps, noise_variance, virtual_coils, whitening
from models.raw.encoding import ExactSolve, Measured, iterated_sense, line_waves
from models.raw.lines import central_gap, pattern_lines, random_lines
from models.raw.reconstruction import SliceProblem
from models.raw.simulation import loop_fields, simulated_examples
from models.raw.slices import Lines, RawSlice
from models.recon.augmentation import PATCH, Patches
from tests.raw_files import centred_fft, coil_fields, lopsided

OBJECT = lopsided((1, 60, 64))[0]
CPU = torch.device("cpu")


def complex_noise(rng, *shape):
    return rng.normal(0, 0.5**0.5, (*shape, 2)) @ [1, 1j]


def scanned(fields, lines, noise):
    """Return a slice with 24 calibration lines. `noise` is the matrix that mixes white noise into the coils."""
    hybrid = centred_fft(fields * OBJECT, (-1,))
    hybrid += np.tensordot(noise, complex_noise(np.random.default_rng(0), *hybrid.shape), 1)
    full = Lines(hybrid.astype("c8"), np.arange(64) - 32)
    return RawSlice(full.only(lines), full.only(np.arange(-12, 12)), 64)


@pytest.mark.parametrize("size", [20, 21])
def test_both_solves_agree_with_a_dense_one_that_is_built_from_the_fft(size):
    rng, lines = np.random.default_rng(0), np.array([-7, -3, 0, 1, 2, 6])
    maps, data = complex_noise(rng, 3, 2, size), complex_noise(rng, 3, 2, len(lines))
    tensors = (torch.from_numpy(each[None]).to(torch.complex64) for each in (data, maps))
    measured, weight = Measured(*tensors, line_waves(size, lines), torch.ones(1, 1, 1)), torch.full((1, 1, 1), 0.05)
    exact = ExactSolve(measured, weight)(measured.adjoint(measured.lines))[0]
    for row in range(2):
        matrix = centred_fft(maps[:, row, None] * np.eye(size), (-1,))[..., size // 2 + lines]
        matrix = matrix.transpose(0, 2, 1).reshape(-1, size)
        expected = np.linalg.solve(
            matrix.conj().T @ matrix + 0.05 * np.eye(size), matrix.conj().T @ data[:, row].ravel()
        )
        assert np.allclose(exact[row], expected, atol=1e-3)
        assert np.allclose(iterated_sense(measured, weight, 60)[0, row], expected, atol=1e-3)


@pytest.mark.parametrize("coils", [4, 32])
def test_espirit_finds_the_coils_and_leaves_out_the_air(coils):
    fields = coil_fields(coils, OBJECT.shape)
    found = virtual_coils(scanned(fields, np.arange(-32, 32), 0.003 * np.eye(coils)), np.eye(coils) / 0.003)
    maps = fine_maps(found.coarse, found.shape).numpy()
    agreement = np.abs((np.tensordot(found.mixing * 0.003, fields, 1).conj() * maps).sum(0))
    assert len(maps) == min(coils, 12) and agreement[OBJECT > 0].min() > 0.999
    assert not maps[:, 0, 0].any()


def test_sense_unfolds_regular_lines_in_the_units_of_the_scanners_coils_however_their_noise_is_mixed():
    mixing = 1e-3 * np.diag(np.geomspace(0.3, 3, 8)) @ (np.eye(8) + 0.2 * np.random.default_rng(1).normal(size=(8, 8)))
    raw = scanned(coil_fields(8, OBJECT.shape), np.arange(-32, 32, 2), mixing)
    whitener = whitening(mixing @ mixing.T)
    assert np.allclose(whitener @ mixing @ mixing.T @ whitener.conj().T, np.eye(8), atol=1e-6)
    image = SliceProblem(raw.image, virtual_coils(raw, whitener), 1000, CPU).sense()
    assert np.abs(image - OBJECT)[OBJECT > 0].mean() < 0.01


def test_noise_is_estimated_without_a_noise_scan():
    raw = scanned(coil_fields(12, OBJECT.shape), np.arange(-32, 32), 0.02 * np.eye(12))
    assert noise_variance(raw.image) ** 0.5 == pytest.approx(0.02, rel=0.1)


@torch.no_grad()
def test_the_measured_lines_overrule_whatever_the_networks_make_of_the_t1w():
    torch.manual_seed(0)
    model = RawCascade(NetworkSpec("cascade", (8, 8), 2))
    for stage in model.stages:
        stage.last.bias.fill_(1)  # Each stage now copies the T1w's detail, and adds a constant.
    raw = scanned(np.ones((1, 1, 1)), np.arange(-8, 8), np.full((1, 1), 1e-3))
    problem = SliceProblem(raw.image, virtual_coils(raw, np.full((1, 1), 1e3)), 1000, CPU)
    guided, unguided = (problem.reconstruct(model, t1) for t1 in (OBJECT[::-1].astype("f4"), None))
    assert np.abs(guided.image - unguided.image).max() > 0.1
    assert guided.residual.max() < 2e-3 and guided.unexplained == 0


def test_a_loop_has_the_field_of_biot_and_savart_on_its_axis_and_far_away():
    angles = np.linspace(0, 2 * np.pi, 400, endpoint=False)
    wire = 0.1 * np.column_stack([np.cos(angles), np.sin(angles), 0 * angles])
    for point in np.array([[0, 0, 0.07], [1.0, 0.5, 1.5]]):
        offsets = point - wire
        expected = (np.cross(np.cross([0, 0, 1], wire), offsets) / np.linalg.norm(offsets, axis=1)[:, None] ** 3).mean(
            0
        )
        found = loop_fields(torch.tensor(point), torch.zeros(3), torch.tensor([0, 0, 1.0]), torch.tensor(0.1))
        assert np.allclose(found * 0.1**2 / 2, expected, atol=0.01 * np.linalg.norm(expected))


def test_simulated_lines_are_those_of_their_target_with_about_the_stated_noise():
    t2 = torch.full((4, 1, *PATCH), 0.6)
    for seed in range(6):
        rng, generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
        examples = simulated_examples(Patches(t2, t2, t2, t2, torch.ones_like(t2)), rng, generator)
        measured, power = examples.measured, examples.measured.maps.abs().square().sum(1)
        assert torch.allclose(power[examples.t2 > 0.02], torch.tensor(1.0), atol=1e-4)
        energy = (
            measured.lines.abs().square().sum((1, 2, 3)) - measured.noise.flatten() ** 2 * measured.lines[0].numel()
        )
        share = energy / examples.t2.square().sum((1, 2))
        assert share.max() < 1.02 and share.min() > 0.02


def test_patterns_have_the_lines_that_their_ratio_says():
    assert [len(pattern_lines(name, 240, 8)) for name in ("spread", "centre", "regular", "integrated")] == [
        29,
        29,
        30,
        51,
    ]
    assert list(pattern_lines("centre", 240, 8)) == list(range(-14, 15))
    assert len(pattern_lines("spread", 240, 2)) == 119
    assert [central_gap(pattern_lines(name, 240, 8), 1) for name in ("spread", "regular")] == [1, 8]
    rng = np.random.default_rng(0)
    ratios = [128 / len(random_lines(128, 8, rng)) for _ in range(200)]
    assert min(ratios) < 2 and 11 < max(ratios) < 20
