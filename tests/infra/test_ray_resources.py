"""GPUs are stand-ins here: what Ray reports is replaced, and torch is whichever build is installed."""

import pickle

import pytest
import ray
import torch

from infra import ray_resources
from infra.errors import InputError
from infra.executors.on_ray import _Worker, allocate
from infra.ray_resources import Allocation, Node, Resources, cuda_problem, require_resources, usable_resources
from tasks.train.on_ray_train import allocate_trainers
from tasks.trainer.feeding import loader_count


def idle(*nodes):
    return Resources(nodes, sum(node.cpus for node in nodes), sum(node.gpus for node in nodes))


EIGHT_NODES = idle(Node(0), *[Node(8, 1)] * 8)


@pytest.mark.parametrize(
    ("resources", "workers", "expected"),
    [
        (EIGHT_NODES, None, Allocation(8, 5, 1)),
        (idle(Node(2), Node(24, 8)), None, Allocation(8, 3, 1)),
        (Resources((Node(64, 8),), cpus=24, gpus=3), None, Allocation(3, 5, 1)),
        (Resources((Node(64, 8),), cpus=24, gpus=3), 4, Allocation(4, 5, 1)),
        (idle(Node(2)), None, Allocation(2, 1)),
        (idle(Node(2)), 1, Allocation(1, 2)),
        (idle(Node(2)), 3, Allocation(3, 0.666)),
        (idle(Node(3), Node(3)), 3, Allocation(3, 1)),  # Two cores each would leave the third without a node.
        (idle(Node(1), Node(1)), 3, Allocation(3, 0.5)),
        (Resources((Node(16),), cpus=4.5, gpus=0), None, Allocation(4, 1)),
    ],
)
def test_training_is_sized_by_each_node_and_by_what_is_free(resources, workers, expected):
    assert allocate_trainers(resources, workers) == expected


def test_nodes_with_one_gpu_each_have_loaders_and_more_workers_than_gpus_are_refused():
    assert loader_count(torch.device("cuda"), allocate_trainers(EIGHT_NODES, None).cores) == 4
    with pytest.raises(InputError, match="there are 8"):
        allocate_trainers(EIGHT_NODES, 9)


def test_folds_have_a_gpu_each_and_inference_shares_one_four_ways():
    assert allocate(EIGHT_NODES, "training", None, 100) == Allocation(8, 5, 1)
    assert allocate(EIGHT_NODES, "inference", None, 100) == Allocation(32, 1, 0.25)
    assert allocate(EIGHT_NODES, "inference", None, 3) == Allocation(3, 1, 1)
    assert allocate(EIGHT_NODES, "cpu", None, 100) == Allocation(64, 1)
    assert allocate(idle(Node(16)), "inference", None, 2) == Allocation(2, 4)


@pytest.fixture
def cluster(monkeypatch):
    """A node with 16 CPUs and two GPUs, of which another job holds half."""
    monkeypatch.setenv("RAY_ADDRESS", "stand-in")
    monkeypatch.setattr(ray_resources, "RELEASE_SECONDS", 0)
    monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": {"CPU": 16, "GPU": 2}}])
    monkeypatch.setattr(ray, "available_resources", lambda: {"CPU": 8, "GPU": 1})
    monkeypatch.setattr(ray_resources, "_cuda_problem_of_cluster", lambda _: ray_resources.cuda_problem())
    monkeypatch.setattr(ray_resources, "_this_job", lambda: "job")


def test_gpus_that_other_jobs_hold_are_not_counted_and_waiting_for_one_is_said(cluster, monkeypatch):
    monkeypatch.setattr(ray_resources, "cuda_problem", lambda: None)
    said = []
    assert usable_resources(said.append) == Resources((Node(16, 2),), 8, 1) and not said
    monkeypatch.setattr(ray, "available_resources", dict)
    assert allocate_trainers(usable_resources(said.append), None).gpus == 1 and "waiting for a GPU" in said[0]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without working CUDA")
def test_a_gpu_that_torch_cannot_use_fails_require_gpu_and_is_otherwise_left_out(cluster):
    with pytest.raises(InputError, match=r"--require-gpu.*CUDA"):
        require_resources(gpu=True)
    said = []
    assert allocate_trainers(usable_resources(said.append), None) == Allocation(8, 1) and "using the CPUs" in said[0]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without working CUDA")
def test_a_worker_whose_own_gpu_does_not_work_fails_its_item():
    """The nodes of a cluster may differ, so the one GPU that a run tries first vouches for no other."""
    worker = _Worker.__ray_actor_class__(pickle.dumps(abs), Allocation(1, 1, gpus=1))
    failure = worker.run(pickle.dumps(-1))
    assert "CUDA" in failure.reason and not failure.retry


def test_an_old_driver_is_named_as_the_cause(monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020).\nPlease update")

    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch, "ones", refuse)
    assert "driver on your system is too old (found version 12020)" in cuda_problem()
