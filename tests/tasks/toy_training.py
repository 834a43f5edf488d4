"""A method that fits y = 3 x0 - 2 x1 with two linear layers, so that the loop can be tested in milliseconds."""

import os
import signal
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from tasks.trainer import loop
from tasks.trainer.loop import Job
from tasks.trainer.phase import Assessment, Phase
from tasks.trainer.settings import TrainSettings

TRUTH = torch.tensor([[3.0], [-2.0]])


def build_model():
    model = nn.ModuleDict({"first": nn.Linear(2, 8), "last": nn.Linear(8, 1)})
    nn.init.zeros_(model.last.weight), nn.init.zeros_(model.last.bias)
    return model


class SquaredError(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, y):
        return (self.model.last(self.model.first(x)) - y).square().mean()


def draw(step, rng):
    return [torch.from_numpy(rng.standard_normal((16, 2), "f4"))]


def label(batch, rng, generator):
    return batch[0], batch[0] @ TRUTH + 0.1 * torch.randn((16, 1), generator=generator)


@dataclass(frozen=True)
class ToyTask:
    settings: TrainSettings
    validates: bool = True
    pretrains: bool = False

    def examples(self):
        return 80

    def phases(self, model, share):
        last = Phase("fit", 1.0, SquaredError(model), draw, label, draw if self.validates else None)
        return [Phase("first", 0.5, SquaredError(model), draw, label), last] if self.pretrains else [last]

    def calibrate(self, model):
        pass

    def assess(self, model):
        error = float(SquaredError(model)(torch.eye(2), TRUTH))
        return Assessment("a guess", error < 1, {"error": error}, b"picture")


def toy_job(scratch, start=None, validates=True, pretrains=False, **settings):
    task = ToyTask(TrainSettings(**{"learning_rate": 0.1} | settings), validates, pretrains)
    return Job(task, build_model, scratch, start)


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
