import json
import re
import shlex
import shutil

import numpy as np
import pytest
import yaml

from flows.cli import app
from flows.config import read_config
from infra.storage import locate
from models.kspace import fit_matrix, to_image, to_kspace
from models.metrics import psnr
from tasks.demo.cohort import moled_exam
from tasks.protocols.loading import load_protocol
from tasks.settings import RunOptions
from tasks.simulated_set import open_simulated_set
from tests import servers
from tests.cohorts import (
    QUICK,
    add_subject,
    anat,
    call,
    fast_image,
    head,
    images,
    latest_rows,
    load,
    outcomes,
    run,
    save,
)
from tests.servers import REPOSITORY, WEED


@pytest.fixture
def users_folder(tmp_path):
    for name in ("models", "tasks", "flows", "infra"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the user\\'s own module was imported')")
    return tmp_path


def test_both_methods_run_on_dask_and_ray_from_s3_to_s3(quickmri, bucket, users_folder, no_cluster):
    add_subject(bucket / "train", "1", 1)
    add_subject(bucket / "test", "2", 2, fast=True)
    scans, _, affine = moled_exam(2, load_protocol("se-moled"), 1)
    save(anat(bucket / "test", "2", "acq-moled_T2w.nii.gz"), scans, affine)
    simulate = {"protocol": "se-moled", "samples": 54, "heads": 2}
    config = {
        "out": (bucket / "out").url,
        "work": (bucket / "work").url,
        "workers": 2,
        "cohort": (bucket / "train").url,
        "preprocess": QUICK,
        "simulate": simulate,
        "train": {"recon": {"steps": 60, "network": "compact"}, "mapping": {"steps": 10, "batch": 2, "pretrain": True}},
        "infer": {"cohort": (bucket / "test").url, "protocol": "se-moled"},
    }
    (users_folder / "run.yaml").write_text(json.dumps(config))
    done = quickmri("run", "run.yaml", cwd=users_folder)
    assert done.returncode == 0, done.stderr
    result, truth = load(anat(bucket / "out", "2", "acq-fast_desc-recon_T2w.nii.gz")).get_fdata(), images(2)[1]
    assert psnr(result, truth, head(2).brain) > psnr(fast_image(2), truth, head(2).brain) + 0.1
    assert (
        0.03
        < load(anat(bucket / "out", "2", "acq-moled_desc-recon_T2map.nii.gz")).get_fdata()[40:88, 40:88].mean()
        < 0.3
    )
    assert (bucket / "out/recon/model/bundle.json").read_json()["training"]["workers"] == 2

    # Sample i is the same from one process as from two actors.
    run(users_folder / "alone", simulate=simulate | {"samples": 3})
    alone, shared = (
        open_simulated_set(root / "simulated").arrays.read("kspace", slice(3))
        for root in (locate(users_folder / "alone"), bucket / "out")
    )
    assert np.abs(alone - shared).max() < 1e-5 * np.abs(alone).max()

    before = (bucket / "work").files()
    assert quickmri("run", "run.yaml", cwd=users_folder).returncode == 0
    assert {row.status for row in latest_rows(bucket / "out")} == {"reused"} and (bucket / "work").files() == before


def test_a_command_is_a_flow_run_that_fails_with_its_subjects_and_the_flows_deploy(quickmri, users_folder):
    with servers.prefect(users_folder, "--no-services") as prefect:
        add_subject(cohort := locate(users_folder / "in"), "1", 1)
        save(anat(cohort, "2", "T1w.nii.gz"), images(1)[0])
        done = quickmri("preprocess", "in", "out", "--no-brain-extraction", cwd=users_folder, **prefect.variables)
        assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
        assert outcomes(latest_rows(locate(users_folder / "out")), "export") == {"sub-1": "done"}
        assert [each["state_type"] for each in prefect.listed("flow_runs")] == ["FAILED"]
        artifacts = {each["type"]: each["data"] for each in prefect.listed("artifacts")}
        assert "sub-2 has no T2w" in artifacts["markdown"] and artifacts["progress"] == 100

        prefect.deploy("/nightly.yaml")
        deployments = {each["name"]: each for each in prefect.listed("deployments")}
        assert deployments.keys() == {
            "nightly",
            "preprocess",
            "simulate",
            "train-recon",
            "train-mapping",
            "infer",
            "evaluate",
            "regions",
        }
        assert deployments["nightly"]["parameters"]["config"] == "/nightly.yaml"


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("preprocess nowhere out", "no such cohort"),
        ("preprocess nowhere out --recipie paper", "--recipe"),
        ("simulate out --protocol se-mold --samples 1", "se-moled"),
        ("simulate out --protocol se-moled --samples 1 --nonidealities.b1 1.3 0.7", "rising range"),
        ("train recon out --cohort a --steps 1 --minutes 1", "not both"),
        ("run typo.yaml", "did you mean 'samples'"),
        ("evaluate out --cohort a --model t2-8x --steps 5", "cross_validate"),
        ("infer a out --model t2-4x", "no such cohort"),
        ("status out", "nothing has run"),
        ("preprocess s3://not-there/a out", "no such bucket"),
    ],
)
def test_bad_usage_gets_one_short_line_and_writes_nothing(quickmri, s3_server, tmp_path, command, cause):
    (tmp_path / "typo.yaml").write_text("out: out\nsimulate: {protocol: se-moled, sampels: 5}")
    done = quickmri(*command.split(), cwd=tmp_path)
    assert done.returncode == 2 and cause in done.stderr and len(done.stderr.splitlines()) == 1, done.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.skipif(not WEED, reason="moto accepts any key; install SeaweedFS")
