"""quickmri replaces and deletes only its own files, and only as docs/outputs.md says. Each test runs real commands."""

import gzip
import json
import os
import shutil
import threading
import time

import pytest

from flows.config import read_config
from infra.errors import InputError
from infra.ownership import store_named_file
from infra.storage import DiskLocation
from infra.tables import read_table
from tasks.methods.bundle import open_bundle
from tasks.runner.locks import Locks
from tasks.simulated_set import open_simulated_set
from tests.cohorts import anat, call, contents, latest_rows, outcomes, remove
from tests.stand_ins import BROKEN, ODD, add_scan, other_model, result_file, stand_ins, stored_value, value_for


@pytest.fixture(autouse=True, scope="module")
def instant():
    with stand_ins():
        yield


def infer(root, *flags, cohort="in", model="se-moled"):
    return call("infer", root / cohort, root / "out", "--model", model, "--protocol", "se-moled", *flags)


def simulate(out, *flags, samples=60):
    return call("simulate", out, "--protocol", "se-moled", "--samples", samples, "--heads", 4, *flags)


def train(root, *flags, steps=1):
    return call("train", "mapping", root / "out", "--data", root / "set", "--steps", steps, *flags)


def two_subjects(root, cohort="in", stamp=b"a"):
    for label in "12":
        add_scan(root / cohort, label, stamp + label.encode())


def statuses(root):
    return {row["subject"]: row["status"] for row in read_table(root / "out/status.tsv")}


def refused(root, command, cause):
    before = contents(root)
    with pytest.raises(InputError, match=cause):
        command()
    assert contents(root) == before


def test_clean_spares_a_cohort_that_lies_in_the_work_area(place):
    two_subjects(place, "scratch/training")
    (place / "scratch/preprocess/sub-1.zarr/zarr.json").write(b"mine")
    refused(place, lambda: call("clean", place / "out", "--work", place / "scratch"), "not a work area")
    simulate(place / "set")
    train(place, "--work", place / "scratch")
    (checkpoint := place / "scratch/training/0123456789abcdef/checkpoint.safetensors").write(b"unfinished")
    before = contents(place).keys()
    call("clean", place / "out", "--work", place / "scratch", "--dry-run")
    assert checkpoint.exists()
    call("clean", place / "out", "--work", place / "scratch")
    gone = {path for path in before - contents(place).keys() if ".quickmri" not in path}
    assert gone == {"scratch/training/0123456789abcdef/checkpoint.safetensors"}


def test_clean_waits_for_a_run_that_shares_the_work_area(root):
    (checkpoint := root / "work/training/0123456789abcdef/checkpoint.safetensors").write(b"in use")
    cleaning = threading.Thread(target=call, args=("clean", root / "mine", "--work", root / "work"))
    with Locks(print) as locks:
        locks.use_work_area(root / "work", root / "theirs")
        cleaning.start()
        cleaning.join(0.5)
        assert cleaning.is_alive() and checkpoint.exists()
    cleaning.join()
    assert not checkpoint.exists()


@pytest.mark.parametrize("path", ["cohort/train/sub-01/anat/sub-01_T1w.nii.gz", "cohort/test/sub-7/a.nii", "demo.png"])
def test_the_demo_refuses_a_folder_with_the_users_files(root, path):
    (root / path).write(b"mine")
    refused(root, lambda: call("demo", root), f"{path} is in the way")


def test_another_cohort_with_the_same_labels_sizes_and_dates_is_refused(root):
    two_subjects(root)
    two_subjects(root, "other", b"b")
    for label in "12":
        for cohort in ("in", "other"):
            os.utime(anat(root / cohort, label, "acq-moled_T2w.nii").url, (1e9, 1e9))
    infer(root)
    refused(root, lambda: infer(root, cohort="other"), "another cohort.*sub-1.*--overwrite")
    infer(root, "--overwrite", cohort="other")
    assert stored_value(root / "out", "1") == value_for(b"b1", open_bundle("se-moled").key)


