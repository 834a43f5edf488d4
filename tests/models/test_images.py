import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

from models.fields import random_field
from models.kspace import fit_matrix, to_image, to_kspace
from models.metrics import map_errors, psnr
from models.preprocessing.band import measure_band
from models.preprocessing.bias import bias_field
from models.preprocessing.denoise import noise_level, non_local_means
from models.preprocessing.resample import sinc_resample
from models.recon.sampling import Sampling
from tests.cohorts import head, images


@pytest.mark.parametrize("size", [126, 127, 128])
def test_padding_keeps_the_centre_of_kspace(size):
    padded = fit_matrix(to_kspace(np.ones((size, size))), (256, 128))
    assert np.unravel_index(np.abs(padded).argmax(), padded.shape) == (128, 64)
    assert np.ptp(np.abs(to_image(padded))) < 1e-9


@pytest.mark.parametrize("lines", [11, 23])
def test_the_band_is_measured_from_a_rounded_magnitude(lines):
    full = images(1)[1].swapaxes(1, 2)
    fast = Sampling.central(full.shape, lines).zero_filled(full).round()
    assert (measure_band(fast, 2), measure_band(fast, 0), measure_band(full, 2)) == (lines, None, None)


def test_sinc_resampling_matches_itk_and_leaves_whole_shifts_exact():
    voxels = 5 + random_field(np.random.default_rng(0), (20, 22, 24), 9)
    matrix = np.eye(4)
    matrix[:3, 3] = 2, 0, -1
    assert sinc_resample(voxels, matrix, voxels.shape)[:-2, :, 1:] == pytest.approx(voxels[2:, :, :-1], abs=1e-5)
    matrix[:3, 3] = 0.3, -0.45, 0.6
    wide = sitk.Resample(
        sitk.GetImageFromArray(voxels), sitk.TranslationTransform(3, (0.6, -0.45, 0.3)), sitk.sitkBSpline5
    )
    inner = (slice(5, -5),) * 3
    ours, theirs = sinc_resample(voxels, matrix, voxels.shape)[inner], sitk.GetArrayFromImage(wide)[inner]
    assert (
        np.abs(ours - theirs).max()
        < 0.05
        < np.abs(ndimage.shift(voxels, -matrix[:3, 3], order=1)[inner] - theirs).max()
    )


@pytest.mark.parametrize("across_slices", [False, True])
def test_denoising_removes_known_noise_and_keeps_edges(across_slices):
    clean = np.full((30, 40, 40), 100, np.float32)
    clean[:, 13:27, 13:27] = 200
    noise = 8 * np.random.default_rng(0).standard_normal((2, *clean.shape), np.float32)
    noisy = np.hypot(clean + noise[0], noise[1])
    sigma = noise_level(noisy, clean > 0)
    errors = non_local_means(noisy, sigma, across_slices) - clean
    assert sigma == pytest.approx(8, rel=0.1)
    assert errors.std() < 0.35 * 8 and abs(errors.mean()) < 0.2 and abs(errors[:, 13, 14:26].mean()) < 2


def test_n4_recovers_a_known_field_as_well_as_itk():
    made = head(1)
    truth = 0.15 * random_field(np.random.default_rng(1), made.m0.shape, 1.5)
    biased = (made.m0 * (1 - np.exp(-1 / made.t1)) * np.exp(truth)).astype(np.float32)
    image, n4 = sitk.GetImageFromArray(biased), sitk.N4BiasFieldCorrectionImageFilter()
    n4.SetMaximumNumberOfIterations([50] * 3)
    n4.Execute(*(sitk.Shrink(each, [3] * 3) for each in (image, sitk.GetImageFromArray(made.brain.astype(np.uint8)))))
    theirs = (sitk.GetArrayFromImage(n4.GetLogBiasFieldAsImage(image)) - truth)[made.brain].std()
    ours = (np.log(bias_field(biased, made.brain, np.array([2.2, 2.2, 3.5]))) - truth)[made.brain].std()
    assert ours < min(1.1 * theirs, 0.3 * truth[made.brain].std())


def test_measures_on_worked_cases():
    truth, everywhere = np.full((1, 8, 8), 0.1), np.ones((1, 8, 8), bool)
    assert psnr(truth + 0.001, truth, everywhere) == pytest.approx(40)
    striped = truth * np.where(np.arange(8) % 2, 1.1, 0.9)
    assert map_errors(striped, truth, everywhere) == pytest.approx({"voxel_error": 0.1, "region_error": 0, "bias": 0})
