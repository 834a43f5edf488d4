import numpy as np
import pytest
import torch

from models.kspace import to_kspace
from models.recon.sampling import Sampling, central_frequencies

SHAPES = [(12, 16), (13, 17), (12, 17)]


def complex_noise(seed, *shape):
    return np.random.default_rng(seed).standard_normal((*shape, 2), np.float32).view(np.complex64)[..., 0]


def scattered(shape):
    return Sampling(shape, central_frequencies(shape[0])[1:], (-8, -3, -1, 0, 2, 7))


@pytest.mark.parametrize("shape", SHAPES)
def test_the_forward_operator_picks_points_of_the_centred_fft(shape):
    sampling, images = scattered(shape), complex_noise(0, 2, *shape)
    rows, columns = np.ix_(np.add(sampling.samples, shape[0] // 2), np.add(sampling.lines, shape[1] // 2))
    expected = to_kspace(images)[:, rows, columns] / np.sqrt(np.prod(shape))
    assert sampling.forward(images) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("coil_count", [0, 3])
@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_the_adjoint_is_the_adjoint(shape, coil_count, convert):
    sampling, images = scattered(shape), convert(complex_noise(0, 2, *shape))
    coils = convert(complex_noise(1, 2, coil_count, *shape)) if coil_count else None
    measured = sampling.forward(images, coils)
    kspace = convert(complex_noise(2, *measured.shape))
    assert np.vdot(measured, kspace) == pytest.approx(np.vdot(images, sampling.adjoint(kspace, coils)), rel=1e-4)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("lines", "samples", "paired_lines"), [(5, None, 5), (6, None, 5), (7, 3, 7)])
def test_low_pass_keeps_the_lines_measured_with_both_signs(shape, lines, samples, paired_lines):
    images, paired = complex_noise(0, 2, *shape).real.copy(), Sampling.central(shape, paired_lines, samples)
    expected, sampling = paired.adjoint(paired.forward(images)), Sampling.central(shape, lines, samples)
    assert sampling.low_pass(images) == pytest.approx(expected, abs=1e-5)
    assert sampling.zero_filled(torch.from_numpy(images)).numpy() == pytest.approx(abs(expected), abs=1e-5)


@pytest.mark.parametrize("shape", SHAPES)
def test_full_sampling_changes_nothing(shape):
    images = complex_noise(0, *shape).real
    assert Sampling.central(shape, shape[1]).low_pass(images) == pytest.approx(images, abs=1e-5)


def test_ratios_give_odd_counts_within_the_share():
    assert Sampling.at_ratio((40, 200, 256), 8).counts == (200, 31)
    assert Sampling.at_ratio((200, 256), 4, box=True).counts == (99, 127)


@pytest.mark.parametrize("lines", [(), (0, 0), (0, 8)])
def test_lines_must_be_distinct_and_on_the_grid(lines):
    with pytest.raises(ValueError, match="distinct and fit"):
        Sampling((4, 16), (0,), lines)