def test_a_moved_and_compressed_cohort_is_the_same_one(place):
    two_subjects(place)
    infer(place)
    for label in "12":
        anat(place / "moved", label, "acq-moled_T2w.nii.gz").write(gzip.compress(b"a" + label.encode()))
    add_scan(place / "moved", "3", b"a3")
    infer(place, cohort="moved")
    assert statuses(place) == {"1": "reused", "2": "reused", "3": "done"}


def test_a_rerun_with_nothing_to_do_reads_no_image(root, monkeypatch):
    two_subjects(root)
    infer(root)
    os.utime(anat(root / "in", "1", "acq-moled_T2w.nii").url)
    infer(root)
    read, original = [], DiskLocation.read
    monkeypatch.setattr(DiskLocation, "read", lambda self, *limit: read.append(self.name) or original(self, *limit))
    infer(root)
    assert set(statuses(root).values()) == {"reused"} and read and not any(".nii" in name for name in read)


def test_a_changed_scan_replaces_its_result_and_a_broken_one_retires_it(place):
    two_subjects(place)
    add_scan(place / "in", "3", b"a3")
    infer(place)
    earlier = result_file(place / "out", "2").read()
    add_scan(place / "in", "1", b"rescanned")
    add_scan(place / "in", "2", BROKEN)
    remove(place / "in/sub-3")
    assert infer(place) == 1
    assert stored_value(place / "out", "1") == value_for(b"rescanned", open_bundle("se-moled").key)
    assert not result_file(place / "out", "2").exists() and result_file(place / "out/stale", "2").read() == earlier
    (left,) = (row for row in latest_rows(place / "out") if row.item == "sub-3_acq-moled")
    assert "left the cohort" in left.reason and result_file(place / "out", "3").exists()


def test_a_result_that_the_user_edited_is_kept_when_it_is_made_again(root):
    two_subjects(root)
    infer(root)
    result_file(root / "out", "1").write(b"edited")
    infer(root)
    assert result_file(root / "out/stale", "1").read() == b"edited" and statuses(root)["1"] == "done"


def test_a_model_that_fails_removes_no_result_of_another(root):
    two_subjects(root)
    infer(root)
    second = other_model(root / "second")
    refused(root, lambda: infer(root, model=second), "another model.*--overwrite")
    before = contents(root / "out/sub-1"), contents(root / "out/sub-2")
    add_scan(root / "in", "3", BROKEN)
    assert infer(root, "--overwrite", "--participant-label", 3, model=second) == 2
    assert (contents(root / "out/sub-1"), contents(root / "out/sub-2")) == before


def test_two_models_are_never_mixed_in_one_out(root, capsys):
    two_subjects(root)
    infer(root)
    flags, second = ("--overwrite", "--participant-label", 1), other_model(root / "second")
    infer(root, *flags, "--dry-run", model=second)
    assert "sub-2_acq-moled: the result of another model moves to stale/" in capsys.readouterr().out
    infer(root, *flags, model=second)
    assert stored_value(root / "out", "1") == value_for(b"a1", open_bundle(second).key)
    assert not result_file(root / "out", "2").exists() and result_file(root / "out/stale", "2").exists()
    assert (root / "out/dataset_description.json").read_json()["Models"]["T2map"] == open_bundle(second).key


def test_half_a_result_of_a_killed_run_is_not_left_among_another_models(root, monkeypatch):
    def write(self, content, original=DiskLocation.write):
        if self.name.endswith("T2map.json"):
            raise KeyboardInterrupt
        return original(self, content)

    two_subjects(root)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(DiskLocation, "write", write)
        infer(root, model=other_model(root / "second"))
    assert result_file(root / "out", "1").exists()
    infer(root, "--participant-label", 2)
    assert not result_file(root / "out", "1").exists()


