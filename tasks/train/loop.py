"""What each Ray Train worker runs."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import distributed, nn

from infra.environment import limit_threads
from infra.storage import Location
from infra.tables import write_table
from models.training import Trainer
from tasks.bundle import build_model, write_bundle
from tasks.train.checkpoint import Progress, read_checkpoint, to_safetensors, write_checkpoint
from tasks.train.phase import Phase, Task
from tasks.train.settings import DEFAULT_MINUTES, TrainSettings

CHECKPOINT_SECONDS = 30
CURVE_POINTS = 100


@dataclass(frozen=True)
class Job:
    task: Task
    card: dict[str, Any]
    out: Location
    scratch: Location
    """For the checkpoint and the progress. Named by the run's key, so that nothing else resumes from it."""
    threads: int


def _share_done(settings: TrainSettings, progress: Progress) -> float:
    if settings.steps:
        return progress.step / settings.steps
    return progress.seconds / 60 / (settings.minutes or DEFAULT_MINUTES)


def _rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def _agreed(seconds: float, device: torch.device) -> float:
    """Workers share one clock, or they would stop at different steps and wait for each other."""
    clock = torch.tensor(seconds, dtype=torch.float64, device=device)
    if distributed.is_initialized():
        distributed.broadcast(clock, 0)
    return float(clock)


def _run_phase(
    job: Job, model: nn.Module, phase: Phase, start: float, progress: Progress, saved: dict[str, Any]
) -> None:
    settings, device = job.task.settings, next(model.parameters()).device
    objective = phase.objective.to(device).train()
    if saved:
        objective.load_state_dict(saved["objective"])
    parallel = distributed.is_initialized() and distributed.get_world_size() > 1
    wrapped = nn.parallel.DistributedDataParallel(objective, broadcast_buffers=False) if parallel else objective
    trainer = Trainer(wrapped, settings.optimiser, settings.learning_rate, settings.schedule)
    trainer.load_state(saved.get("optimiser", {}))
    origin, saved_at, losses = time.monotonic() - progress.seconds, progress.seconds, []
    while (done := _share_done(settings, progress)) < phase.until:
        batch = phase.batch(progress.step, np.random.default_rng([settings.seed, _rank(), progress.step]))
        losses.append(trainer.step([each.to(device) for each in batch], (done - start) / (phase.until - start)))
        progress.step += 1
        progress.seconds = _agreed(time.monotonic() - origin, device)
        if _rank() != 0:
            continue
        if int(CURVE_POINTS * _share_done(settings, progress)) > int(CURVE_POINTS * done):
            point = {"step": progress.step, "seconds": progress.seconds, "loss": float(np.mean(losses))}
            progress.curve.append({"phase": phase.name, **point})
            losses.clear()
            (job.scratch / "progress.json").write_json(_share_done(settings, progress))
        if progress.seconds - saved_at > CHECKPOINT_SECONDS:
            states = {"model": model.state_dict(), "objective": objective.state_dict(), "optimiser": trainer.state()}
            write_checkpoint(job.scratch / "checkpoint.safetensors", progress, **states)
            saved_at = progress.seconds


def train(job: Job, device: torch.device) -> None:
    """Train from the checkpoint, if there is one, to the end of the budget, and write the bundle."""
    limit_threads(job.threads)
    torch.set_flush_denormal(True)
    torch.manual_seed(job.task.settings.seed)
    model = build_model(job.card).to(device)
    phases = job.task.phases(model, _rank())
    progress, saved = read_checkpoint(job.scratch / "checkpoint.safetensors")
    if saved:
        model.load_state_dict(saved["model"])
    for number in range(progress.phase, len(phases)):
        progress.phase = number
        _run_phase(job, model, phases[number], phases[number - 1].until if number else 0.0, progress, saved)
        saved = {}
    if _rank() == 0:
        training = job.card["training"] | {"steps": progress.step, "seconds": round(progress.seconds, 1)}
        card = job.card | {"training": training, "scores": job.task.scores(model.eval())}
        write_table(job.out / "training.tsv", ["phase", "step", "seconds", "loss"], progress.curve)
        write_bundle(job.out / "model", card, to_safetensors(model.state_dict()))
