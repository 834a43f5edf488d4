"""Training on real Ray Train workers, with the toy method."""

import os
import signal
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from ray import cloudpickle

from infra.errors import InputError
from infra.ray_cluster import ray_session
from infra.storage import locate
from tasks.train.launch import launch
from tasks.trainer import loop
from tests.tasks import toy_training
from tests.tasks.toy_training import ToyTask, toy_job


@pytest.fixture(scope="module", autouse=True)
def ray_cluster():
    cloudpickle.register_pickle_by_value(toy_training)
    with ray_session():
        yield
    cloudpickle.unregister_pickle_by_value(toy_training)


def mortal(job, marker):
    """Return the job with a second worker that is killed once, at step 25, and a checkpoint at each step."""

    @dataclass(frozen=True)
    class MortalTask(ToyTask):
        def phases(self, model, share):
            loop.CHECKPOINT_SECONDS = 0
            (phase,) = ToyTask.phases(self, model, share)

            def batches(step, rng):
                if share.rank == 1:
                    with open(marker, "a") as steps:
                        print(step, file=steps)
                    if step == 25 and len(Path(marker).read_text().split()) == 26:
                        os.kill(os.getpid(), signal.SIGKILL)
                return phase.batches(step, rng)

            return [replace(phase, batches=batches)]

    return replace(job, task=MortalTask(job.task.settings))


def test_two_workers_resume_after_one_is_killed_and_end_as_if_undisturbed(tmp_path):
    said, shown = [], []
    result = launch(mortal(toy_job(locate(tmp_path / "a"), steps=40), tmp_path / "steps"), 2, shown.append, said.append)
    steps = [int(step) for step in (tmp_path / "steps").read_text().split()]
    assert steps[26] >= 24 and steps[-1] == 39 and len(said) == 1 and shown[-1] == 1
    assert result.summary.workers == 2 and result.summary.scores["error"] < 0.05
    assert result.weights == launch(toy_job(locate(tmp_path / "b"), steps=40), 2, shown.append).weights
    assert result.weights != loop.train(toy_job(locate(tmp_path / "c"), steps=40), torch.device("cpu"), 1).weights


def test_a_run_of_two_workers_and_a_time_budget_that_diverges_fails_once_with_that_cause(tmp_path):
    said = []
    with pytest.raises(InputError, match=r"^the training diverged"):
        launch(toy_job(locate(tmp_path), minutes=0.01, learning_rate=1e20), 2, id, said.append)
    assert not said
