import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

from infra.errors import InputError
from infra.storage import locate
from infra.tables import read_table
from models.fields import random_field
from models.regions.alignment import place_map
from models.regions.images import Image, grid_points, tensor, transformed
from models.regions.labels import labels_at, majority
from models.regions.tissues import classify
from models.regions.warping import register
from tasks.demo.cohort import moled_exam
from tasks.protocols.loading import load_protocol
from tests.cohorts import anat, load, outcomes, reasons, run, save

SHAPE, AFFINE = (40, 46, 36), nib.affines.from_matvec(np.eye(3) * 2.5, (-50, -57, -45))


def brain(seed=0):
    """A ball of winding tissue between 0.3 and 1, and its mask."""
    inside = np.linalg.norm(grid_points(AFFINE, SHAPE).numpy() / (42, 50, 38), axis=-1) < 1
    return (0.65 + 0.35 * np.tanh(2 * random_field(np.random.default_rng(seed), SHAPE, 14))) * inside, inside


def moved(points):
    turn = Rotation.from_euler("xz", (3, -4), degrees=True).as_matrix()
    return transformed(nib.affines.from_matvec(turn, (3, -2, 2)), points)


def test_an_image_is_sampled_as_scipy_does_on_an_oblique_grid():
    rng = np.random.default_rng(0)
    values, indices = rng.random((5, 6, 7)), rng.random((20, 3)) * (4, 5, 6)
    affine = nib.affines.from_matvec(Rotation.random(rng=rng).as_matrix() * (1, 2, -3), (5, -7, 9))
    found = Image.of(affine, values).at(tensor(nib.affines.apply_affine(affine, indices)))[0]
    assert found.numpy() == pytest.approx(ndimage.map_coordinates(values, indices.T, order=1), abs=1e-4)


def test_a_thick_voxel_takes_the_label_that_fills_most_of_it():
    labels = np.ones((9, 9, 9), int)
    labels[..., 4] = 2
    found = majority(lambda points: labels_at(labels, np.eye(4), points), tensor([[4, 4, 4]]), np.diag([1, 1, 6.0, 1]))
    assert found.tolist() == [1]


@pytest.mark.parametrize(("grey_level", "least_right"), [(0.65, 0.98), (0.98, 0.82)])
def test_intensities_overrule_the_template_only_where_they_have_contrast(grey_level, least_right):
    rng = np.random.default_rng(0)
    truth = rng.integers(3, size=20_000)
    believed = np.where(rng.random(len(truth)) < 0.8, truth, rng.integers(3, size=len(truth)))
    values = np.array([0.2, grey_level, 1])[truth] + 0.05 * rng.standard_normal(len(truth))
    found = classify(values, 0.1 + 0.7 * (believed == 1), 0.1 + 0.7 * (believed == 2))
    assert np.mean(found == truth) > least_right


def test_a_known_deformation_is_found():
    (template, _), points = brain(), grid_points(AFFINE, SHAPE)
    bends = np.stack([random_field(np.random.default_rng(seed), SHAPE, 3) for seed in (1, 2, 3)], axis=-1)
    truth = moved(1.05 * points + tensor(2 * bends))
    subject = Image(Image.of(AFFINE, template).at(truth), AFFINE)
    warp, inside = register(subject, Image.of(AFFINE, template)), subject.values[0] > 0.3
    linear, full = (
        (each - truth).norm(dim=-1)[inside].mean() for each in (transformed(warp.matrix, points), warp(points))
    )
    assert linear > 1.5 and full < 0.8


def test_motion_and_distortion_of_a_map_are_found_and_another_head_does_not_agree():
    affine = nib.affines.from_matvec(np.diag([2, 2, 4.0]), (-50, -56, -18))
    t1, points = Image.of(AFFINE, *brain()), grid_points(affine, (50, 56, 10))
    truth = moved(points + 4 * (-((points - tensor((0, 25, 0))) / 25).square().sum(-1, True)).exp() * tensor((0, 1, 0)))
    level, inside = t1.at(truth).numpy()
    seconds = 0.06 / level.clip(0.25) * (inside > 0.5)
    rigid, full = (place_map(seconds, affine, t1, axis) for axis in (None, 1))
    errors = [(each.points - truth).norm(dim=-1).numpy()[inside > 0.9] for each in (rigid, full)]
    assert np.percentile(errors[0], 95) > 1.5 and np.percentile(errors[1], 95) < 0.7 and full.agreement > 0.8
    assert place_map(seconds, affine, Image.of(AFFINE, *brain(5)), 1).agreement < 0.3


@pytest.fixture
def study(tmp_path, no_cluster):
    """Two subjects with one MOLED slice each. The first has regions of its own on the scan's grid."""
    root = locate(tmp_path)
    for label in "12":
        scan, _, affine = moled_exam(int(label), load_protocol("se-moled"), 1)
        save(anat(root / "in", label, "acq-moled_T2w.nii"), scan, affine)
        anat(root / "in", label, "acq-moled_T2w.json").write_json({"MOLEDProtocol": "se-moled", "SliceThickness": 4})
    labels = np.zeros(scan.shape, np.int16)
    labels[40:64, 40:90], labels[64:90, 40:90], labels[:5, :5] = 1, 2002, 3
    flip = nib.affines.from_matvec(np.diag([-1, 1, 1]), (len(labels) - 1, 0, 0))
    save(anat(root / "in", "1", "dseg.nii.gz"), labels[::-1].copy(), affine @ flip)
    anat(root / "in", "1", "dseg.tsv").write(b"index\tname\n1\tleft half\n3\tair\n")
    return root, labels


