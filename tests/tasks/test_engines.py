"""Small jobs run in plain processes, which must be as safe as a cluster's workers."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from infra.errors import InputError
from infra.executors import CRASHED, Failure
from infra.storage import locate
from tasks.runner.engines import MOST_ITEMS_WITHOUT_CLUSTER, Engines
from tasks.settings import RunOptions
from tasks.train.launch import launch
from tests.servers import REPOSITORY, eventually
from tests.tasks.toy_training import mortal, toy_job


class ClusterStartedError(Exception):
    pass


@pytest.fixture(autouse=True)
def no_clusters(monkeypatch):
    def refuse(*_):
        raise ClusterStartedError

    monkeypatch.setattr("tasks.runner.engines.ray_session", refuse)
    monkeypatch.setattr(Engines, "_on_dask", refuse)


def results(engines, function, items, engine="ray"):
    return [result for _, result in sorted(engines.executor(engine, len(items), False)(function, items))]


def test_a_crash_or_a_hang_costs_only_its_item_and_is_told_by_its_cause():
    def work(item):
        if isinstance(item, signal.Signals):
            os.kill(os.getpid(), item)
        if item == "bad":
            raise InputError("bad input")
        time.sleep(600 if item == "hang" else 0)
        return item

    with Engines(RunOptions(workers=2, item_minutes=0.05)) as engines:
        hung, *others = results(engines, work, ["hang", "a", signal.SIGKILL, signal.SIGSEGV, "bad", "b"])
    assert "no result after 0.05 minutes" in hung.reason and " in work" in others[2].details
    assert "Segmentation fault" in others[2].reason and others.pop(2).retry
    assert others == ["a", CRASHED, Failure("bad input"), "b"]


def test_workers_keep_their_function_serve_later_stages_and_end_with_the_run():
    def counting(calls):
        return lambda item: calls.append(item) or (os.getpid(), len(calls))

    with Engines(RunOptions(workers=1)) as engines:
        found = results(engines, counting([]), "abc", "dask") + results(engines, counting([]), "d", "ray-gpu")
    (process,) = {process for process, _ in found}
    assert [count for _, count in found] == [1, 2, 3, 1] and not psutil.pid_exists(process)


@pytest.mark.parametrize(("engine", "items", "threads"), [("dask", 1, 1), ("ray-gpu", 1, 4), ("ray-gpu", 8, 2)])
def test_only_inference_spreads_over_spare_cores(engine, items, threads, monkeypatch):
    monkeypatch.setattr("tasks.runner.engines.cores", lambda: 8)
    with Engines(RunOptions()) as engines:
        assert set(results(engines, os.getenv, ["OMP_NUM_THREADS"] * items, engine)) == {str(threads)}


@pytest.mark.parametrize(
    ("engine", "items", "options", "address"),
    [
        ("ray", MOST_ITEMS_WITHOUT_CLUSTER + 1, {}, ""),
        ("dask", MOST_ITEMS_WITHOUT_CLUSTER + 1, {}, ""),
        ("ray-train", 1, {}, ""),
        ("ray-gpu", 1, {"require_gpu": True}, ""),
        ("dask", 1, {"dask_scheduler": "tcp://127.0.0.1:1"}, ""),
        ("ray", 1, {}, "local"),
    ],
)
def test_large_jobs_and_named_clusters_are_not_skipped(engine, items, options, address, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", address)
    with Engines(RunOptions(**options)) as engines, pytest.raises(ClusterStartedError):
        engines.executor(engine, items, False)


def test_an_unguarded_script_runs_once_and_its_worker_ends_when_it_is_killed(tmp_path):
    (tmp_path / "script.py").write_text("""
import os, pathlib, time
from infra.executors.on_processes import LocalProcesses
print("started", flush=True)
os.chdir("study")
list(LocalProcesses().run(lambda _: (pathlib.Path("worker").write_text(str(os.getpid())), time.sleep(600)), [0], 1, 1))
""")
    (tmp_path / "study").mkdir()
    (tmp_path / "study/infra.py").write_text("raise SystemExit")
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(REPOSITORY)}, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "script.py"], **options) as driver:
        try:
            worker = psutil.Process(eventually(lambda: int((tmp_path / "study/worker").read_text()), 20))
        finally:
            driver.kill()
        assert driver.stdout.read() == b"started\n"
    eventually(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE, 5)


def test_a_brief_training_resumes_in_plain_processes_after_one_is_killed(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    said = []
    with Engines(RunOptions(workers=2), said.append) as engines:
        result = launch(mortal(toy_job(locate(tmp_path / "a"), steps=40), tmp_path / "steps"), engines, id)
        with pytest.raises(ClusterStartedError):
            launch(toy_job(locate(tmp_path / "b")), engines, id)
    steps = [int(step) for step in Path(tmp_path / "steps").read_text().split()]
    assert steps[26] >= 24 and steps[-1] == 39 and len(said) == 1
    assert result.summary.workers == 2 and result.summary.scores["error"] < 0.05