@pytest.mark.parametrize("name", ["AWS_SECRET_ACCESS_KEY", "AWS_ACCESS_KEY_ID"])
def test_a_wrong_key_is_named_and_not_shown(quickmri, bucket, name):
    done = quickmri("check", bucket, **{name: "hunter2"})
    assert done.returncode == 2 and "check the AWS keys" in done.stderr and "hunter2" not in done.stderr


def test_the_example_configuration_is_valid_from_any_folder():
    config = read_config(str(REPOSITORY / "examples/study.yaml"), RunOptions(workers=3))
    assert (config.out, config.workers) == (str(REPOSITORY / "examples/results"), 3)
    assert load_protocol(config.simulate.protocol).name == "my-moled"


def test_a_protocol_is_printed_and_plotted(quickmri, tmp_path):
    done = quickmri("protocol", "se-moled", "--plot", tmp_path / "p.png")
    assert "111.0" in done.stdout and (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_the_manuals_commands_and_the_run_files_are_valid():
    text = "".join(path.read_text() for path in [REPOSITORY / "README.md", *REPOSITORY.glob("docs/*.md")])
    commands = re.findall(r"^quickmri (.*)", text, re.MULTILINE)
    assert len(commands) > 10
    for command in commands:
        app.parse_args(shlex.split(command, comments=True), exit_on_error=False)
    files = [
        path for path in [*REPOSITORY.glob("examples/*"), *REPOSITORY.glob("recipes/*")] if "out:" in path.read_text()
    ]
    assert len({read_config(str(path), RunOptions()).out for path in files}) > 5
    for folder, page in (
        (path.parent, path.read_text()) for path in [REPOSITORY / "README.md", *REPOSITORY.glob("docs/*.md")]
    ):
        assert all((folder / target).exists() for target in re.findall(r"\]\(([^)#]+)", page))


def test_the_readmes_commands_run(tmp_path, monkeypatch, no_cluster):
    monkeypatch.chdir(tmp_path)
    add_subject(locate("study"), "1", 1)
    add_subject(locate("study"), "1", 1, fast=True)
    save(anat(locate("study"), "1", "desc-brain_mask.nii.gz"), np.uint8(head(1).brain))
    padded = to_image(fit_matrix(to_kspace(moled_exam(2, load_protocol("se-moled"), 1)[0][..., 0]), (256, 256))).T
    np.dstack([padded.real, padded.imag]).astype("<f4").tofile("scan.Charles")
    for command in re.findall(r"^quickmri (.*)", (REPOSITORY / "README.md").read_text(), re.MULTILINE):
        assert not call(*shlex.split(re.sub(r"--minutes \d+", "--steps 1 --no-brain-extraction", command), True)), (
            command
        )
    assert {path.rpartition("_")[2] for path in locate("results").files() if "desc-recon" in path} >= {
        "T2w.json",
        "T2map.json",
    }


@pytest.mark.parametrize("example", ["study", "validated-bundle"])
def test_the_examples_run_at_a_small_size(example, tmp_path, no_cluster):
    text = (REPOSITORY / f"examples/{example}.yaml").read_text()
    text = text.replace("minutes: 30", "steps: 1").replace("samples: 5000", "samples: 2\n  heads: 2")
    (tmp_path / "run.yaml").write_text(text + "preprocess: {brain_extraction: false}" * (example == "study"))
    shutil.copy(REPOSITORY / "examples/my-protocol.yaml", tmp_path)
    add_subject(locate(tmp_path / "training-cohort"), "1", 1)
    add_subject(locate(tmp_path / "fast-cohort"), "1", 1, fast=True)
    scans, _, affine = moled_exam(2, load_protocol("se-moled"), 1)
    save(anat(locate(tmp_path / "fast-cohort"), "1", "acq-moled_T2w.nii"), scans, affine)
    (tmp_path / "fast-cohort/T2w.json").write_text('{"MOLEDProtocol": "my-moled"}')
    assert call("run", tmp_path / "run.yaml") == 0 and (tmp_path / "results/mapping/model/bundle.json").exists()


def test_the_kuberay_job_matches_the_code():
    job = yaml.safe_load((REPOSITORY / "infra/rayjob.yaml").read_text())["spec"]
    assert (
        app.parse_args(job["entrypoint"].removeprefix("python -m flows"), exit_on_error=False)[1]
        .kwargs["options"]
        .require_gpu
    )
    assert f"ray=={job['rayClusterSpec']['rayVersion']}" in (REPOSITORY / "constraints.txt").read_text().split()
