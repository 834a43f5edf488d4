import nibabel as nib
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from infra.errors import InputError
from infra.storage import locate
from tasks.cohort.volumes import Volume, acquisition_order
from tasks.runner.status import exit_code
from tests.cohorts import AFFINE, QUICK, add_subject, anat, head, images, load, outcomes, reasons, run, save

pytestmark = pytest.mark.usefixtures("no_cluster")
RESULTS = ("desc-preproc_T1w", "desc-preproc_T2w", "desc-brain_mask")


def preprocess(root, **changes):
    return run(root / "out", cohort=(root / "in").url, preprocess=QUICK | changes)


def result(root, ending, label="1"):
    return load(anat(root / "out", label, f"{ending}.nii.gz"))


@pytest.fixture
def root(tmp_path):
    add_subject(locate(tmp_path / "in"), "1", 1)
    return locate(tmp_path)


@pytest.fixture(scope="module")
def plain_results():
    return {}


@settings(max_examples=4, phases=[Phase.generate])
@given(
    order=st.permutations(range(3)),
    flips=st.tuples(*[st.sampled_from([1, -1])] * 3),
    scale=st.sampled_from([1e-4, 1, 37.5]),
    dtype=st.sampled_from(["<f4", ">f8", ">i4", "<i4"]),
    units=st.sampled_from([("mm", 1), ("meter", 1e-3), ("micron", 1e3)]),
    kind=st.sampled_from([nib.Nifti1Image, nib.Nifti2Image]),
    trailing=st.booleans(),
)
def test_storage_changes_nothing_in_world_space(
    tmp_path_factory, plain_results, order, flips, scale, dtype, units, kind, trailing
):
    if not plain_results:
        add_subject((plain := locate(tmp_path_factory.mktemp("plain"))) / "in", "1", 1)
        preprocess(plain)
        plain_results.update({ending: result(plain, ending).get_fdata() for ending in RESULTS})
    root = locate(tmp_path_factory.mktemp("stored"))
    for suffix, voxels, axes in zip(("T1w", "T2w"), images(1), (order[::-1], order), strict=True):
        turned = nib.Nifti1Image(voxels * np.float64(scale), AFFINE).as_reoriented(np.column_stack([axes, flips]))
        affine = turned.affine * [[units[1]], [units[1]], [units[1]], [1]]
        stored = kind(
            turned.get_fdata()[..., None] if trailing else turned.get_fdata(),
            affine,
            kind.header_class(endianness=dtype[0]),
        )
        stored.set_data_dtype(dtype[1:])
        stored.header.set_xyzt_units(units[0])
        save(anat(root / "in", "1", f"{suffix}.nii.gz"), stored)
    assert exit_code(preprocess(root)) == 0
    for ending, expected in plain_results.items():
        written = result(root, ending)
        assert written.shape == turned.shape and written.affine == pytest.approx(affine, rel=1e-5)
        assert np.abs(nib.as_closest_canonical(written).get_fdata() - expected).mean() < 0.002 * expected.mean()


@pytest.mark.parametrize(
    ("spacing", "places"), [((1, 1, 1), [1, 2, 0]), ((4, 1, 1), [0, 2, 1]), ((1, 4, 1), [2, 0, 1])]
)
def test_slices_follow_the_acquisition(spacing, places):
    assert acquisition_order(Volume(np.zeros((2, 2, 2)), np.diag([*spacing, 1.0])))[:, 0].tolist() == places


def test_a_t1_that_does_not_match_fails_its_subject(root):
    save(anat(root / "in", "1", "T1w.nii.gz"), images(1)[0][:, ::-1, ::-1].copy())
    reason = reasons(preprocess(root))["1"]
    assert "are they of one head?" in reason and "sub-1_T1w.nii.gz" in reason
    assert not (root / "out/sub-1").files()


def test_a_doubt_reaches_the_status_and_the_images_are_written(root):
    save(anat(root / "in", "1", "T1w.nii.gz"), images(1)[0][:, :, :31].copy())
    save(anat(root / "in", "1", "desc-brain_mask.nii.gz"), head(1).brain[:, :, :31].astype(np.uint8))
    (row,) = (row for row in preprocess(root) if row.stage == "export")
    assert row.status == "done" and "lacks part of the brain" in row.doubt


def test_an_own_mask_is_taken_unchanged_and_the_papers_recipe_strips_with_it(root):
    save(anat(root / "in", "1", "desc-brain_mask.nii.gz"), head(1).brain.astype(np.uint8))
    preprocess(root, recipe="paper", brain_extraction=True)
    assert np.array_equal(result(root, "desc-brain_mask").dataobj, head(1).brain)
    for ending in RESULTS[:2]:
        voxels = result(root, ending).get_fdata()
        assert voxels.max() == pytest.approx(1) and not voxels[~head(1).brain].any()


def test_stripped_input_is_not_stripped_again(root):
    for suffix, voxels in zip(("T1w", "T2w"), images(1), strict=True):
        save(anat(root / "in", "1", f"{suffix}.nii.gz"), voxels * head(1).brain)
    preprocess(root, brain_extraction=True, registration=False)
    assert result(root, "desc-brain_mask").get_fdata()[head(1).brain].all()


def test_with_every_step_off_the_images_pass_through(root):
    preprocess(root, **dict.fromkeys(("denoise", "registration", "bias_correction", "normalise"), False))
    for ending, voxels in zip(RESULTS, images(1), strict=False):
        assert np.allclose(result(root, ending).dataobj, voxels, atol=0.01)


def test_bad_subjects_cost_only_themselves(root):
    add_subject(root / "in", "2", 1)
    (broken := anat(root / "in", "2", "T2w.nii.gz")).write(broken.read()[:50_000])
    save(anat(root / "in", "3", "T2w.nii.gz"), images(1)[1])
    rows = preprocess(root)
    assert exit_code(rows) == 1 and outcomes(rows, "export") == {"sub-1": "done"}
    assert "sub-2_T2w.nii.gz: the file is truncated" in reasons(rows)["2"] and "no T1w" in reasons(rows)["3"]


def test_the_cohort_is_never_written_to(root):
    with pytest.raises(InputError, match="never written"):
        run(root / "in", cohort=(root / "in").url, preprocess=QUICK)
    assert len((root / "in").files()) == 2


def test_a_real_exam_agrees_with_its_references(data, tmp_path):
    (tmp_path / "one.csv").write_text(
        "subject,T1w,T2w\n1,{0}T1w.nii.gz,{0}T2w.nii.gz".format(data / "ms-raw/sub-12/ses-1/anat/sub-12_ses-1_")
    )
    assert exit_code(run(tmp_path / "out", cohort=str(tmp_path / "one.csv"), preprocess={})) == 0
    ours, theirs = (
        result(locate(tmp_path), "desc-brain_mask"),
        nib.load(data / "reference/ms-raw/sub-12_ses-1_brain.nii.gz"),
    )
    first, second = ours.get_fdata(), theirs.get_fdata()
    assert (
        np.allclose(ours.affine, theirs.affine, atol=1e-3)
        and 2 * (first * second).sum() / (first + second).sum() > 0.94
    )
