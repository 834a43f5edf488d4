"""What `prepare` makes of a pair: known motions, wrong images, users' masks, and a full scan beside a fast one."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
import torch
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from infra.errors import InputError
from models.preprocessing.resample import linear_resample, slice_averaged
from tasks.anatomy import brain
from tasks.anatomy.acquired_grid import on_acquired_grid, resized
from tasks.anatomy.masks import mask_on_exam, read_mask
from tasks.anatomy.plausibility import share_cut_off
from tasks.anatomy.prepared import PreparedExam
from tasks.anatomy.requests import Preparation
from tasks.anatomy.settings import PreprocessSettings
from tasks.cohort.pairing import Pair
from tasks.cohort.volumes import Volume
from tests.cohorts import AFFINE, QUICK, SHAPE, head, images
from tests.scans import scanned, stored

MOTION = from_matvec(Rotation.from_rotvec([9, -7, 10], degrees=True).as_matrix(), (18, -18, 16))
LINES = 23
PRECISION_MM = 0.22
"""A tenth of a voxel."""


def prepared(folder, t1=None, t2=None, mask=None, t1_affine=AFFINE, full=None, size=None):
    """Prepare and judge a fast exam of head 1, in which any part can be replaced."""
    t1, t2 = (own if own is not None else usual for own, usual in zip((t1, t2), images(1), strict=True))
    mask = head(1).brain if mask is None else mask
    pair = Pair(
        stored(folder, "acq-fast_T2w", *scanned(t2, AFFINE, LINES, size=size)),
        stored(folder, "T1w", t1, t1_affine),
        stored(folder, "desc-brain_mask", mask.astype(np.float32), t1_affine),
    )
    return PreparedExam.in_memory(*Preparation(pair, PreprocessSettings(**QUICK), full).carry_out())


def error_mm(found, motion):
    points = apply_affine(AFFINE, np.argwhere(head(1).brain))
    return np.linalg.norm(apply_affine(found, points) - apply_affine(motion, points), axis=1).mean()


def as_stored(exam, voxels):
    return exam.image(voxels).get_fdata()


@pytest.mark.parametrize("motion", [np.eye(4), from_matvec(np.eye(3), (0, 0.4, 0)), MOTION])
def test_a_known_motion_is_recovered_however_small(tmp_path, motion):
    exam = prepared(tmp_path, t1_affine=motion @ AFFINE)
    assert error_mm(exam.figures.T2w_to_T1w, motion) < PRECISION_MM and not exam.figures.judge("").doubts
    inside = head(1).brain
    assert np.corrcoef(as_stored(exam, exam.read("t1"))[inside], images(1)[0][inside])[0, 1] > 0.9


def test_registration_repeats_exactly(tmp_path):
    first, second = (prepared(tmp_path, t1_affine=MOTION @ AFFINE).figures.T2w_to_T1w for _ in range(2))
    assert first == second


def test_shading_that_both_scans_share_moves_nothing_and_is_kept(tmp_path):
    distance = np.linalg.norm(apply_affine(AFFINE, np.moveaxis(np.indices(SHAPE), 0, -1)) - (0, -20, 15), axis=-1)
    t1, t2 = ((1 + 1.6 * np.exp(-0.5 * (distance / 45) ** 2)).astype(np.float32) * each for each in images(1))
    exam = prepared(tmp_path, t1, t2)
    assert error_mm(exam.figures.T2w_to_T1w, np.eye(4)) < PRECISION_MM
    assert as_stored(exam, exam.read("fast") * exam.read("gain")) == pytest.approx(scanned(t2, AFFINE, LINES)[0], 1e-4)


def half(voxels):
    return voxels * (np.arange(SHAPE[0]) < SHAPE[0] // 2)[:, None, None]


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        (
            lambda t1, t2: {"t1": t2, "t2": t1},
            "bright in the scan that is named T1w.*dark in the scan that is named T2w",
        ),
        (lambda t1, t2: {"t2": t1}, "nii: fluid is dark in the scan that is named T2w"),
        (lambda t1, t2: {"t1": t2}, "nii: fluid is bright in the scan that is named T1w"),
        (lambda t1, t2: {"t1": t1[::-1], "mask": head(1).brain[::-1]}, "nii: [^.]*one of them is mirrored"),
        (lambda t1, t2: {"t1": half(t1)}, "nii: the T1w lacks part of the brain"),
        (lambda t1, t2: {"t1": t1[..., :20], "mask": head(1).brain[..., :20]}, "nii: the T1w lacks part of the brain"),
    ],
)
def test_a_wrong_pair_fails_by_its_true_cause(tmp_path, parts, cause):
    with pytest.raises(InputError, match=cause):
        prepared(tmp_path, **parts(*images(1)))


def test_a_slab_of_both_scans_does_not_lack_a_part(tmp_path):
    t1, t2, mask = (each[..., 14:28] for each in (*images(1), head(1).brain))
    assert prepared(tmp_path, t1, t2, mask).figures.T1w_cut_off < 0.05


def test_the_part_that_is_cut_off_is_counted_in_millimetres():
    tissue, grid = np.zeros((60, 20, 20), np.float32), np.diag([3.0, 3, 3, 1])
    tissue[2:58, 5:15, 5:15] = 1
    first_45_mm = (tissue > 0) & (np.arange(60) < 17)[:, None, None]
    assert share_cut_off(Volume(first_45_mm, grid), Volume(tissue, grid)) == pytest.approx(0.5)


def test_one_bright_voxel_changes_nothing_around_it(tmp_path):
    spiked = images(1)[0].copy()
    spiked[30, 50, 22] = 32767
    plain, exam = prepared(tmp_path), prepared(tmp_path, spiked)
    assert np.count_nonzero(abs(exam.read("t1") - plain.read("t1")) > 0.03) <= 2
    assert exam.figures.corrections == ["T1w: replaced 1 isolated bright voxels by the median of their neighbours"]


@pytest.mark.parametrize(
    "change",
    [
        lambda mask: ndimage.shift(mask, (0.3, 0.3, 0.2)),
        lambda mask: ndimage.gaussian_filter(mask, 1.5),
        lambda mask: np.round(255 * ndimage.gaussian_filter(mask, 1.5)),
        lambda mask: mask * (1 + np.arange(SHAPE[2]) % 3),
        lambda mask: mask * (1 + np.arange(SHAPE[1])[:, None]),
        lambda mask: mask * images(1)[0],
    ],
    ids=["resampled", "smoothed", "in bytes", "tissues", "labels", "stripped image"],
)
def test_any_kind_of_mask_keeps_its_volume(tmp_path, change):
    scan = stored(tmp_path, "mask", change(head(1).brain * 1.0).astype(np.float32), AFFINE)
    assert read_mask(scan.location).voxels.sum() == pytest.approx(head(1).brain.sum(), rel=0.03)


def test_a_coarse_scan_is_prepared_on_the_finer_grid(tmp_path):
    exam = prepared(tmp_path, size=2 * LINES)
    image = exam.image(exam.read("fast") * exam.read("gain"))
    assert (
        image.affine == pytest.approx(AFFINE, abs=1e-4) and error_mm(exam.figures.T2w_to_T1w, np.eye(4)) < PRECISION_MM
    )
    assert image.get_fdata() == pytest.approx(scanned(images(1)[1], AFFINE, LINES)[0], abs=1)


def test_the_network_sees_an_interpolated_exam_as_it_was_acquired(tmp_path):
    exam, shape = prepared(tmp_path), (SHAPE[2], 2 * SHAPE[0], 2 * SHAPE[1])
    t1, fast, mask, sampling = on_acquired_grid(exam)
    arrays = {"t1": resized(t1, shape), "fast": resized(fast, shape), "mask": mask.repeat(2, 1).repeat(2, 2)}
    assert arrays["t1"][:, ::2, ::2] == pytest.approx(t1, abs=1e-4)
    acquisition = exam.description.acquisition.model_copy(update={"interpolation": 2})
    changes = {"shape": shape, "acquisition": acquisition, "levels": {"t1": 1, "fast": 1}}
    seen = on_acquired_grid(PreparedExam.in_memory(exam.description.model_copy(update=changes), arrays))
    assert seen.sampling == sampling and np.array_equal(seen.brain, mask)
    assert max(np.abs(seen.t1 - t1)[mask].mean(), np.abs(seen.fast - fast)[mask].mean()) < 0.005


def test_a_full_scan_is_aligned_and_scaled_to_the_fast_one_with_its_lesions(tmp_path):
    motion = from_matvec(Rotation.from_rotvec([3, 2, -4], degrees=True).as_matrix(), (5, -7, 3))
    exam = prepared(tmp_path, full=stored(tmp_path, "T2w", 3 * images(1)[1], motion @ AFFINE))
    truth, inside = as_stored(exam, exam.read("t2") * exam.read("gain")), head(1).brain
    assert np.abs(truth - images(1)[1])[inside].mean() < 0.01 * images(1)[1][inside].mean()
    lesion = np.zeros(SHAPE, np.uint8)
    lesion[25:28, 40:44, 20:22] = 1
    found = mask_on_exam(stored(tmp_path, "lesions", lesion, motion @ AFFINE).location, exam)
    assert np.array_equal(as_stored(exam, found), lesion)
    assert np.array_equal(exam.read("t1"), prepared(tmp_path).read("t1"))


def test_another_heads_full_scan_is_no_truth(tmp_path):
    with pytest.raises(InputError, match="the full T2w and the fast scan match poorly"):
        prepared(tmp_path, full=stored(tmp_path, "T2w", images(1)[1][:, ::-1, ::-1], AFFINE))


def test_threads_do_not_share_deepbets_box(monkeypatch):
    from deepbet import BrainExtraction

    class Threshold(torch.nn.Linear):
        def forward(self, image):
            return (image > image.mean()).float().expand(1, 2, -1, -1, -1)

    class Meeting(BrainExtraction):
        def __init__(self):
            self.model = self.bbox_model = Threshold(1, 1)

        def run_model(self, voxels):
            mask = super().run_model(voxels, (32,) * 3, (32,) * 3)
            both_have_run.wait(60)
            return mask

    both_have_run, extractor = Barrier(2), Meeting()
    monkeypatch.setattr(brain, "_extractor", lambda: extractor)
    heads = np.zeros((2, 32, 32, 32), np.float32)
    heads[0, 2:14, 2:14, 2:14] = heads[1, 16:30, 16:30, 16:30] = 1
    with ThreadPoolExecutor(2) as pool:
        masks = list(pool.map(lambda voxels: brain.brain_mask(Volume(voxels, np.eye(4)), "T1w")[0], heads))
    assert np.array_equal(masks, heads)


def test_holes_are_filled_as_scipy_fills_them():
    mask = np.random.default_rng(0).random((3, 20, 24)) > 0.4
    assert np.array_equal(brain.filled(mask), [ndimage.binary_fill_holes(plane) for plane in mask])


def test_linear_resampling_matches_scipy():
    voxels = np.random.default_rng(0).random((9, 10, 11), np.float32)
    matrix = from_matvec(0.8 * MOTION[:3, :3], (1.2, -0.4, 0.7))
    expected = ndimage.affine_transform(voxels, matrix, output_shape=(8, 12, 13), order=1, mode="nearest")
    assert linear_resample(voxels, matrix, (8, 12, 13), extend=True) == pytest.approx(expected, abs=1e-5)


def test_a_thick_slice_is_the_mean_of_the_thin_ones_within_it():
    thin = (2 + np.sin(np.arange(60) * 0.5))[:, None, None] * np.ones((60, 8, 8), np.float32)
    thick = slice_averaged(thin, from_matvec(np.diag([5.0, 1, 1]), (2, 0, 0)), (12, 8, 8))
    assert thick[1:-1] == pytest.approx(thin.reshape(12, 5, 8, 8).mean(1)[1:-1], abs=0.02)
