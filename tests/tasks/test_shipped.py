"""The shipped bundles, on scans that they have never seen."""

import os
import subprocess
import time

import nibabel as nib
import numpy as np
import pytest

from infra.storage import locate
from models.metrics import map_errors, psnr
from tasks.demo.cohort import moled_exam
from tasks.importing.settings import ImportSettings
from tasks.importing.stage import import_scan
from tasks.methods.bundle import open_bundle
from tasks.runner.status import exit_code
from tasks.settings import SHIPPED_BUNDLES
from tests.cohorts import QUICK, add_subject, anat, load, outcomes, run, save
from tests.servers import BIN, REPOSITORY

pytestmark = pytest.mark.usefixtures("no_cluster")
MAPPINGS = {"se-moled": ("t2", "T2"), "gre-moled": ("t2star", "T2star"), "gre-moled-sage": ("t2star", "T2star")}


def add_moled(root, label, name, slices=2):
    scans, labels, affine = moled_exam(700, open_bundle(name).card.protocol, slices)
    save(anat(root, label, f"acq-moled_{MAPPINGS[name][1]}w.nii"), scans, affine)
    anat(root, label, f"acq-moled_{MAPPINGS[name][1]}w.json").write_json({"MOLEDProtocol": name})
    return labels


def test_each_is_small_and_has_a_card_and_a_recipe():
    assert SHIPPED_BUNDLES.keys() == {"t2-8x", *MAPPINGS}
    for name, folder in SHIPPED_BUNDLES.items():
        files = locate(folder).files()
        assert "README.md" in files and sum(int(each.partition("-")[0]) for each in files.values()) < 1e7
        assert (REPOSITORY / f"recipes/{name}.yaml").exists()


@pytest.mark.parametrize("name", MAPPINGS)
def test_maps_are_accurate_and_their_intervals_hold_the_truth(name, tmp_path):
    root, (label, suffix) = locate(tmp_path), MAPPINGS[name]
    labels = add_moled(root / "in", "1", name)
    assert exit_code(run(root / "out", cohort=(root / "in").url, infer={"model": name})) == 0
    estimate, width = (
        load(anat(root / "out", "1", f"acq-moled_desc-{kind}_{suffix}map.nii.gz")).get_fdata()
        for kind in ("recon", "uncertainty")
    )
    assert map_errors(estimate.T, labels[label].T, labels["brain"].T)["region_error"] < 0.04
    assert 0.8 < (np.abs(estimate - labels[label]) <= width)[labels["brain"] & (labels[label] < 0.15)].mean() < 0.995


def test_another_sites_exam_gains_and_its_full_t2_plays_no_part(data, tmp_path):
    root, source = locate(tmp_path), data / "glioma/sub-001/anat"
    t1, t2 = (nib.load(source / f"sub-001_{suffix}.nii.gz").slicer[40:200, :, 55:105] for suffix in ("T1w", "T2w"))
    truth = t2.get_fdata()
    spectrum = np.fft.fft(truth, axis=1)
    spectrum[:, 15:-14] = 0
    fast = np.abs(np.fft.ifft(spectrum, axis=1))
    for ending, voxels in {"T1w": t1.get_fdata(), "acq-fast_T2w": fast, "T2w": truth}.items():
        save(anat(root / "in", "1", f"{ending}.nii"), voxels, t2.affine)
    run(root / "out", cohort=(root / "in").url, infer={"model": "t2-8x"})
    result, brain = (
        load(anat(root / "out", "1", "acq-fast_desc-recon_T2w.nii.gz")).get_fdata(),
        truth > 0.02 * truth.max(),
    )
    assert psnr(result, truth, brain) > psnr(fast, truth, brain) + 2.5
    save(anat(root / "in", "1", "T2w.nii"), np.random.default_rng(0).random(truth.shape), t2.affine)
    assert {row.status for row in run(root / "out", cohort=(root / "in").url, infer={"model": "t2-8x"})} == {"reused"}


def test_real_scans_map_alike_from_bids_and_from_their_exports(data, tmp_path):
    root = locate(tmp_path)
    for label, name, protocol in (
        ("01", "sub1_stat_02.Charles", "gre-moled-sage"),
        ("02", "multicoil_data_MOLED.mat", "se-moled"),
    ):
        import_scan(
            locate(data / "moled-files" / name), root / protocol, ImportSettings(protocol=protocol, subject=label)
        )
        assert exit_code(run(root / "imported", cohort=(root / protocol).url, infer={"model": protocol})) == 0
    run(root / "bids", cohort=str(data / "gre-moled"), infer={"model": "gre-moled-sage"})
    first, second = (
        load(anat(root / out, "01", "acq-moled_desc-recon_T2starmap.nii.gz")).get_fdata()
        for out in ("imported", "bids")
    )
    brain = nib.load(data / "reference/gre-moled/sub-01_brain.nii.gz").get_fdata().reshape(first.shape) > 0
    assert np.abs(first - second)[brain].mean() < 0.005 * second[brain].mean()
    assert (
        0.06
        < np.median(
            load(anat(root / "imported", "02", "acq-moled_desc-recon_T2map.nii.gz")).get_fdata()[40:100, 35:110]
        )
        < 0.11
    )


def test_results_pass_the_bids_validator_and_pybids_finds_them(tmp_path):
    from bids import BIDSLayout

    root = locate(tmp_path)
    add_subject(root / "in", "1", 1, fast=True)
    add_moled(root / "in", "1", "gre-moled", 1)
    rows = run(root / "out", cohort=(root / "in").url, preprocess=QUICK, infer={"model": ["t2-8x", "gre-moled"]})
    assert exit_code(rows) == 0
    variables = os.environ | {"DENO_NO_UPDATE_CHECK": "1", "DENO_DIR": str(tmp_path / "deno")}
    done = subprocess.run(
        [BIN / "bids-validator-deno", tmp_path / "out"], capture_output=True, text=True, env=variables
    )
    assert done.returncode == 0, done.stdout + done.stderr
    found = BIDSLayout(tmp_path / "out", validate=False, is_derivative=True).get(desc="recon", extension=".nii.gz")
    assert {each.entities["suffix"] for each in found} == {"T2w", "T2starmap"}


def test_a_subject_that_is_still_arriving_waits_for_a_later_run(place, monkeypatch):
    add_moled(place / "in", "1", "se-moled", 1)
    settings = {"cohort": (place / "in").url, "infer": {"model": "se-moled"}, "settle_minutes": 5}
    rows = run(place / "out", **settings)
    assert exit_code(rows) == 0 and [(row.stage, row.status) for row in rows] == [("settle", "skipped")]
    monkeypatch.setattr("tasks.cohort.discovery.time", type("Later", (), {"time": lambda: time.time() + 301}))
    assert outcomes(run(place / "out", **settings), "infer") == {"sub-1_acq-moled": "done"}
