"""Training on real Ray Train workers, with the toy method."""

import pytest
import torch
from ray import cloudpickle

from infra.environment import variables
from infra.errors import InputError
from infra.storage import locate
from tasks.runner.engines import Engines
from tasks.settings import RunOptions
from tasks.train.launch import launch
from tasks.trainer.loop import train
from tests.tasks import toy_training
from tests.tasks.toy_training import mortal, toy_job


@pytest.fixture(scope="module")
def on_ray():
    cloudpickle.register_pickle_by_value(toy_training)
    with variables({"RAY_ADDRESS": "local"}), Engines(RunOptions(workers=2)) as engines:
        yield engines
    cloudpickle.unregister_pickle_by_value(toy_training)


@pytest.fixture
def said(on_ray):
    on_ray.say = (messages := []).append
    return messages


def test_two_workers_resume_after_one_is_killed_and_end_as_if_undisturbed(tmp_path, on_ray, said, monkeypatch):
    shown = []
    result = launch(mortal(toy_job(locate(tmp_path / "a"), steps=40), tmp_path / "steps"), on_ray, shown.append)
    steps = [int(step) for step in (tmp_path / "steps").read_text().split()]
    assert steps[26] >= 24 and steps[-1] == 39 and len(said) == 1 and shown[-1] == 1
    assert result.summary.workers == 2 and result.summary.scores["error"] < 0.05
    assert result.weights != train(toy_job(locate(tmp_path / "c"), steps=40), torch.device("cpu"), 1).weights
    monkeypatch.delenv("RAY_ADDRESS")
    with Engines(RunOptions(workers=2)) as in_plain_processes:
        assert result.weights == launch(toy_job(locate(tmp_path / "b"), steps=40), in_plain_processes, id).weights


def test_a_run_of_two_workers_and_a_time_budget_that_diverges_fails_once_with_that_cause(tmp_path, on_ray, said):
    with pytest.raises(InputError, match=r"^the training diverged"):
        launch(toy_job(locate(tmp_path), minutes=0.01, learning_rate=1e20), on_ray, id)
    assert not said
