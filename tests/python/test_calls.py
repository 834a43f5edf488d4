import os
import re
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest

import quickmri
from infra.storage import locate
from tasks.demo.cohort import moled_exam
from tasks.protocols.loading import load_protocol
from tests.cohorts import add_subject, anat, call, contents, load, save
from tests.servers import REPOSITORY

pytestmark = pytest.mark.usefixtures("no_cluster")
SIDECAR = {"MOLEDProtocol": "se-moled", "SliceThickness": 4}


def python(code, cwd):
    variables = os.environ | {"PYTHONPATH": str(REPOSITORY)}
    done = subprocess.run([sys.executable, "-c", code], cwd=cwd, env=variables, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = locate(tmp_path_factory.mktemp("notebook"))
    add_subject(root / "study", "01", 1, fast=True)
    scans, _, affine = moled_exam(2, load_protocol("se-moled"), 1)
    for part, voxels in (("mag", np.abs(scans)), ("phase", np.angle(scans))):
        save(anat(root / "study", "01", f"acq-moled_part-{part}_T2w.nii.gz"), voxels, affine)
    (root / "study/acq-moled_T2w.json").write_json(SIDECAR)
    (root / "study.yaml").write(b"out: results\ncohort: study\ninfer: {model: se-moled}")
    return root


@pytest.fixture(scope="module")
def manual(folder):
    """The variables that the manual's examples leave."""
    names, before = {}, contents(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder.url)
        for example in re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/python.md").read_text(), re.DOTALL):
            exec(example, names)
    written = {path.partition("/")[0] for path in contents(folder).keys() - before.keys()}
    assert written == {"reconstructed.nii.gz", "results"}
    return names


def test_the_manuals_examples_agree_with_the_commands(folder, manual):
    assert manual["outcome"].exit_code == 0 and [row["status"] for row in manual["outcome"].rows] == ["done"]
    assert call("infer", folder / "study", folder / "results", "--model", "t2-8x") == 0
    for result, image, ending in (
        (manual["result"], manual["result"].image, "acq-fast_desc-recon_T2w"),
        (manual["maps"], manual["maps"].t2, "acq-moled_desc-recon_T2map"),
    ):
        stored, sidecar = (
            load(anat(folder / "results", "01", f"{ending}.nii.gz")),
            anat(folder / "results", "01", f"{ending}.json").read_json(),
        )
        assert np.allclose(image.affine, stored.affine) and image.shape == stored.shape
        assert np.abs(image.get_fdata() - stored.get_fdata()).mean() < 1e-4 * stored.get_fdata().mean()
        assert (result.doubts, result.quality.keys()) == (sidecar["Doubts"], sidecar["Quality"].keys())
    assert manual["maps"].t2star is None and manual["raw"].shape == (128, 128)
    assert manual["protocol"].echo_times[-1] == pytest.approx(0.111, abs=1e-3)


def test_a_complex_image_in_memory_gives_the_same_map_in_any_orientation_and_units(folder, manual):
    magnitude, phase = (
        load(anat(folder / "study", "01", f"acq-moled_part-{part}_T2w.nii.gz")) for part in ("mag", "phase")
    )
    image = nib.Nifti1Image(1e-6 * magnitude.get_fdata() * np.exp(1j * phase.get_fdata()), magnitude.affine)
    turned = quickmri.map_relaxation(image.as_reoriented([[1, -1], [0, 1], [2, 1]]), "se-moled", sidecar=SIDECAR).t2
    back, expected = (nib.as_closest_canonical(each).get_fdata()[44:84, 44:84] for each in (turned, manual["maps"].t2))
    assert np.abs(back / expected - 1).mean() < 0.005


@pytest.mark.parametrize(
    ("work", "cause"),
    [
        (lambda: quickmri.reconstruct("t1.nii", "fast.nii"), r"\.nii: "),
        (lambda: quickmri.reconstruct(np.ones((9, 9, 9)), "fast.nii"), "`t1w` must be a path or a nibabel image"),
        (lambda: quickmri.reconstruct("t1.nii", "fast.nii", "se-moled"), "takes a recon model"),
        (lambda: quickmri.reconstruct("t1.nii", "fast.nii", ratio=4), "goes with retrospective"),
        (lambda: quickmri.map_relaxation("ftp://scan.nii", "se-moled"), "`scan`: a location is"),
        (lambda: quickmri.protocol("se-mold"), "se-moled"),
        (lambda: quickmri.signal("se-moled", {"m0": np.ones((8, 8))}), "t1"),
        (lambda: quickmri.run("missing.yaml"), "missing.yaml"),
    ],
)
def test_bad_input_raises_the_one_error(work, cause):
    with pytest.raises(quickmri.QuickmriError, match=cause):
        work()


def test_a_refused_run_raises_its_cause(tmp_path):
    (tmp_path / "run.yaml").write_text("out: out\ncohort: nowhere\npreprocess:")
    with pytest.raises(quickmri.QuickmriError, match="no such cohort"):
        quickmri.run(tmp_path / "run.yaml")


def test_the_import_loads_no_library(tmp_path):
    loaded = python("import sys, quickmri; print(*sys.modules)", tmp_path).split()
    assert not {"numpy", "pydantic", "torch", "nibabel", "tasks"} & set(loaded)


def test_calls_work_beside_the_users_own_packages_and_start_no_cluster(folder, tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/__init__.py").write_text("OWNER = 'user'")
    (tmp_path / "tasks.py").write_text("OWNER = 'user'")
    stem = anat(folder / "study", "01", "acq-moled_part")
    code = f"""
import sys, models, quickmri
quickmri.protocol("se-moled")
maps = quickmri.map_relaxation("{stem}-mag_T2w.nii.gz", "se-moled", phase="{stem}-phase_T2w.nii.gz")
import tasks
print(maps.t2.shape, sys.modules["models"].OWNER, tasks.OWNER, {{"ray", "distributed", "prefect"}} & set(sys.modules))
"""
    assert python(code, tmp_path).strip() == "(128, 128, 1) user user set()"
