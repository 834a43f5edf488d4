"""Each of these ends, by itself or after one rerun, with the outputs of an undisturbed run."""

import os
import signal
import subprocess
import time

import psutil
import pytest

from infra.storage import locate
from tests.operations.conftest import ON_CLUSTERS, SIGNS, Study
from tests.servers import WEED, eventually

WORKERS = {
    "preprocess": "spawn_main",
    "train": "ray::RayTrainWorker",
    "simulate": "ray::_Worker",
    "infer": "ray::_Worker",
}


@pytest.mark.parametrize("on_clusters", [False, True])
def test_a_killed_worker_in_each_stage(study, undisturbed, on_clusters):
    process = study.start(**ON_CLUSTERS if on_clusters else {})
    for stage, title in (WORKERS if on_clusters else dict.fromkeys(SIGNS, "on_processes")).items():
        study.reach(stage, process)

        def worker(title=title):
            return next(
                each for each in psutil.Process(process.pid).children(True) if title in " ".join(each.cmdline())
            )

        eventually(worker, 60).kill()
    assert process.wait(900) == 0, study.output
    study.assert_results(undisturbed)


@pytest.mark.parametrize("on_clusters", [False, True])
@pytest.mark.parametrize("how", ["kill", "ctrl-c"])
def test_a_stopped_driver_in_each_stage(study, undisturbed, how, on_clusters):
    for stage in WORKERS:
        study.reach(stage, process := study.start(**ON_CLUSTERS if on_clusters else {}))
        process.kill() if how == "kill" else os.killpg(process.pid, signal.SIGINT)
        assert process.wait(120) == (-9 if how == "kill" else 130), study.output
    assert study.start().wait(900) == 0, study.output
    study.assert_results(undisturbed)


def test_a_killed_node_in_each_stage(study, undisturbed, ray_nodes):
    cluster = ray_nodes()
    process = study.start(RAY_ADDRESS=cluster.address)
    for stage in WORKERS:
        study.reach(stage, process)
        cluster.remove_node(cluster.second, allow_graceful=False)
        cluster.second = cluster.add_node(**cluster.resources)
    study.finish(process, RAY_ADDRESS=cluster.address)
    study.assert_results(undisturbed)


@pytest.mark.skipif(not WEED, reason="moto forgets its objects; install SeaweedFS")
def test_s3_gone_for_30_seconds_with_two_runs_into_one_out(s3_server, bucket, tmp_path, undisturbed):
    study = Study(bucket, tmp_path)
    study.reach("preprocess", first := study.start())
    second = study.start()
    study.reach("simulate", first)
    s3_server.stop()
    time.sleep(30)
    s3_server.start()
    assert 0 in (first.wait(900), second.wait(900)) and "waiting for another run" in study.output, study.output
    study.assert_results(undisturbed)


def test_a_full_disk_and_then_two_runs_at_once(study, undisturbed, tmp_path):
    (disk := tmp_path / "small").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk]).returncode:
        pytest.skip("needs the right to mount a small disk")
    try:
        study.out = locate(disk / "out")
        assert study.start().wait(900) in (1, 2) and "No space left" in study.output and "Traceback" not in study.output
        subprocess.run(["mount", "-o", "remount,size=400m", disk], check=True)
        assert [process.wait(900) for process in (study.start(), study.start())] == [0, 0], study.output
        study.assert_results(undisturbed)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
