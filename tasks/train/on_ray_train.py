"""Running the training loop on the workers of Ray Train."""

import pickle
import tempfile
import uuid
from dataclasses import dataclass
from typing import Any

import ray.train
import ray.train.torch
import torch
from ray import cloudpickle
from ray.exceptions import RayError
from ray.train.backend import Backend
from ray.train.collective import broadcast_from_rank_zero

from infra.environment import own_signals, variables
from infra.errors import InputError
from infra.executors import Failure, failure_from
from infra.executors.ray_errors import failure_from_ray
from infra.logs import LOG
from infra.ray_cluster import on_ray_cluster
from infra.ray_resources import MOST_CORES_PER_TRAINING_GPU, Allocation, Resources, Say, require_cuda, usable_resources
from tasks.train.rendezvous import join_through_file
from tasks.trainer.loop import Job, run_worker

_PROMPT_HEALTH_CHECKS = {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5"}


class _NoProcessGroup(Backend):
    share_cuda_visible_devices = True


@dataclass
class _WorkersJoinThemselves(ray.train.torch.TorchConfig):
    """Tells Ray Train to leave torch's process group to `join_through_file`."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _NoProcessGroup


def allocate_trainers(resources: Resources, workers: int | None) -> Allocation:
    """Give each worker a GPU and cores for its loaders, or without GPUs an equal share of the CPUs."""
    if not resources.total_gpus:
        return resources.on_cpus(workers)
    count = workers or max(1, resources.gpus)
    if count > resources.total_gpus:
        raise InputError(f"{count} training workers need a GPU each, and there are {resources.total_gpus}")
    return Allocation(count, resources.on_gpus(min(count, max(1, resources.gpus)), MOST_CORES_PER_TRAINING_GPU).cpus, 1)


def reserve_trainers(workers: int | None, say: Say) -> Allocation:
    """Size the workers by what the cluster has free, and tell the user if they will have to wait for it."""
    resources = usable_resources(say)
    allocation = allocate_trainers(resources, workers)
    if allocation.gpus * allocation.workers > resources.gpus or allocation.cpus * allocation.workers > resources.cpus:
        say(f"waiting for other jobs to leave room on the Ray cluster for {allocation.workers} training workers")
    return allocation


def _work(config: dict[str, Any]) -> None:
    """Run one worker. The job arrives pickled, so that a module that is missing here is reported as such."""
    allocation: Allocation = config["allocation"]
    if allocation.gpus:
        require_cuda()
    device = ray.train.torch.get_device() if allocation.gpus else torch.device("cpu")
    if config["meeting_folder"] and allocation.workers > 1:
        # The name is new each time, since restarted workers must not meet what the earlier ones wrote.
        path = f"{config['meeting_folder']}/{broadcast_from_rank_zero(uuid.uuid4().hex)}"
        join_through_file(path, ray.train.get_context().get_world_rank(), allocation.workers, device)
    run_worker(pickle.loads(config["job"]), device, allocation.cores)


def _cause(error: BaseException) -> Failure:
    """Find the first cause in an error of Ray Train. When one worker fails, the others lose their connection."""
    if isinstance(error, ray.train.WorkerGroupError) and error.worker_failures:
        causes = [_cause(each) for each in error.worker_failures.values()]
        return min(causes, key=lambda cause: (cause.retry, "connection" in cause.reason.lower()))
    for wrapped in ("controller_failure", "health_check_failure"):
        if inner := getattr(error, wrapped, None):
            return _cause(inner)
    return failure_from_ray(error) if isinstance(error, RayError) else failure_from(error)


def attempt_on_ray(job: Job, allocation: Allocation) -> Failure | None:
    """Run the workers once, from the checkpoint if there is one."""
    with own_signals(), tempfile.TemporaryDirectory() as folder, variables(_PROMPT_HEALTH_CHECKS):
        meeting_folder = None if on_ray_cluster() else folder
        config = {"job": cloudpickle.dumps(job), "allocation": allocation, "meeting_folder": meeting_folder}
        scaling = ray.train.ScalingConfig(
            num_workers=allocation.workers, use_gpu=bool(allocation.gpus), resources_per_worker={"CPU": allocation.cpus}
        )
        trainer = ray.train.torch.TorchTrainer(
            _work,
            train_loop_config=config,
            torch_config=_WorkersJoinThemselves() if meeting_folder else None,
            scaling_config=scaling,
            run_config=ray.train.RunConfig(name=uuid.uuid4().hex, storage_path=folder),
        )
        try:
            trainer.fit()
        except SystemExit:  # Ray Train answers Ctrl-C by exiting with success.
            raise KeyboardInterrupt from None
        except (ray.train.TrainingFailedError, RayError) as error:
            LOG.warning("%s", error)
            return _cause(error)
    return None