def test_the_table_holds_each_regions_median_and_follows_its_inputs(study):
    root, labels = study
    cohort = (root / "in").url
    assert "skipped" in outcomes(run(root / "out", cohort=cohort, regions={}), "regions").values()
    rows = run(root / "out", cohort=cohort, infer={"model": "se-moled"}, regions={})
    assert set(outcomes(rows, "regions").values()) == {"done"}
    table = {(row["subject"], row["region"]): row for row in read_table(root / "out/regions.tsv")}
    assert (
        set(table) == {("1", "left half"), ("1", "2002"), ("2", "brain")} and "neither" in table["2", "brain"]["doubt"]
    )
    t2, widths = (
        load(anat(root / "out", "1", f"acq-moled_desc-{kind}_T2map.nii.gz")).get_fdata()
        for kind in ("recon", "uncertainty")
    )
    kept = (labels == 1) & (t2 > 0) & (t2 < 0.25)
    if (valid := anat(root / "out", "1", "acq-moled_desc-valid_mask.nii.gz")).exists():
        kept &= load(valid).get_fdata() > 0
    expected = kept.sum(), np.median(t2[kept]), np.ptp(np.percentile(t2[kept], (25, 75))), np.median(widths[kept])
    found = [float(table["1", "left half"][name]) for name in ("voxels", "median", "spread", "uncertainty")]
    assert found == pytest.approx(expected, rel=1e-4) and kept.sum() < (labels == 1).sum()
    assert b"regions.tsv" in (root / "out/.bidsignore").read()

    anat(root / "in", "1", "dseg.tsv").write(b"index\tname\n1\trenamed\n")
    rows = run(root / "out", cohort=cohort, regions={})
    assert list(outcomes(rows, "regions").items()) == [("sub-2_acq-moled", "reused"), ("sub-1_acq-moled", "done")]
    save(anat(root / "in", "1", "dseg.nii.gz"), labels * np.float32(0.37))
    assert "no labels" in reasons(run(root / "out", cohort=cohort, regions={}))["1"]
    assert [row["subject"] for row in read_table(root / "out/regions.tsv")] == ["2"]
    with pytest.raises(InputError, match="no such file"):
        run(root / "out", cohort=cohort, regions={"atlas": (root / "none.nii.gz").url})


def test_an_atlas_reaches_the_map_through_the_t1w(study, monkeypatch):
    root, _ = study
    cohort, scan = (root / "in").url, load_scan(root)
    run(root / "out", cohort=cohort, infer={"model": "se-moled"}, participant_label="2")
    t2 = load(anat(root / "out", "2", "acq-moled_desc-recon_T2map.nii.gz")).get_fdata()
    # The T1w shows this slice's anatomy at every height, and the template lies 20 mm to its right.
    mask = ndimage.binary_erosion(ndimage.binary_fill_holes(t2[..., 0] > 0), iterations=9)[..., None]
    t1 = np.repeat(0.06 / t2.clip(0.05, 0.3) * mask, 5, axis=2).astype(np.float32)
    affine = scan.affine @ nib.affines.from_matvec(np.eye(3), (0, 0, -2))
    shifted = nib.affines.from_matvec(np.eye(3), (20, 0, 0)) @ affine
    halves = ((t1 > 0) * (1 + (np.arange(128) >= 64))[:, None, None]).astype(np.uint8)
    save(anat(root / "in", "2", "T1w.nii"), t1, affine)
    save(root / "template.nii", t1, shifted)
    save(root / "atlas.nii", halves, shifted)
    monkeypatch.setattr("tasks.regions.sources.brain_mask", lambda volume, _: (volume.voxels > 0, True))
    monkeypatch.setattr("models.regions.warping.LEVELS", ((6.0, 5),))
    atlas = {"atlas": (root / "atlas.nii").url, "atlas_template": (root / "template.nii").url}
    assert not reasons(run(root / "out", cohort=cohort, regions=atlas, participant_label="2"))
    found = load(anat(root / "out", "2", "acq-moled_desc-regions_dseg.nii.gz")).get_fdata()
    assert np.mean((found == halves[..., :1])[ndimage.binary_erosion(mask[..., 0], iterations=2)]) > 0.98
    with pytest.raises(InputError, match="--overwrite"):
        run(root / "out", cohort=cohort, regions={}, participant_label="2")
    run(root / "out", cohort=cohort, regions={"overwrite": True}, participant_label="2")
    medians = {row["region"]: float(row["median"]) for row in read_table(root / "out/regions.tsv")}
    assert medians.keys() == {"white matter", "grey matter"} and medians["white matter"] < medians["grey matter"]


def load_scan(root):
    return nib.load(anat(root / "in", "2", "acq-moled_T2w.nii").url)