@pytest.mark.parametrize(
    "path",
    [
        *("report.html", "status.tsv", "quickmri.log", ".bidsignore", "dataset_description.json"),
        "sub-2/anat/sub-2_acq-moled_desc-recon_T2map.json",
        "figures/sub-2_acq-moled_desc-recon_T2map.jpg",
    ],
)
def test_a_users_file_in_the_way_of_infer_is_refused_even_with_overwrite(root, path):
    two_subjects(root)
    (root / f"out/{path}").write(b"mine")
    refused(root, lambda: infer(root, "--overwrite"), path)


@pytest.mark.parametrize("makers", [[], [{"Name": "fMRIPrep"}], "quickmri", [None]])
def test_another_tools_dataset_is_refused(root, makers):
    two_subjects(root)
    (root / "out/dataset_description.json").write_json({"GeneratedBy": makers})
    refused(root, lambda: infer(root), "did not make")


@pytest.mark.parametrize("target", ["in", "in/sub-1"])
def test_an_out_that_is_a_link_into_the_cohort_is_refused(root, target):
    two_subjects(root)
    os.symlink((root / target).url, (root / "out").url)
    refused(root, lambda: infer(root), "part of the cohort")


@pytest.mark.parametrize("path", ["training.tsv", "model/bundle.json", "model/weights.safetensors", "samples.jpg"])
def test_a_users_file_in_the_way_of_train_is_refused(root, path):
    simulate(root / "set")
    (root / f"out/{path}").write(b"mine")
    refused(root, lambda: train(root, "--overwrite"), path)


def test_a_refusal_of_the_last_stage_comes_before_the_first_one_writes(root):
    two_subjects(root)
    result_file(root / "out", "1").write(b"mine")
    sections = {"simulate": {"protocol": "se-moled", "samples": 1}, "infer": {"model": "se-moled"}}
    (root / "run.yaml").write_json({"out": "out", "cohort": "in", **sections})
    refused(root, lambda: call("run", root / "run.yaml"), "in the way")


def test_a_plot_replaces_only_an_earlier_plot(root):
    store_named_file(root / "plot.png", b"an earlier plot")
    call("protocol", "se-moled", "--plot", root / "plot.png")
    assert (root / "plot.png").read().startswith(b"\x89PNG")
    (root / "mine.png").write(b"mine")
    refused(root, lambda: call("protocol", "se-moled", "--plot", root / "mine.png"), "in the way")


def test_a_finished_model_is_not_trained_again_for_a_lost_picture_work_area_or_place(root):
    simulate(root / "set")
    train(root)
    (root / "out/samples.jpg").delete()
    remove(root / "out/work")
    shutil.copytree((root / "out").url, (root / "copy/out").url, copy_function=shutil.copy)
    shutil.copytree((root / "set").url, (root / "copy/set").url, copy_function=shutil.copy)
    for folder in (root, root / "copy"):
        train(folder)
        assert outcomes(latest_rows(folder / "out"), "train-mapping") == {"model": "reused"}
    refused(root, lambda: train(root, steps=2), "a model made with other settings.*--overwrite")
    train(root, "--overwrite", steps=2)
    assert open_bundle((root / "out").url).weights == b"2 steps"


def test_a_set_with_other_settings_goes_only_once_the_new_one_is_complete(place, monkeypatch):
    simulate(out := place / "set")
    refused(place, lambda: simulate(out, "--seed", 1), "other settings.*--overwrite")
    before = contents(out / "samples.zarr")

    def failing(*_):
        raise InputError("no good")

    with monkeypatch.context() as patch:
        patch.setattr("tasks.simulate.stage.simulate_shard", failing)
        assert simulate(out, "--seed", 1, "--overwrite")
    assert contents(out / "samples.zarr") == before and open_simulated_set(out).samples == 60
    assert simulate(out, "--seed", 1, "--overwrite", samples=10) == 0
    assert open_simulated_set(out).samples == 10 and not (out / "samples.zarr/t2/c/1").files()
    assert (out / "samples.zarr/t2/c/0/0/0").read().startswith(b"seed 1")


