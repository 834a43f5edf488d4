from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboardX.proto.event_pb2 import Event

from infra.errors import InputError
from infra.storage import locate
from models.training.trainer import Trainer
from tasks.trainer import feeding, loop
from tasks.trainer.checkpoint import read_checkpoint, to_safetensors
from tasks.trainer.feeding import loader_count, training_batches
from tasks.trainer.phase import Phase
from tasks.trainer.result import is_finished
from tasks.trainer.scratch import CHECKPOINT, EVENTS, SCRATCH_FILES, TABLE
from tasks.trainer.stream import Share
from tests.tasks.toy_training import build_model, draw, label, toy_job

CPU = torch.device("cpu")


@pytest.fixture
def root(tmp_path):
    return locate(tmp_path)


@pytest.fixture
def steps(monkeypatch):
    """Records each step's loss. `after[n]` is called with the model after the n-th step."""

    class Steps(list):
        after = {}

    taken, step = Steps(), Trainer.step

    def recorded(trainer, *arguments):
        taken.append(step(trainer, *arguments))
        taken.after.get(len(taken), id)(trainer.objective.model)
        return taken[-1]

    monkeypatch.setattr(Trainer, "step", recorded)
    return taken


def train(scratch, **options):
    return loop.train(toy_job(scratch, **options), CPU, 1)


def shifting(amount):
    return lambda model: model.last.bias.data.add_(amount)


def interrupt(model):
    raise KeyboardInterrupt


def test_a_sound_run_fits_without_a_doubt_and_is_not_trained_again(root, steps):
    result = train(root, steps=60)
    summary = result.summary
    assert (summary.steps, summary.workers, summary.doubts) == (60, 1, []) and summary.scores["error"] < 0.01
    # An output of zero leaves the variance of y, which is 3² + 2², and a perfect fit that of the noise.
    assert summary.starting_loss == pytest.approx(13, rel=0.3) and summary.kept_loss == pytest.approx(0.01, rel=0.5)
    assert train(root, steps=60) == result and len(steps) == 60 and root.files().keys() <= set(SCRATCH_FILES)


def test_budgets_in_epochs_and_minutes(root):
    assert train(root / "epochs", epochs=1.5, batch=4).summary.steps == 30
    assert 0.3 <= train(root / "minutes", minutes=0.005).summary.seconds < 5


@pytest.mark.parametrize("stop_at", [3, 6, 9])
def test_an_interrupted_run_resumes_to_the_same_weights(root, steps, monkeypatch, stop_at):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    steps.after[stop_at] = interrupt
    with pytest.raises(KeyboardInterrupt):
        train(root / "broken", steps=10, pretrains=True)
    assert not is_finished(root / "broken")
    resumed = train(root / "broken", steps=10, pretrains=True)
    assert len(steps) == 11
    whole = train(root / "whole", steps=10, pretrains=True)
    assert resumed.weights == whole.weights and [point.step for point in resumed.history] == list(range(1, 11))
    assert train(root / "other", steps=10, pretrains=True, seed=1).weights != whole.weights


def test_a_checkpoint_of_release_0_1_resumes(root, steps):
    """That release wrote it at step 30 of 60, with a best loss that it had measured on other batches."""
    (root / CHECKPOINT).write((Path(__file__).parent / "fixtures/checkpoint-0.1.safetensors").read_bytes())
    result = train(root, steps=60)
    assert len(steps) == 30 and steps[0] < 1 and [point.step for point in result.history] == list(range(1, 61))
    assert result.summary.kept_step > 30 and result.summary.scores["error"] < 0.01


