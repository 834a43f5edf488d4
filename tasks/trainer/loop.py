"""What each training worker runs."""

import itertools
import time
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from safetensors.torch import load
from torch import Tensor, distributed, nn
from torch.utils.data import DataLoader, Dataset

from infra.environment import keep_freed_memory, limit_threads
from infra.errors import InputError
from infra.storage import Location
from models.engine import tuned
from models.training.trainer import Trainer
from tasks.bundle import build_model, write_bundle
from tasks.trainer.checkpoint import read_checkpoint, to_safetensors, write_checkpoint
from tasks.trainer.curves import write_curves
from tasks.trainer.phase import Batches, Phase, Task
from tasks.trainer.settings import DEFAULT_MINUTES

CHECKPOINT_SECONDS = 30
CURVE_POINTS = 100
VALIDATIONS, VALIDATION_BATCHES = 10, 8
MAX_LOADERS = 8


@dataclass(frozen=True)
class Job:
    task: Task
    card: dict[str, Any]
    out: Location
    scratch: Location
    """For the checkpoint and the progress. Named by the run's key, so that nothing else resumes from it."""
    initial_weights: bytes | None = None


@dataclass(frozen=True)
class _Steps(Dataset[Sequence[Tensor]]):
    """A step's batch depends on the seed, the worker and the step alone."""

    batches: Batches
    seed: tuple[int, ...]

    def __getitem__(self, step: int) -> Sequence[Tensor]:
        return self.batches(step, np.random.default_rng([*self.seed, step]))


def _loaders(device: torch.device, threads: int) -> int:
    """Processes that make batches ahead. A GPU needs them to stay busy; a CPU has no core to spare."""
    return 0 if device.type == "cpu" else min(MAX_LOADERS, threads - 1)


class _Training:
    def __init__(self, job: Job, device: torch.device, threads: int) -> None:
        self.job, self.settings, self.device, self.loaders = job, job.task.settings, device, _loaders(device, threads)
        grouped = distributed.is_initialized()
        self.rank, self.workers = (distributed.get_rank(), distributed.get_world_size()) if grouped else (0, 1)
        self.steps = self.settings.steps
        if self.settings.epochs:
            self.steps = max(1, round(self.settings.epochs * job.task.examples() / self.settings.batch / self.workers))
        torch.manual_seed(self.settings.seed)
        self.model: Any = build_model(job.card).to(device)
        self.progress, self.saved = read_checkpoint(job.scratch / "checkpoint.safetensors")
        self.best = self.saved.get("best", {})
        if weights := self.saved.get("model") or (job.initial_weights and load(job.initial_weights)):
            if any(weights[name].shape != each.shape for name, each in self.model.state_dict().items()):
                raise InputError("the bundle to start from is for a protocol with other echoes")
            self.model.load_state_dict(weights)

    @property
    def share_done(self) -> float:
        if self.steps:
            return self.progress.step / self.steps
        return self.progress.seconds / 60 / (self.settings.minutes or DEFAULT_MINUTES)

    def _agreed(self, seconds: float) -> float:
        """Workers share one clock, or they would stop at different steps and wait for each other."""
        clock = torch.tensor(seconds, dtype=torch.float64, device=self.device)
        if self.workers > 1:
            distributed.broadcast(clock, 0)
        return float(clock)

    @torch.no_grad()
    def _validate(self, objective: nn.Module, batches: Batches) -> float:
        """On the same batches each time. The best weights so far are kept."""
        objective.eval()
        drawn = (batches(0, np.random.default_rng(number)) for number in range(VALIDATION_BATCHES))
        loss = float(np.mean([float(objective(*(each.to(self.device) for each in batch))) for batch in drawn]))
        objective.train()
        if self.progress.best_loss is None or loss < self.progress.best_loss:
            self.progress.best_step, self.progress.best_loss = self.progress.step, loss
            self.best = deepcopy(self.model.state_dict())
        return loss

    def _record(self, phase: Phase, before: float, losses: list[float]) -> None:
        def passed(marks: int) -> bool:
            return int(marks * self.share_done) > int(marks * before)

        if passed(CURVE_POINTS):
            point = {"step": self.progress.step, "seconds": self.progress.seconds, "loss": float(np.mean(losses))}
            if phase.validation and passed(VALIDATIONS):
                point["validation_loss"] = self._validate(phase.objective, phase.validation)
            self.progress.curve.append({"phase": phase.name, **point})
            losses.clear()
            (self.job.scratch / "progress.json").write_json(self.share_done)

    def _save(self, objective: nn.Module, trainer: Trainer) -> None:
        states = {"model": self.model.state_dict(), "objective": objective.state_dict(), "optimiser": trainer.state()}
        write_checkpoint(self.job.scratch / "checkpoint.safetensors", self.progress, best=self.best, **states)
        write_curves(self.job.out, self.progress.curve)

    def run(self, phase: Phase, start: float) -> None:
        settings, progress, objective = self.settings, self.progress, phase.objective.to(self.device).train()
        saved, self.saved = self.saved, {}
        if saved:
            objective.load_state_dict(saved["objective"])
        shared = nn.parallel.DistributedDataParallel(objective, broadcast_buffers=False) if self.workers > 1 else None
        trainer = Trainer(shared or objective, settings.optimiser, settings.learning_rate, settings.schedule)
        trainer.load_state(saved.get("optimiser", {}))
        batches = iter(
            DataLoader(
                _Steps(phase.training, (settings.seed, self.rank)),
                batch_size=None,
                sampler=itertools.count(progress.step),
                num_workers=self.loaders,
                multiprocessing_context="spawn" if self.loaders else None,
            )
        )
        origin, saved_at, losses = time.monotonic() - progress.seconds, progress.seconds, []
        while (done := self.share_done) < phase.until:
            batch = [each.to(self.device) for each in next(batches)]
            losses.append(trainer.step(batch, (done - start) / (phase.until - start)))
            progress.step += 1
            progress.seconds = self._agreed(time.monotonic() - origin)
            if self.rank == 0:
                self._record(phase, done, losses)
                if progress.seconds - saved_at > CHECKPOINT_SECONDS:
                    self._save(objective, trainer)
                    saved_at = progress.seconds

    def finish(self) -> None:
        job, progress = self.job, self.progress
        if self.best:
            self.model.load_state_dict(self.best)
        job.task.calibrate(self.model.eval())
        weights = to_safetensors(self.model.state_dict())
        spent = {"steps": progress.step, "kept_step": progress.best_step or progress.step, "workers": self.workers}
        training = job.card["training"] | spent | {"seconds": round(progress.seconds, 1)}
        scores = job.task.scores(tuned(self.model, str(self.device)))
        (job.out / "samples.jpg").write(job.task.picture(self.model))
        write_curves(job.out, progress.curve)
        write_bundle(job.out / "model", job.card | {"training": training, "scores": scores}, weights)


def train(job: Job, device: torch.device, threads: int) -> None:
    """Train from the checkpoint, if there is one, to the end of the budget, and write the bundle."""
    limit_threads(threads)
    keep_freed_memory()
    torch.set_flush_denormal(True)
    training = _Training(job, device, threads)
    phases = job.task.phases(training.model, training.rank)
    for number in range(training.progress.phase, len(phases)):
        training.progress.phase = number
        training.run(phases[number], phases[number - 1].until if number else 0.0)
    if training.rank == 0:
        training.finish()
