"""What a Ray cluster has free and usable, and how that is divided among workers."""

import math
import socket
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

from infra.errors import InputError
from infra.logs import LOG
from infra.ray_cluster import on_ray_cluster

Say = Callable[[str], None]
"""Tells the user something while a run goes on."""

INFERENCE_WORKERS_PER_GPU = 4
MOST_CORES_PER_TRAINING_GPU = 5
"""One core drives the GPU, and four load its batches."""
RELEASE_SECONDS = 3
"""Ray takes a moment to count the resources of the previous stage's workers as free again."""
_SMALLEST_SHARE = 0.001


@dataclass(frozen=True)
class Node:
    cpus: float
    gpus: int = 0


@dataclass(frozen=True)
class Allocation:
    """A number of workers, and the resources that each asks Ray for."""

    workers: int
    cpus: float
    gpus: float = 0.0

    @property
    def cores(self) -> int:
        """The number of threads that each worker may keep busy."""
        return max(1, int(self.cpus))


@dataclass(frozen=True)
class Resources:
    """The nodes that are up, and how many of their CPUs and GPUs no other job holds."""

    nodes: tuple[Node, ...]
    cpus: float
    gpus: int

    def on_cpus(self, workers: int | None, most_cores: float = math.inf, most_workers: float = math.inf) -> Allocation:
        """Give the workers, by default one for each free CPU, the largest equal share that lets all find a node."""
        count = int(min(workers or max(1, self.cpus), most_workers))
        limit = min(most_cores, max(1, self.cpus) / count)
        shares = {_rounded(min(limit, node.cpus / parts)) for node in self.nodes for parts in range(1, count + 1)}
        fitting = (
            share for share in shares if share and sum(int(node.cpus / share + 1e-9) for node in self.nodes) >= count
        )
        return Allocation(count, max(fitting, default=0.0))

    def on_gpus(self, workers: int, most_cores: float) -> Allocation:
        """Spread the workers over the free GPUs. Each takes its part of the CPUs that a GPU has on its own node."""
        per_gpu = math.ceil(workers / max(1, self.gpus))
        cpus_per_gpu = min(node.cpus / node.gpus for node in self.nodes if node.gpus)
        cpus = min(most_cores, cpus_per_gpu / per_gpu, max(1, self.cpus) / workers)
        return Allocation(workers, _rounded(cpus), _rounded(1 / per_gpu))

    @property
    def total_gpus(self) -> int:
        return sum(node.gpus for node in self.nodes)

    def without_gpus(self) -> "Resources":
        return replace(self, nodes=tuple(Node(node.cpus) for node in self.nodes), gpus=0)


def _rounded(share: float) -> float:
    """Round a share down to what Ray accepts: a whole number above one, and a few decimals below."""
    return float(int(share)) if share >= 1 else int(share / _SMALLEST_SHARE + 1e-9) / round(1 / _SMALLEST_SHARE)


def cuda_problem() -> str | None:
    """Say why torch cannot compute on this process's GPU, or return None if it can.

    Ray counts every GPU that it finds, also with an old driver, a CPU build of torch, or on a Mac.
    """
    import torch

    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} on {socket.gethostname()} is built without CUDA; install a CUDA build"
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.nn.functional.conv2d(*torch.ones(2, 1, 1, 3, 3, device="cuda")).item()
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[0]
        return f"CUDA {torch.version.cuda} does not work on {socket.gethostname()} ({cause}); check the NVIDIA driver"
    return None


def require_cuda() -> None:
    """Refuse to go on in a worker that was given a GPU and cannot use it. The nodes of a cluster may differ."""
    if problem := cuda_problem():
        raise InputError(problem)


@cache
def _cuda_problem_of_cluster(job: str) -> str | None:
    """Try one GPU of the cluster, once for each Ray job."""
    import ray

    return ray.get(ray.remote(num_cpus=0, num_gpus=_SMALLEST_SHARE)(cuda_problem).remote())


def _this_job() -> str:
    import ray

    context = ray.get_runtime_context()
    return f"{context.get_node_id()}/{context.get_job_id()}"


def _gpu_problem(resources: Resources, say: Say) -> str | None:
    if not resources.gpus:
        say("waiting for a GPU: other jobs hold all that this Ray cluster has")
    return _cuda_problem_of_cluster(_this_job())


def _nodes() -> tuple[Node, ...]:
    import ray

    alive = (node["Resources"] for node in ray.nodes() if node["Alive"])
    return tuple(Node(each.get("CPU", 0.0), int(each.get("GPU", 0))) for each in alive)


def free_resources() -> Resources:
    """Return what no other job holds. GPUs are counted whether or not they work."""
    import ray

    nodes = _nodes()
    whole = Resources(nodes, sum(node.cpus for node in nodes), sum(node.gpus for node in nodes))
    if not on_ray_cluster():
        return whole
    deadline = time.monotonic() + RELEASE_SECONDS
    while True:
        available = ray.available_resources()
        free = replace(whole, cpus=available.get("CPU", 0.0), gpus=int(available.get("GPU", 0)))
        if free == whole or time.monotonic() > deadline:
            return free
        time.sleep(0.1)


def usable_resources(say: Say = LOG.warning) -> Resources:
    """Return what no other job holds, without the GPUs if torch cannot use them."""
    resources = free_resources()
    if resources.total_gpus and (problem := _gpu_problem(resources, say)):
        say(f"using the CPUs, though Ray found a GPU: {problem}")
        return resources.without_gpus()
    return resources


def require_resources(gpu: bool, say: Say = LOG.warning) -> None:
    """Refuse a cluster without a CPU, or without a working GPU if one is asked for. Ray would wait without end."""
    nodes = _nodes()
    if not any(node.cpus for node in nodes):
        raise InputError("this run needs a CPU, and no node of the Ray cluster offers one")
    if gpu and not any(node.gpus for node in nodes):
        raise InputError("this run needs a GPU (--require-gpu), and Ray has found none")
    if gpu and (problem := _gpu_problem(free_resources(), say)):
        raise InputError(f"this run needs a GPU (--require-gpu), but {problem}")
