"""What release 0.1 stored opens whole. That release itself, taken from the history, writes the files."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from infra.errors import InputError
from infra.storage import locate
from models.training.trainer import Trainer
from tasks.methods.bundle import open_bundle
from tasks.runner.status import exit_code
from tasks.simulated_set import open_simulated_set
from tests.cohorts import QUICK, anat, call, contents, fast_image, load, outcomes, remove, run, save
from tests.servers import REPOSITORY

pytestmark = pytest.mark.usefixtures("no_cluster")
RELEASE = "ef7dd84"
MAP = "acq-moled_desc-recon_T2map.nii.gz"
RUN_FILES = ("status.tsv", "report.html", "quickmri.log", "dataset_description.json", ".bidsignore")


def nightly(root):
    return {
        "cohort": (root / "full").url,
        "preprocess": QUICK,
        "simulate": {"protocol": "se-moled", "samples": 4, "heads": 2},
        "train": {"recon": {"steps": 2, "batch": 1}, "mapping": {"steps": 2, "batch": 1}},
        "infer": {"cohort": (root / "fast").url, "protocol": "se-moled"},
    }


def unfinished(root):
    section = {"steps": 5, "batch": 1, "data": (root / "out/simulated").url, "out": (root / "unfinished").url}
    return {"train": {"mapping": section}}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    code, root = tmp_path_factory.mktemp("release"), locate(tmp_path_factory.mktemp("stored") / "study")
    archive = subprocess.run(["git", "archive", RELEASE], cwd=REPOSITORY, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=code, check=True)
    script = Path(__file__).with_name("write_with_release.py")
    command = [sys.executable, script, root.url, json.dumps(nightly(root)), json.dumps(unfinished(root))]
    subprocess.run(command, cwd=code, env=os.environ | {"PYTHONPATH": str(code)}, check=True)
    shutil.copytree(root.url, f"{root}-pristine")
    return root


@pytest.fixture
def stored(written):
    """The files as the release left them, at their own place and with their own dates."""
    shutil.rmtree(written.url)
    shutil.copytree(f"{written}-pristine", written.url)
    return written


def results(out):
    return {
        path: content for path, content in contents(out).items() if path not in RUN_FILES and ".quickmri" not in path
    }


def test_a_nightly_run_goes_on_without_a_new_flag(stored):
    before = results(stored / "out")
    assert call("status", stored / "out") == 0
    for _ in range(2):
        assert {row.status for row in run(stored / "out", **nightly(stored))} == {"reused"}
    assert results(stored / "out") == before
    assert "sub-2_acq-moled" in (stored / "out/report.html").read().decode()


def test_its_results_are_known_without_the_work_area(stored):
    remove(stored / "out/work")
    before = anat(stored / "out", "2", MAP).read()
    with pytest.raises(InputError, match="another model"):
        run(stored / "out", cohort=(stored / "fast").url, infer={"model": "se-moled", "protocol": "se-moled"})
    rows = run(stored / "out", **nightly(stored))
    assert exit_code(rows) == 0 and outcomes(rows, "train-recon") == {"model": "reused"}
    assert before in contents(stored / "out").values()


def test_a_scan_that_changed_since_replaces_its_own_result(stored):
    save(anat(stored / "fast", "2", "acq-fast_T2w.nii.gz"), 2 * fast_image(2))
    rows = run(stored / "out", **nightly(stored))
    assert outcomes(rows, "infer") == {"sub-2_acq-fast": "done", "sub-2_acq-moled": "reused"}


def test_its_bundles_give_what_they_gave(stored):
    models = [(stored / f"out/{method}/model").url for method in ("recon", "mapping")]
    rows = run(stored / "again", cohort=(stored / "fast").url, infer={"model": models, "protocol": "se-moled"})
    assert set(outcomes(rows, "infer").values()) == {"done"}
    then, now = (load(anat(stored / out, "2", MAP)).get_fdata()[44:84, 44:84] for out in ("out", "again"))
    assert np.abs(now / then - 1).mean() < 0.005  # Both ran in bfloat16 where the processor has it.


def test_its_set_opens_and_is_replaced_only_when_asked(stored):
    assert open_simulated_set(stored / "out/simulated").read("kspace", np.arange(4)).any((1, 2, 3)).all()
    larger = nightly(stored)["simulate"] | {"samples": 5}
    with pytest.raises(InputError, match=r"earlier release.*--overwrite"):
        run(stored / "out", simulate=larger)
    assert exit_code(run(stored / "out", simulate=larger | {"overwrite": True})) == 0
    assert open_simulated_set(stored / "out/simulated").samples == 5


def test_its_unfinished_training_resumes(stored, monkeypatch):
    taken, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *arguments: taken.append(1) or step(*arguments))
    assert exit_code(run(stored / "unfinished", **unfinished(stored))) == 0
    assert len(taken) == 2 and open_bundle((stored / "unfinished").url).card.training.steps == 5


def test_clean_frees_its_work_area_and_no_result(stored):
    before = {path for path in results(stored / "out") if not path.startswith("work/")}
    call("clean", stored / "out")
    assert not (stored / "out/work/preprocess").files() and before <= results(stored / "out").keys()
    assert {row.status for row in run(stored / "out", **nightly(stored))} == {"reused"}
