"""Training, inference and evaluation on raw k-space, with a model of a few steps."""

import numpy as np
import pytest

from infra.storage import locate
from tasks.methods.bundle import open_bundle
from tests.cohorts import (
    AFFINE,
    QUICK,
    add_subject,
    anat,
    head,
    images,
    load,
    outcomes,
    reasons,
    run,
    save,
)
from tests.conftest import in_this_process
from tests.raw_files import PATIENT, lopsided, raw_file

pytestmark = pytest.mark.usefixtures("no_cluster")
SLAB = slice(12, 28, 2)
SLAB_AFFINE = AFFINE @ [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 2, 12], [0, 0, 0, 1]]
SPREAD = np.array([-30, -24, -19, -15, -11, -8, -5, -3, -1, 0, 1, 2, 4, 6, 9, 12, 16, 20, 25, 31])


def truth(seed):
    return images(seed)[1][..., SLAB] / np.percentile(images(seed)[1], 99)


def add_raw(folder, label, seed, name="T2w.mrd", **options):
    file = raw_file(truth(seed).transpose(2, 0, 1), SLAB_AFFINE, noise=0.005, **({"coils": 6} | options))
    return file.write(folder / f"sub-{label}/anat/sub-{label}_{name}")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder whose `out` holds a model that was trained on one raw scan and validated on one pair of images."""
    root = locate(folder := tmp_path_factory.mktemp("raw"))
    add_raw(folder / "in", "01", 1)
    save(anat(root / "in", "01", "T1w.nii.gz"), images(1)[0])
    add_subject(root / "in", "19", 2)
    settings = {"steps": 3, "batch": 1, "validation_subjects": 1, "learning_rate": 1e-4, "preprocess": QUICK}
    with in_this_process():
        rows = run(root / "out", cohort=(root / "in").url, train={"raw": settings})
    assert outcomes(rows, "train-raw") == {"model": "done"}, rows
    return root


def infer(trained, root, **settings):
    return run(root / "out", cohort=(root / "in").url, infer={"model": (trained / "out/raw").url, **settings})


def result(root, label, ending):
    return load(anat(root / "out", label, f"{ending}_T2w.nii.gz"))


def test_the_card_counts_both_kinds_of_exam_and_the_intervals_are_calibrated(trained):
    bundle = open_bundle((trained / "out/raw").url)
    assert (bundle.card.training.exams, bundle.card.training.validation_exams) == (1, 1)
    assert float(bundle.load().calibration) != 1 and len(bundle.weights) < 10e6


def test_a_fast_scan_is_unfolded_in_place_with_a_t1w_that_has_moved(trained, root, tmp_path):
    add_raw(tmp_path / "in", "1", 2, "acq-fast_T2w.mrd", lines=SPREAD, reference=24, phase_margin=4)
    moved = AFFINE.copy()
    moved[:3, 3] += [3, -5, 2]
    save(anat(root / "in", "1", "T1w.nii.gz"), images(2)[0], moved)
    assert outcomes(infer(trained, root), "infer") == {"sub-1_acq-fast": "done"}
    image, inside = result(root, "1", "acq-fast_desc-recon"), head(2).brain[..., SLAB] > 0.5
    assert np.allclose(image.affine, SLAB_AFFINE, atol=1e-3)
    assert np.abs(image.get_fdata() - truth(2))[inside].mean() < 0.05
    assert result(root, "1", "acq-fast_desc-residual").get_fdata()[inside].mean() < 0.02
    assert result(root, "1", "acq-fast_desc-uncertainty").get_fdata()[inside].min() > 0
    sidecar = anat(root / "out", "1", "acq-fast_desc-recon_T2w.json").read_json()
    assert sidecar["GuidedByT1w"] and sidecar["EchoTime"] == 0.09
    assert (sidecar["Sampling"]["ratio"], sidecar["Sampling"]["ratio_with_calibration"]) == (5.2, 2.36)
    assert np.allclose(np.array(sidecar["Quality"]["T2w_to_T1w"])[:3, 3], [3, -5, 2], atol=0.7)
    assert not any(PATIENT.encode() in (root / "out" / path).read() for path in (root / "out").files())
    assert outcomes(infer(trained, root), "infer") == {"sub-1_acq-fast": "reused"}


def test_each_scan_gets_its_own_outcome(trained, root, tmp_path):
    small, half = lopsided((1, 40, 48)), np.arange(-24, 24, 2)

    def add(label, file, name="acq-fast_T2w.mrd"):
        return file.write(tmp_path / f"in/sub-{label}/anat/sub-{label}_{name}")

    add("full", raw_file(small), "T2w.h5")
    add("single", raw_file(small, coils=1, lines=np.arange(-6, 6), noise=0.01))
    add("folded", raw_file(small, coils=1, lines=half, noise=0.01))
    add("lonely", raw_file(small, lines=half, reference=16, noise=0.01))
    anat(root / "in", "lonely", "T1w.nii.gz").write(b"not an image")
    moved = raw_file(small, lines=half, reference=16, noise=0.01)
    moved.samples[40:56] = [values[::-1] for values in moved.samples[40:56]]
    add("othercoils", moved)
    (path := add("cut", raw_file(small))).write_bytes(path.read_bytes()[:9000])
    failures = reasons(infer(trained, root))
    assert failures.keys() == {"folded", "othercoils", "cut"}
    assert "too far apart" in failures["folded"] and "truncated" in failures["cut"]
    assert "does not explain the measured lines" in failures["othercoils"]
    assert np.allclose(result(root, "full", "desc-recon").get_fdata()[..., 0], small[0], atol=1e-4)
    doubts = anat(root / "out", "lonely", "acq-fast_desc-recon_T2w.json").read_json()["Doubts"]
    assert any("the T1w was not used" in doubt for doubt in doubts)


def test_evaluation_compares_four_reconstructions_and_knows_the_training_subject(trained, root):
    settings = {"model": (trained / "out/raw").url, "preprocess": {"ratio": 4}, "out": (root / "scores").url}
    run(root / "out", cohort=(trained / "in").url, evaluate=settings)
    header, *lines = (line.split("\t") for line in (root / "scores/table-raw.tsv").read().decode().splitlines())
    rows = {row["method"]: row for row in (dict(zip(header, line, strict=True)) for line in lines)}
    assert list(rows) == ["zero-filled", "linear SENSE", "network without T1w", "network"]
    assert float(rows["linear SENSE"]["psnr_db"]) > float(rows["zero-filled"]["psnr_db"]) + 3
    assert rows["network"]["trained_on"].lower() == "true"
    assert float(rows["network"]["ratio"]) == pytest.approx(96 / 23, abs=0.01)