def test_the_best_weights_are_kept_across_a_resume(root, steps, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    steps.after.update({37: shifting(4), 39: interrupt})
    with pytest.raises(KeyboardInterrupt):
        train(root, steps=40)
    result = train(root, steps=40)
    best = min((point for point in result.history if point.validation_loss), key=lambda point: point.validation_loss)
    assert (result.summary.kept_step, result.summary.kept_loss) == (best.step, best.validation_loss)
    assert 0 < best.step < 37 and result.summary.scores["error"] < 0.5


@pytest.mark.parametrize("validates", [True, False])
def test_a_run_that_ends_below_its_starting_weights_keeps_those(root, steps, validates):
    start = train(root / "first", steps=60).weights
    steps.after[61] = shifting(0.2)
    result = train(root / "tuned", start=start, steps=3, learning_rate=1e-6, validates=validates)
    assert result.weights == start and result.summary.kept_step == 0
    assert ["started from" in doubt for doubt in result.summary.doubts] == [True]


@pytest.mark.parametrize("validates", [True, False])
def test_a_run_that_diverges_fails(root, validates):
    start = train(root / "first", steps=60).weights
    with pytest.raises(InputError, match=r"diverged: its loss rose from 0.0\d* to .*--learning-rate than 30"):
        train(root / "tuned", start=start, steps=5, learning_rate=30, validates=validates)
    assert not is_finished(root / "tuned")


def test_a_loss_that_is_no_number_stops_the_run_and_spares_the_checkpoint(root, steps, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    steps.after[5] = shifting(float("nan"))
    with pytest.raises(InputError, match="diverged"):
        train(root, steps=10_000)
    assert len(steps) == 5 and all(each.isfinite().all() for each in read_checkpoint(root).model.values())


def test_a_run_too_short_to_beat_its_baseline_has_a_doubt(root):
    summary = train(root, steps=2).summary
    assert summary.kept_step == 2 and ["no better than a guess" in doubt for doubt in summary.doubts] == [True]


def test_starting_weights_that_cannot_be_used_are_named_as_the_cause(root):
    state = build_model().state_dict()
    with pytest.raises(InputError, match="before any training"):
        train(root, start=to_safetensors(state | {"last.bias": torch.tensor([float("inf")])}), steps=2)
    with pytest.raises(InputError, match="other inputs"):
        train(root, start=to_safetensors(state | {"first.weight": torch.zeros(8, 3)}), steps=2)


def test_the_curves_reach_the_table_and_tensorboard(root, steps):
    files = train(root, steps=10).files()
    records, events = files[EVENTS], []
    while records:  # Each is a length, its checksum, an event, and its checksum.
        length = int.from_bytes(records[:8], "little")
        events.append(Event.FromString(records[12 : 12 + length]))
        records = records[16 + length :]
    losses = [value.simple_value for event in events for value in event.summary.value if value.tag == "fit/loss"]
    rows = [line.split("\t") for line in files[TABLE].decode().splitlines()]
    assert rows[0] == ["phase", "step", "seconds", "loss", "validation_loss"]
    expected = pytest.approx([float(loss) for loss in steps], rel=1e-4)
    assert losses == expected and [float(row[3]) for row in rows[1:]] == expected


def test_steps_read_no_value_back_from_the_device(root, monkeypatch):
    """On a GPU each such read makes the host wait. Only the reports, here one, may do so."""
    reads = []
    for name in ("item", "tolist", "cpu", "__float__", "__int__", "__bool__"):
        method = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda tensor, method=method: reads.append(1) or method(tensor))
    monkeypatch.setattr(loop, "CURVE_POINTS", 1)
    train(root / "short", steps=20)
    few = len(reads)
    train(root / "long", steps=40)
    assert 0 < len(reads) - few <= few


def with_host_values(step, rng):
    return [*draw(step, rng), np.array([step])]


def test_loader_processes_give_the_same_batches_and_each_worker_and_step_its_own():
    def first_two(rank=0, first_step=5, loaders=0):
        phase = Phase("fit", 1.0, None, draw, label)
        batches = training_batches(phase, Share(0, 16, rank, 2), first_step, CPU, loaders)
        return torch.stack([torch.cat(next(batches), 1) for _ in range(2)])

    here = first_two()
    assert torch.equal(here, first_two(loaders=1)) and torch.equal(here[1], first_two(first_step=6)[0])
    noise = [each[..., 2] - 3 * each[..., 0] + 2 * each[..., 1] for each in (here[0], here[1], first_two(rank=1)[0])]
    assert not torch.allclose(noise[0], noise[1], atol=0.01) and not torch.allclose(noise[0], noise[2], atol=0.01)
    _, host = next(training_batches(Phase("fit", 1.0, None, with_host_values), Share(0, 16), 7, CPU, 0))
    assert isinstance(host, np.ndarray) and host == [7]


def test_a_gpu_is_fed_by_loaders_through_pinned_memory(monkeypatch):
    gpu, asked = torch.device("cuda"), {}
    assert [loader_count(gpu, cores) for cores in (1, 2, 3, 4, 5, 64)] == [1, 1, 2, 2, 4, 4]
    assert loader_count(CPU, 64) == 0
    monkeypatch.setattr(feeding, "DataLoader", lambda _, **options: asked.update(options) or [])
    list(training_batches(Phase("fit", 1.0, None, draw), Share(0, 16), 0, gpu, 4))
    assert (asked["pin_memory"], asked["num_workers"]) == (True, 4)
