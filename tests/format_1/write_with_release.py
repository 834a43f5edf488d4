"""Run from a copy of release 0.1, this writes what its users stored: an OUT, a set, bundles, an unfinished training."""

import json
import sys
from contextlib import suppress

import torch
from tasks.simulate.protocol_files import load_protocol

from infra.executors import inline
from infra.storage import locate
from models.training import Trainer
from tasks import engines
from tasks.demo.cohort import moled_exam
from tasks.train import launch, loop
from tests.cohorts import add_subject, anat, run, save

engines.Engines.executor = lambda *_: inline
engines.Engines.start_ray = lambda _: None
launch.launch = lambda job, *_: loop.train(job, torch.device("cpu"), threads=1)

root, nightly, unfinished = locate(sys.argv[1]), json.loads(sys.argv[2]), json.loads(sys.argv[3])
add_subject(root / "full", "1", 1)
add_subject(root / "fast", "2", 2, fast=True)
scans, _, affine = moled_exam(2, load_protocol("se-moled"), 1)
save(anat(root / "fast", "2", "acq-moled_T2w.nii.gz"), scans, affine)
assert all(row.status == "done" for row in run(root / "out", **nightly) if row.stage != "preprocess")

step, taken = Trainer.step, []


def interrupted(*arguments):
    if len(taken) == 3:
        raise KeyboardInterrupt
    taken.append(step(*arguments))
    return taken[-1]


loop.CHECKPOINT_SECONDS, Trainer.step = 0, interrupted
with suppress(KeyboardInterrupt):
    run(root / "unfinished", **unfinished)
