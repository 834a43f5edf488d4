"""The way of a batch from storage to the objective: loader processes, the copy to the device, and augmentation."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from tasks.trainer.phase import Batch, Batches, Phase
from tasks.trainer.stream import LANES, Share

_AUGMENTING = 1
"""This ends the seed of a step's augmentation, so that its draws differ from those of the step's loading."""


def loader_count(device: torch.device, cores: int) -> int:
    """Return how many processes load batches ahead, for a worker that has this many cores.

    A CPU has no core to spare. A GPU's worker keeps one core, and takes a count that divides the stream's lanes.
    """
    if device.type == "cpu":
        return 0
    return max(count for count in range(1, max(2, cores)) if LANES % count == 0)


@dataclass(frozen=True)
class _Steps(Dataset[Batch]):
    batches: Batches
    seed: tuple[int, ...]

    def __getitem__(self, step: int) -> Batch:
        return self.batches(step, np.random.default_rng([*self.seed, step]))


def _augmented(phase: Phase, batch: Batch, device: torch.device, seed: tuple[int, ...], step: int) -> Batch:
    rng = np.random.default_rng([*seed, step, _AUGMENTING])
    generator = torch.Generator(device).manual_seed(int(rng.integers(2**63)))
    moved = [each.to(device, non_blocking=True) if isinstance(each, Tensor) else each for each in batch]
    with torch.no_grad():
        return phase.augment(moved, rng, generator)


def training_batches(
    phase: Phase, share: Share, first_step: int, device: torch.device, loaders: int
) -> Iterator[Batch]:
    """Yield the objective's arguments from a step onwards. They depend only on the seed, the worker and the step."""
    seed = share.seed, share.rank
    loader = DataLoader(
        _Steps(phase.batches, seed),
        batch_size=None,
        sampler=itertools.count(first_step),
        collate_fn=list,  # The default would turn numpy arrays into tensors.
        num_workers=loaders,
        multiprocessing_context="spawn" if loaders else None,
        pin_memory=device.type == "cuda",
    )
    for step, batch in enumerate(loader, first_step):
        yield _augmented(phase, batch, device, seed, step)


def validation_batches(phase: Phase, device: torch.device) -> Iterator[Batch]:
    """Yield the same batches at each call: those of the held-out data, or else the first of the training data."""
    steps = _Steps(phase.validation or phase.batches, seed=())
    for step in range(phase.validation_steps):
        yield _augmented(phase, steps[step], device, steps.seed, step)
