import os
import time

import pytest

from infra.errors import InputError
from infra.executors import CRASHED, Failure
from infra.executors.on_dask import DaskExecutor, DaskOnRayExecutor, dask_client
from infra.executors.on_ray import RayExecutor
from infra.ray_cluster import ray_session


@pytest.fixture(scope="module")
def ray_cluster():
    with ray_session():
        yield


def misbehaving():
    def work(item):  # A closure travels by value, so workers need not import the tests.
        if item == "crash":
            os._exit(1)
        if item == "bad":
            raise InputError("bad input")
        time.sleep(600 if item == "hang" else 0)
        return item

    return work


def check_isolation(executor):
    results = dict(executor(misbehaving(), ["hang", "a", "crash", "bad", "b"]))
    assert "no result after" in results.pop(0).reason
    assert results == {1: "a", 2: CRASHED, 3: Failure("bad input"), 4: "b"}


def test_dask_loses_only_the_item_at_fault():
    with dask_client(None, 2) as client:
        check_isolation(DaskExecutor(client, 1, timeout=8))


def test_a_given_scheduler_is_used():
    with dask_client(None, 1) as own, dask_client(own.scheduler.address, 1) as client:
        ((_, process),) = DaskExecutor(client, 1, 60)(lambda _: os.getpid(), [None])
        assert [process] == list(own.run(os.getpid).values())


def test_ray_loses_only_the_item_at_fault(ray_cluster):
    check_isolation(RayExecutor(2, timeout=10))


def test_an_actor_serves_many_items(ray_cluster):
    assert len({process for _, process in RayExecutor(1, 60)(lambda _: os.getpid(), range(4))}) == 1


def test_dask_on_ray_loses_only_the_item_at_fault(ray_cluster):
    check_isolation(DaskOnRayExecutor(2, timeout=8))


def test_an_actor_with_two_items_overlaps_them(ray_cluster):
    def span(_):
        return time.time(), time.sleep(1) or time.time()

    starts, ends = zip(*dict(RayExecutor(1, 60, overlap=True)(span, range(2))).values(), strict=True)
    assert max(starts) < min(ends)
