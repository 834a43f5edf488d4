import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage

from infra.errors import InputError
from infra.storage import locate
from tasks.cohort.volumes import read_magnitude, read_map
from tests.cohorts import AFFINE, images, save


@pytest.fixture
def read(tmp_path):
    def saved_and_read(image):
        save(locate(tmp_path / "a.nii"), image)
        return read_magnitude(locate(tmp_path / "a.nii"))

    return saved_and_read


@pytest.mark.parametrize("percentile", [70, 99.9])
@pytest.mark.parametrize(("stored_as", "slope"), [("i2", 1), ("i2", 0.25), ("f4", 1), ("i4", 1)])
def test_magnitudes_that_overflowed_int16_are_restored_exactly(read, percentile, stored_as, slope):
    t2w = images(1)[1]
    true = (t2w / np.percentile(t2w[t2w > 0.1 * t2w.max()], percentile) * 32767).clip(0, 65535).astype("u2")
    image = nib.Nifti1Image(true.view("i2").astype(stored_as), AFFINE)
    image.header.set_slope_inter(slope, 0)
    found = read(image)
    assert np.array_equal(found.volume.voxels, true * np.float32(slope))
    assert found.figures.overflowed_voxels == (true > 32767).sum() > 0
    assert "T2w: restored" in found.figures.corrections("T2w")[0]


def test_ringing_and_padding_below_zero_are_not_taken_for_overflow(read):
    true = (images(1)[1] / images(1)[1].max() * 30000).astype("i2")
    stored = true.copy()
    stored[:3], stored[5, 5, 5] = -32768, -40
    true[:3] = true[5, 5, 5] = 0
    found = read(stored)
    assert np.array_equal(found.volume.voxels, true) and not found.figures.corrections("T2w") + found.doubts


@pytest.mark.parametrize(
    ("place", "factor"),
    [(np.s_[40, 30, 20], 5), (np.s_[0, 0, 0], 1e30), (np.s_[40:42, 30, 20], 50), (np.s_[40:42, 30:32, 20:22], 50)],
)
def test_a_spike_is_replaced_by_its_surroundings_and_nothing_else_changes(read, place, factor):
    true = images(1)[0]
    stored, is_spike = true.copy(), np.zeros(true.shape, bool)
    stored[place], is_spike[place] = factor * true.max(), True
    found = read(stored)
    around = true[ndimage.binary_dilation(is_spike, np.ones((3, 3, 3))) & ~is_spike]
    assert found.figures.spikes == is_spike.sum()
    assert np.array_equal(found.volume.voxels[~is_spike], true[~is_spike])
    assert around.min() <= found.volume.voxels[place].min() and found.volume.voxels[place].max() <= around.max()


def test_a_bright_vessel_is_kept_and_a_map_is_not_corrected(read, tmp_path):
    stored = images(1)[0].copy()
    stored[40, 20:60, 20] = 2 * stored.max()
    assert np.array_equal(read(stored).volume.voxels, stored)
    stored[10, 10, 10] = 1e6
    assert read(stored).figures.spikes == 1 and read_map(locate(tmp_path / "a.nii"))[0].voxels.max() == 1e6


@pytest.mark.parametrize("stripped", [True, False])
def test_a_z_scored_image_is_refused_as_such(read, stripped):
    t1w = images(1)[0]
    inside = t1w > 0.2 * t1w.max() if stripped else np.ones(t1w.shape, bool)
    with pytest.raises(InputError, match=r"z-scoring.*before any intensity normalisation"):
        read(inside * (t1w - t1w[inside].mean()) / t1w[inside].std())


def test_no_real_scan_is_corrected_or_doubted(data):
    paths = [path for name in ("ms-raw", "ms-1mm", "ms-other", "glioma") for path in (data / name).rglob("*w.nii.gz")]
    found = [read_magnitude(locate(path)) for path in paths]
    assert len(found) == 20 and not any(each.figures.corrections("") + each.doubts for each in found)
