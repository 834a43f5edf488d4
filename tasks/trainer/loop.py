"""The loop that each training worker runs. It writes only into the job's scratch folder."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from safetensors.torch import load
from torch import Tensor, distributed, nn

from infra.environment import keep_freed_memory, limit_threads
from infra.errors import InputError
from infra.storage import Location
from models.engine import tuned
from models.training.trainer import Trainer
from tasks.trainer.checkpoint import Checkpoint, read_checkpoint, to_safetensors, write_checkpoint
from tasks.trainer.curves import CurvePoint, curve_files
from tasks.trainer.feeding import loader_count, training_batches
from tasks.trainer.phase import Phase, Task
from tasks.trainer.result import TrainingResult, TrainingSummary, is_finished, read_result, write_result
from tasks.trainer.scratch import PROGRESS
from tasks.trainer.selection import (
    DIVERGED_LOSS_RATIO,
    BestWeights,
    doubts_about,
    refuse_divergence,
    starting_loss,
    validation_loss,
)
from tasks.trainer.settings import DEFAULT_MINUTES
from tasks.trainer.stream import Share

CHECKPOINT_SECONDS = 30
CURVE_POINTS = 100
VALIDATIONS = 10
GPU_STEPS_PER_CLOCK_READING = 20


@dataclass(frozen=True)
class Job:
    """All that the workers of one training run need."""

    task: Task
    build_model: Callable[[], nn.Module]
    """Makes the untrained model. It is sent to the workers."""
    scratch: Location
    """The folder for the checkpoint, the curves and the result. No other training may be given the same one."""
    initial_weights: bytes | None = None
    """The safetensors file of a model to fine-tune."""


def _share_of_this_worker(task: Task) -> Share:
    settings = task.settings
    rank, workers = (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)
    steps = settings.steps
    if settings.epochs:
        steps = max(1, round(settings.epochs * task.examples() / settings.batch / workers))
    return Share(settings.seed, settings.batch, rank, workers, steps)


def _starting_model(job: Job) -> nn.Module:
    torch.manual_seed(job.task.settings.seed)
    model = job.build_model()
    if job.initial_weights:
        weights = load(job.initial_weights)
        shapes = [{name: each.shape for name, each in state.items()} for state in (weights, model.state_dict())]
        if shapes[0] != shapes[1]:
            raise InputError(
                "the bundle of --start-from takes other inputs, such as the echoes of another protocol; "
                "start from a bundle that fits, or from none"
            )
        model.load_state_dict(weights)
    return model


class _Training:
    """One worker's part of a run. The first worker also validates, and writes all files."""

    def __init__(self, job: Job, device: torch.device, cores: int) -> None:
        self.job, self.settings, self.device = job, job.task.settings, device
        self.loaders = loader_count(device, cores)
        self.share = _share_of_this_worker(job.task)
        self.is_first = self.share.rank == 0
        self.model = _starting_model(job).to(device)
        self.phases = job.task.phases(self.model, self.share)
        for phase in self.phases:
            phase.objective.to(device).train()
        self.unreported_losses: list[Tensor] = []
        self.checkpoint = read_checkpoint(job.scratch)
        self.progress = self.checkpoint.progress
        if self.is_first:
            self._score_candidates()
        if self.checkpoint.model:
            self.model.load_state_dict(self.checkpoint.model)
            self.phases[self.progress.phase].objective.load_state_dict(self.checkpoint.objective)

    def _score_candidates(self) -> None:
        """Score the starting weights, and the best ones of the checkpoint.

        No loss is taken from a checkpoint, since the release that wrote it may have validated on other batches.
        """
        self.starting_losses = [starting_loss(phase, self.device) for phase in self.phases]
        self.best = BestWeights(self.model, self.starting_losses[-1])
        if self.progress.best_step:
            self.model.load_state_dict(self.checkpoint.best)
            self.best.consider(self.model, self.progress.best_step, validation_loss(self.phases[-1], self.device))

    @property
    def budget_spent(self) -> float:
        """The share of the budget that is spent, from zero to one."""
        if self.share.steps:
            return self.progress.step / self.share.steps
        return self.progress.seconds / 60 / (self.settings.minutes or DEFAULT_MINUTES)

    def _read_clock(self, origin: float) -> None:
        """With a budget of time, all workers take the first one's clock, so that they stop at the same step."""
        seconds = time.monotonic() - origin
        if self.share.workers == 1 or self.share.steps:
            self.progress.seconds = seconds
        elif self.device.type == "cpu" or self.progress.step % GPU_STEPS_PER_CLOCK_READING == 0:
            clock = torch.tensor(seconds, dtype=torch.float64, device=self.device)
            distributed.broadcast(clock, 0)
            self.progress.seconds = float(clock)

    def _require_finite_weights(self) -> None:
        """A loss or a gradient that is not finite spoils the weights for good, so it need not be seen at once."""
        if not nn.utils.get_total_norm(self.model.parameters()).isfinite():
            evidence = f"its weights were no longer finite numbers at step {self.progress.step}"
            refuse_divergence(evidence, self.settings.learning_rate)

    def _validate(self, phase: Phase) -> float:
        loss = validation_loss(phase, self.device)
        if not math.isfinite(loss):
            refuse_divergence(
                f"its loss was not a finite number at step {self.progress.step}", self.settings.learning_rate
            )
        if phase is self.phases[-1]:
            self.best.consider(self.model, self.progress.step, loss)
        return loss

    def _report(self, phase: Phase, spent_before: float) -> None:
        """Add a point to the curve at each hundredth of the budget, and validate at each tenth."""

        def passed_mark(marks: int) -> bool:
            return int(marks * self.budget_spent) > int(marks * spent_before)

        if not passed_mark(CURVE_POINTS):
            return
        self._require_finite_weights()
        progress, loss = self.progress, float(torch.stack(self.unreported_losses).mean())
        point = CurvePoint(phase=phase.name, step=progress.step, seconds=progress.seconds, loss=loss)
        if phase.validation and passed_mark(VALIDATIONS):
            point.validation_loss = self._validate(phase)
        progress.curve.append(point)
        self.unreported_losses.clear()
        (self.job.scratch / PROGRESS).write_json(min(1.0, self.budget_spent))

    def _save(self, phase: Phase, trainer: Trainer) -> None:
        self._require_finite_weights()
        self.progress.best_step = self.best.step
        states = self.model.state_dict(), self.best.state, phase.objective.state_dict(), trainer.state()
        write_checkpoint(self.job.scratch, Checkpoint(self.progress, *states))
        for path, content in curve_files(self.progress.curve).items():
            (self.job.scratch / path).write(content)

    def _judge(self, number: int) -> None:
        """Fail if a phase that has just ended has diverged. Its last weights are a candidate to be kept."""
        phase, start, last = self.phases[number], self.starting_losses[number], self.progress.curve[-1:]
        is_validated = last and (last[0].phase, last[0].step) == (phase.name, self.progress.step)
        loss = (last[0].validation_loss if is_validated else None) or self._validate(phase)
        if loss > DIVERGED_LOSS_RATIO * start:
            refuse_divergence(f"its loss rose from {start:.3g} to {loss:.3g}", self.settings.learning_rate)

    def _run_phase(self, number: int) -> None:
        settings, progress, phase = self.settings, self.progress, self.phases[number]
        objective = phase.objective
        if self.share.workers > 1:
            objective = nn.parallel.DistributedDataParallel(objective, broadcast_buffers=False)
        trainer = Trainer(objective, settings.optimiser, settings.learning_rate, settings.schedule)
        if number == progress.phase:
            trainer.load_state(self.checkpoint.optimiser)
        progress.phase, self.unreported_losses = number, []
        start = self.phases[number - 1].until if number else 0.0
        batches = training_batches(phase, self.share, progress.step, self.device, self.loaders)
        origin, saved_at = time.monotonic() - progress.seconds, progress.seconds
        while (spent := self.budget_spent) < phase.until:
            loss = trainer.step(next(batches), (spent - start) / (phase.until - start))
            progress.step += 1
            self._read_clock(origin)
            if self.is_first:
                self.unreported_losses.append(loss)
                self._report(phase, spent)
                if progress.seconds - saved_at > CHECKPOINT_SECONDS:
                    self._save(phase, trainer)
                    saved_at = progress.seconds
        if self.is_first:
            self._judge(number)

    def _result(self) -> TrainingResult:
        task, best = self.job.task, self.best
        self.model.load_state_dict(best.state)
        task.calibrate(self.model.eval())
        weights = to_safetensors(self.model.state_dict())
        assessment = task.assess(tuned(self.model, str(self.device)))
        summary = TrainingSummary(
            steps=self.progress.step,
            kept_step=best.step,
            workers=self.share.workers,
            seconds=round(self.progress.seconds, 1),
            starting_loss=self.starting_losses[-1],
            kept_loss=best.loss,
            scores=assessment.scores,
            doubts=doubts_about(best.step, assessment),
        )
        return TrainingResult(weights, summary, self.progress.curve, assessment.picture)

    def run(self) -> None:
        for number in range(self.progress.phase, len(self.phases)):
            self._run_phase(number)
        if self.is_first:
            write_result(self.job.scratch, self._result())


def run_worker(job: Job, device: torch.device, cores: int) -> None:
    """Train from the checkpoint, if there is one, to the end of the budget, as one of any number of workers."""
    limit_threads(cores if device.type == "cpu" else 1)
    keep_freed_memory()
    torch.set_flush_denormal(True)
    _Training(job, device, cores).run()


def train(job: Job, device: torch.device, cores: int) -> TrainingResult:
    """Train in this process alone, unless the job has finished before. A run that diverges raises `InputError`."""
    if not is_finished(job.scratch):
        run_worker(job, device, cores)
    return read_result(job.scratch)