def test_a_template_that_newly_fails_does_not_cost_the_finished_set(root):
    for label in "12":
        anat(root / "in", label, "T2w.nii").write(label.encode())
    simulate(out := root / "set", "--templates", root / "in")
    anat(root / "in", "2", "T2w.nii").write(BROKEN)
    refused(root, lambda: simulate(out, "--templates", root / "in"), "--overwrite")


def test_the_echoes_of_one_scan_never_share_a_result(root):
    for echo in "12":
        anat(root / "in", "1", f"acq-moled_echo-{echo}_T2w.nii").write(echo.encode())
    infer(root)
    assert sum(path.endswith("desc-recon_T2map.nii.gz") for path in (root / "out/sub-1").files()) == 2


def test_status_and_report_describe_all_of_out(place, capsys):
    two_subjects(place)
    add_scan(place / "in", "3", BROKEN)
    infer(place)
    assert infer(place, "--participant-label", 1) == 0
    assert statuses(place) == {"1": "reused", "2": "reused", "3": "failed"}
    assert all(f"sub-{label}_acq-moled" in (place / "out/report.html").read().decode() for label in "123")
    assert call("status", place / "out") == 1
    add_scan(place / "in", "3", b"mended")
    infer(place, "--participant-label", 3)
    capsys.readouterr()
    assert call("status", place / "out", "--json") == 0 and len(json.loads(capsys.readouterr().out)) == 3


def test_a_doubt_is_shown_everywhere_and_on_every_run(root, capsys):
    add_scan(root / "in", "1", ODD)
    for status in ("done", "reused"):
        assert infer(root) == 0
        (row,) = read_table(root / "out/status.tsv")
        sidecar = anat(root / "out", "1", "acq-moled_desc-recon_T2map.json").read_json()
        shown = capsys.readouterr().out, row["doubt"], sidecar["Doubts"][0], (root / "out/report.html").read().decode()
        assert row["status"] == status and all("looks odd" in each for each in shown)


def test_one_scan_under_two_subjects_is_a_doubt_of_both(root):
    two_subjects(root)
    infer(root)
    add_scan(root / "in", "3", b"a1")
    assert infer(root) == 0
    doubts = {row.subject: row.doubt for row in latest_rows(root / "out")}
    assert "sub-3" in doubts["1"] and "sub-1" in doubts["3"] and not doubts["2"]


def test_the_file_names_of_a_manifest_reach_nothing_in_out(root):
    names = {f"scans/Surname{number}_19500101.nii": each for number, each in enumerate([b"sound", ODD, BROKEN, None])}
    for name, content in names.items():
        if content:
            (root / name).write(content)
    lines = ["subject,moled", *(f"{number},{name}" for number, name in enumerate(names))]
    (root / "cohort.csv").write("\n".join(lines).encode())
    assert infer(root, cohort="cohort.csv") == 1
    assert statuses(root) == {"0": "done", "1": "done", "2": "failed", "3": "failed"}
    assert not any(b"Surname" in path.encode() + content for path, content in contents(root / "out").items())


def test_a_flag_at_its_default_overrides_the_run_file(root, monkeypatch):
    section = {"out": "out", "settle_minutes": 9, "require_gpu": True, "workers": 3}
    (root / "run.yaml").write_json(section | {"cohort": "in", "preprocess": {}})
    launched = []
    monkeypatch.setattr("flows.cli.launch", lambda config, _: launched.append(config))
    call("run", root / "run.yaml", "--settle-minutes", 0, "--no-require-gpu")
    assert (launched[0].settle_minutes, launched[0].require_gpu, launched[0].workers) == (0, False, 3)
    # A Ray job gets the configuration as a file.
    (root / "job.json").write(launched[0].model_dump_json(exclude_unset=True).encode())
    assert read_config((root / "job.json").url, launched[0].model_construct()) == launched[0]


def test_a_file_dated_in_the_future_does_not_wait_for_ever(root):
    two_subjects(root)
    os.utime(anat(root / "in", "1", "acq-moled_T2w.nii").url, (time.time() + 1e6,) * 2)
    infer(root, "--settle-minutes", 5)
    assert statuses(root) == {"1": "done", "2": "skipped"}
