"""Running the loop on Ray Train."""

import tempfile
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from typing import Any

import ray.train
import ray.train.torch

from infra.environment import own_signals, variables
from infra.errors import InputError, StorageError, reason
from infra.logs import LOG
from infra.ray_cluster import cluster_size, node_cpus, on_ray_cluster, rounded_share
from tasks.train.rendezvous import ThroughFile
from tasks.trainer.loop import PROGRESS, Job, run_worker
from tasks.trainer.result import TrainingResult, is_finished, read_result

RESTARTS = 2
_PROMPT = {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5"}


def _worker(config: dict[str, Any]) -> None:
    job = config["job"]
    try:
        run_worker(job, ray.train.torch.get_device(), config["threads"])
    except Exception as error:
        # Ray wraps a worker's error in pages of traceback, so the cause travels through the work area.
        (job.scratch / "error.json").write_json(reason(error))
        raise


def _scaling(workers: int | None) -> ray.train.ScalingConfig:
    cpus, gpus = cluster_size()
    count = workers or gpus or max(1, int(cpus))
    if 0 < gpus < count:
        raise InputError(f"{count} training workers need a GPU each, and there are {gpus}")
    share = rounded_share(min(cpus, node_cpus()) / count if gpus else min(cpus / count, node_cpus()))
    return ray.train.ScalingConfig(num_workers=count, use_gpu=bool(gpus), resources_per_worker={"CPU": share})


def launch(job: Job, workers: int | None, show: Callable[[float], None]) -> TrainingResult:
    if is_finished(job.scratch):
        return read_result(job.scratch)
    scaling, scratch = _scaling(workers), job.scratch
    (scratch / "error.json").delete()
    finished = threading.Event()
    with (
        own_signals(),
        tempfile.TemporaryDirectory() as state,
        variables(_PROMPT),
    ):

        def follow() -> None:
            while not finished.wait(2):
                with suppress(InputError, StorageError):
                    show((scratch / PROGRESS).read_json())

        threading.Thread(target=copy_context().run, args=[follow], daemon=True).start()
        restarts = ray.train.FailureConfig(max_failures=RESTARTS)
        trainer = ray.train.torch.TorchTrainer(
            _worker,
            train_loop_config={"job": job, "threads": max(1, int(scaling.resources_per_worker["CPU"]))},
            torch_config=None if on_ray_cluster() else ThroughFile("nccl" if scaling.use_gpu else "gloo", folder=state),
            scaling_config=scaling,
            run_config=ray.train.RunConfig(name=uuid.uuid4().hex, storage_path=state, failure_config=restarts),
        )
        try:
            trainer.fit()
        except SystemExit:  # Ray Train answers Ctrl-C by exiting with success.
            raise KeyboardInterrupt from None
        except ray.train.TrainingFailedError as failure:
            LOG.warning("%s", failure)
            error = scratch / "error.json"
            cause = error.read_json() if error.identity() else "its workers kept dying, perhaps out of memory"
            raise InputError(f"training failed: {cause}") from None
        finally:
            finished.set()
        show(1)
    return read_result(scratch)
