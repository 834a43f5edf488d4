"""`evaluate` against an exam's own multi-echo scans."""

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage

from infra.tables import read_table
from models.mapping.agreement import agreement, fit_decay
from tests.cohorts import anat, outcomes, reasons, run, save
from tests.mapping.scans import SAGE, mapped, sample, values_of, voxels

pytestmark = pytest.mark.usefixtures("no_cluster")
AFFINE = np.diag([220 / 128, 220 / 128, 4, 1])


def test_a_decay_and_the_figures_of_agreement_are_those_worked_by_hand():
    times = np.array([0.01, 0.03, 0.08])
    assert fit_decay(np.array([[7.0], [2.0]]) * np.exp(-np.outer([20, 5], times)), times) == pytest.approx([20, 5])
    references = np.array([0.04, 0.05, 0.1])
    figures = agreement(0.05 * 0.9 * (references / 0.05) ** 0.5, references)
    differences = np.log(0.9) - 0.5 * np.log([0.8, 1, 2])
    assert (figures.bias, figures.r, figures.slope) == pytest.approx((-0.1, 1, 0.5))
    assert np.log1p(figures.upper_limit) == pytest.approx(differences.mean() + 1.96 * differences.std(ddof=1))


def test_a_moved_reference_on_another_grid_gives_its_known_bias(root, tmp_path):
    """The reference is the map itself, a quarter longer, 5 mm away, on a transposed grid of half the voxel size."""
    images, brain = voxels(sample().kspace), sample().labels["brain"]
    times = 1.25 * values_of(mapped(tmp_path, images)).clip(0.005)
    fine = np.array([[0, 110 / 128, 0, 4 - 55 / 128], [110 / 128, 0, 0, -3 - 55 / 128], [0, 0, 4, 0], [0, 0, 0, 1]])
    for label in "123":
        save(anat(root / "in", label, "acq-moled_T2starw.nii"), images, AFFINE)
        anat(root / "in", label, "acq-moled_T2starw.json").write_json({"MOLEDProtocol": SAGE})
    for label in "12":
        for echo, seconds in enumerate((0.005, 0.02, 0.05), 1):
            magnitude = np.kron(
                ndimage.binary_dilation(brain, iterations=2) * np.exp(-seconds / times), np.ones((2, 2))
            )
            save(anat(root / "in", label, f"echo-{echo}_MEGRE.nii"), magnitude.T[..., None].astype("f4"), fine)
            anat(root / "in", label, f"echo-{echo}_MEGRE.json").write_json(
                {"EchoTime": seconds} if label == "1" else {}
            )
    halves = np.broadcast_to(1 + (np.arange(128) >= 64)[:, None, None], (128, 128, 1)).astype(np.int16)
    save(anat(root / "in", "1", "dseg.nii"), nib.Nifti1Image(halves, AFFINE))

    status = run(root / "out", evaluate={"cohort": (root / "in").url, "model": SAGE})
    assert outcomes(status, "evaluate") == {
        "sub-1_acq-moled": "done",
        "sub-2_acq-moled": "failed",
        "sub-3_acq-moled": "skipped",
    }
    assert "EchoTime" in reasons(status)["2"]
    whole, left, right = read_table(root / "out/evaluation/scores-references.tsv")
    assert [row["region"] for row in (whole, left, right)] == ["all tissue", "label 1", "label 2"]
    assert int(whole["blocks"]) == int(left["blocks"]) + int(right["blocks"]) > 150
    assert float(whole["bias"]) == pytest.approx(-0.2, abs=0.01) and float(whole["r"]) > 0.97
    assert -0.22 < float(whole["lower_limit"]) <= float(whole["upper_limit"]) < -0.18
