import os
import sys
import threading
import time
import types

import pytest
import ray

from infra.environment import variables
from infra.errors import InputError
from infra.executors import CRASHED, Failure, on_ray
from infra.executors.on_dask import DaskExecutor, DaskOnRayExecutor, dask_client
from infra.executors.on_ray import RayExecutor
from infra.executors.ray_errors import failure_from_ray
from infra.ray_cluster import ray_session


@pytest.fixture(scope="module")
def long_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("scratch_of_a_slurm_job_" * 3)


@pytest.fixture(scope="module")
def ray_cluster(long_folder):
    """It starts under a temporary folder whose path no Unix socket could hold."""
    with variables({"TMPDIR": str(long_folder)}), ray_session():
        yield


@pytest.fixture(scope="module")
def client():
    with dask_client(None, 2) as client:
        yield client


@pytest.fixture
def unknown_to_workers(monkeypatch):
    """An item whose class lies in a module that only this process has."""
    module = types.ModuleType("only_on_the_driver")
    module.Item = type("Item", (), {"__module__": module.__name__})
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module.Item()


def misbehaving():
    def work(item):  # A closure travels by value, so workers need not import the tests.
        if item == "crash":
            os._exit(1)
        if item == "bad":
            raise InputError("bad input")
        time.sleep(600 if item == "hang" else 0)
        return item

    return work


def check_isolation(executor, unknown_to_workers):
    results = dict(executor(misbehaving(), ["hang", "a", "crash", "bad", "b", unknown_to_workers]))
    assert "no result after" in results.pop(0).reason
    missing = results.pop(5).reason
    assert "No module named 'only_on_the_driver'" in missing and "every node" in missing and "memory" not in missing
    assert results == {1: "a", 2: CRASHED, 3: Failure("bad input"), 4: "b"}


def test_dask_loses_only_the_item_at_fault(client, unknown_to_workers):
    check_isolation(DaskExecutor(client, 1, timeout=5), unknown_to_workers)


def test_a_given_scheduler_is_used_and_time_in_its_queue_does_not_count(client):
    client.wait_for_workers(2)
    with dask_client(client.scheduler.address, 1) as second:
        others = [client.submit(time.sleep, 4, workers=[worker], pure=False) for worker in client.nthreads()]
        time.sleep(0.5)
        ((_, process),) = DaskExecutor(second, 1, timeout=2)(lambda _: os.getpid(), [None])
        assert process in client.run(os.getpid).values() and client.gather(others) == [None, None]


def test_ray_starts_under_a_long_temporary_folder_and_keeps_its_files_there(ray_cluster, long_folder):
    assert list(long_folder.glob("ray/session_*/logs"))


def test_ray_loses_only_the_item_at_fault(ray_cluster, unknown_to_workers):
    check_isolation(RayExecutor(2, timeout=5), unknown_to_workers)


def test_dask_on_ray_loses_only_the_item_at_fault(ray_cluster, unknown_to_workers):
    check_isolation(DaskOnRayExecutor(2, timeout=8), unknown_to_workers)


def test_a_worker_that_cannot_start_says_why(ray_cluster):
    @ray.remote
    class Broken:
        def __init__(self):
            import a_package_that_this_node_lacks  # noqa: F401

        def work(self):
            pass

    with pytest.raises(ray.exceptions.RayError) as raised:
        ray.get(Broken.remote().work.remote())
    assert "No module named 'a_package_that_this_node_lacks'" in failure_from_ray(raised.value).reason


def test_waiting_for_another_job_is_said_and_does_not_count_against_an_item(ray_cluster, monkeypatch):
    monkeypatch.setattr(on_ray, "PATIENCE_SECONDS", 0.5)
    other_job, said = ray.util.placement_group([{"CPU": ray.cluster_resources()["CPU"]}]), []
    assert other_job.wait(60)
    threading.Timer(4, ray.util.remove_placement_group, [other_job]).start()
    assert dict(RayExecutor(1, timeout=2, say=said.append)(abs, [-1])) == {0: 1}
    assert ["other jobs" in message for message in said] == [True]


def test_one_actor_runs_its_first_item_alone_and_overlaps_the_others(ray_cluster):
    def span(_):
        return os.getpid(), time.time(), time.sleep(0.7) or time.time()

    results = dict(RayExecutor(1, 60, overlap=True)(span, range(3)))
    processes, starts, ends = zip(*(results[index] for index in range(3)), strict=True)
    assert len(set(processes)) == 1 and ends[0] <= min(starts[1:]) and max(starts[1:]) < min(ends[1:])
