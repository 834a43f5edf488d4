"""The differentiable signal model, the field map, and the refinement that uses both."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from models.mapping.echo_model import fit_echo_model
from models.mapping.refinement import refine
from models.metrics import map_errors
from models.physics.differentiable import SignalModel, Spins
from models.physics.signal import Conditions, Phantom, simulate
from models.physics.sums import power_sums, wave_sums
from tasks.protocols.loading import load_protocol
from tests.mapping.scans import sample

THREE = "sage-moled"


def gradients(function, *inputs):
    leaves = [each.clone().requires_grad_() for each in inputs]
    values = function(*leaves)
    values = torch.view_as_real(values) if values.is_complex() else values
    weights = torch.randn(values.shape, generator=torch.Generator().manual_seed(1))
    return [values.detach(), *torch.autograd.grad((values * weights).sum(), leaves)]


def assert_alike(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert (one - other).norm() < 1e-4 * other.norm()


def test_the_compiled_sums_and_their_gradients_are_those_of_plain_torch():
    def random(*shape):
        return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))

    def geometric(starts, logs):
        return (torch.complex(*starts)[..., None] * (torch.complex(*logs)[..., None] * torch.arange(9)).exp()).sum(1)

    def waves(logs, turns, maps):
        terms = torch.complex(logs @ maps, 2 * torch.pi * turns @ maps).exp()
        return torch.view_as_real(torch.stack([terms[:2].sum(0), terms[2:].sum(0)])).movedim(-1, 0)

    inputs = random(2, 3, 21), 0.2 * random(2, 3, 21).flip(0)
    assert_alike(gradients(lambda *given: power_sums(*given, 9), *inputs), gradients(geometric, *inputs))
    inputs, groups = (0.3 * random(5, 4), random(5, 4).flip(0), random(4, 600)), np.array([0, 0, 1, 1, 1])
    assert_alike(gradients(lambda *given: wave_sums(*given, groups), *inputs), gradients(waves, *inputs))


@pytest.mark.parametrize("name", ["se-moled", "gre-moled", "mqmoled", THREE])
def test_the_differentiable_model_gives_the_simulators_signal(name):
    protocol, axis = load_protocol(name), (torch.arange(256) - 128) / 256
    x, y = torch.meshgrid(axis, axis, indexing="ij")
    m0 = (-(((x / 0.25) ** 2 + ((y - 0.05) / 0.3) ** 2) ** 3)).exp()
    m0, r2, b0 = m0 * (m0 > 1e-3), 14 + 20 * x, 30 * y + 15 * (9 * x).sin()
    phantom = Phantom(m0.numpy(), 1.2, 1 / r2.numpy(), 0.15, b0.numpy(), 0.9)
    signals = simulate(protocol, phantom, Conditions(time_bandwidth=4))
    density = torch.stack([m0, 0 * m0])[:, None].expand(-1, len(signals), -1, -1)
    spins = Spins(density, r2, 0 * m0 + 1 / 0.15, b0, 0 * m0 + np.log(0.9))
    modelled = SignalModel(protocol, axis, axis)(spins, torch.zeros(4 * len(signals), 3)).numpy()
    for train, signal, found in zip(protocol.trains, signals, modelled, strict=True):
        expected, margin = train.in_k_order(signal) / 4, (128 - train.lines) // 2
        assert np.linalg.norm(found[:, margin : 128 - margin] - expected) < 0.05 * np.linalg.norm(expected)


def truth_of(scan, blur=0.0, factor=1.0):
    inside = scan.labels["m0"] > 0

    def blurred(times):
        logs = ndimage.gaussian_filter(np.log(times.clip(0.005, 0.65)) * inside, blur)
        return np.exp(logs / ndimage.gaussian_filter(inside + 1e-6, blur)) * inside

    return {name: torch.tensor(factor * blurred(scan.labels[name])).float() for name in ("t2", "t2star")}


def test_the_field_map_follows_steep_b0_with_its_sign_and_its_mean():
    scan = sample(THREE, steep_b0_share=1, steep_b0_hz=60, b0_hz=(5, 45))
    brain = scan.labels["brain"]
    fit = fit_echo_model(torch.from_numpy(scan.kspace), load_protocol(THREE), truth_of(scan), torch.from_numpy(brain))
    errors = np.abs(fit.b0.numpy() - scan.labels["b0"])[brain]
    assert np.ptp(scan.labels["b0"][brain]) > 50 and np.median(errors) < 6 and np.percentile(errors, 95) < 18


def test_refinement_takes_blurred_and_biased_maps_towards_the_truth():
    scan = sample(THREE, noise=0.002, b1=0.9, time_bandwidth=4)
    start, labels, brain = truth_of(scan, blur=3, factor=1.25), scan.labels, scan.labels["brain"]
    errors = torch.full((2, 128, 128), 0.3)
    refined = refine(torch.from_numpy(scan.kspace), load_protocol(THREE), start, errors, torch.from_numpy(brain), 60)
    for name, times in zip(start, refined.maps, strict=True):
        before, after = (
            map_errors(each[None].numpy(), labels[name][None], brain[None]) for each in (start[name], times)
        )
        assert before["region_error"] > 0.2 and after["region_error"] < 0.4 * before["region_error"]
    m0, b0 = refined.fields.numpy()[:, brain]
    assert np.median(np.abs(b0 - labels["b0"][brain])) < 4
    assert np.median(m0 / labels["m0"][brain]) == pytest.approx(1, abs=0.25)
