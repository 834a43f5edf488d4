"""Reconstruction through `infer`."""

import numpy as np
import pytest
from scipy import signal

from models.metrics import psnr
from models.recon.sampling import Sampling
from tasks.clean import clean
from tasks.runner.status import exit_code
from tests.cohorts import AFFINE, add_subject, anat, fast_image, head, images, load, reasons, save
from tests.study import infer

pytestmark = pytest.mark.usefixtures("no_cluster")
RECON = "acq-fast_desc-recon_T2w.nii.gz"


def test_reconstruction_gains_on_a_new_subject_and_never_reads_its_full_t2(study, root):
    add_subject(root / "in", "2", 2, fast=True)
    anat(root / "in", "2", "T2w.nii.gz").write(b"not an image")
    assert exit_code(infer(root, study / "out/recon/model")) == 0
    result, truth, brain = load(anat(root / "out", "2", RECON)), images(2)[1], head(2).brain
    assert np.allclose(result.affine, AFFINE)
    assert psnr(result.get_fdata(), truth, brain) > psnr(fast_image(2), truth, brain) + 1
    assert {row.status for row in infer(root, study / "out/recon/model")} == {"reused"}
    assert not clean(root / "out", root / "out/work", True, print)


def test_a_scan_on_its_own_coarse_grid_is_zero_filled_in_place(study, root):
    add_subject(root / "in", "2", 2, fast=True)
    save(
        anat(root / "in", "2", "acq-fast_T2w.nii.gz"),
        np.abs(signal.resample(images(2)[1], 12, axis=1)),
        AFFINE * [1, 8, 1, 1],
    )
    infer(root, study / "out/recon/model")
    result, truth, brain = load(anat(root / "out", "2", RECON)), images(2)[1], head(2).brain
    assert np.allclose(result.affine, AFFINE) and psnr(result.get_fdata(), truth, brain) > psnr(
        fast_image(2), truth, brain
    )


def test_scans_that_the_model_is_not_for_are_refused(study, root):
    for label, image in {
        "few": fast_image(2, 19),
        "full": images(2)[1],
        "box": Sampling.central((80, 96), 33, 27).zero_filled(images(2)[1].transpose(2, 0, 1)).transpose(1, 2, 0),
        "axis": fast_image(2),
        "lone": fast_image(2),
    }.items():
        save(anat(root / "in", label, "acq-fast_T2w.nii.gz"), image)
        if label != "lone":
            save(anat(root / "in", label, "T1w.nii.gz"), images(2)[0])
    anat(root / "in", "axis", "acq-fast_T2w.json").write_json(
        {"PhaseEncodingDirection": "i", "AcquisitionMatrixPE": 11}
    )
    rows = infer(root, study / "out/recon/model")
    causes = {
        "few": "5 of 96 lines",
        "full": "no single under-sampled axis",
        "box": "as central lines",
        "axis": "spectrum is wider",
        "lone": "no T1w",
    }
    assert exit_code(rows) == 2 and all(cause in reasons(rows)[label] for label, cause in causes.items())
    assert "lone" not in reasons(infer(root, study / "out/recon/model", allow_missing_t1=True))
