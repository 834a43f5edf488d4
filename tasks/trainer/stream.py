"""Training data as a stream, so that the workers together reach all of a cohort in bounded memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Generic, TypeVar

import numpy as np
from torch.utils.data import get_worker_info

Part = TypeVar("Part")

LANES = 4
"""Successive steps take turns among this many lanes, each with parts of its own. One, two or four loader processes
therefore divide the parts among themselves, and give the same batches as none."""
PARTS_PER_LANE = 8
VALIDATION_BATCHES = 8
MOST_VALIDATION_BATCHES = 128


@dataclass(frozen=True)
class Share:
    """Which training worker is reading, and how much it will read."""

    seed: int
    batch: int
    """The number of examples that one worker takes in one step."""
    rank: int = 0
    workers: int = 1
    steps: int | None = None
    """The length of the run, unless its budget is a time."""

    def validation_steps(self, items: int) -> int:
        """Return how many batches it takes to reach each of this many held-out items, within a limit."""
        steps = LANES * math.ceil(items / (LANES * self.batch))
        return min(max(steps, VALIDATION_BATCHES), MOST_VALIDATION_BATCHES)

    def for_validation(self, items: int) -> "Share":
        """Return the share that spreads its batches over all held-out items, and is the same in every run."""
        return replace(self, seed=0, rank=0, workers=1, steps=self.validation_steps(items))


@lru_cache(8)
def _visits(seed: int, lap: int, items: int, pieces: int) -> tuple[np.ndarray, np.ndarray]:
    """Shuffle the items for one pass over them, and choose the piece that is read of each."""
    rng = np.random.default_rng([seed, lap])
    return rng.permutation(items), rng.integers(pieces, size=items)


@dataclass(frozen=True)
class Stream(Generic[Part]):
    """Passes over all items again and again, and deals them out to the workers as parts that are held for a while.

    An item is an exam or a shard of samples, and a part is what `load` reads of it. Which part an example comes from
    depends only on the share and the step, so a resumed run sees what an undisturbed one would.
    """

    load: Callable[[int, int], Part]
    """Reads a part, given the numbers of its item and its piece. It is sent to the loader processes."""
    items: int
    share: Share
    examples_per_part: int
    """More examples from each part make reading cheaper. A run too short to reach every item takes fewer."""
    pieces: int = 1
    """The number of different parts that `load` can read of one item."""

    @cached_property
    def _pace(self) -> int:
        """The number of examples that each part really gives."""
        if self.share.steps is None:
            return self.examples_per_part
        parts_per_lane = math.ceil(self.items / (LANES * self.share.workers))
        return max(1, min(self.examples_per_part, self.share.steps // LANES * self.share.batch // parts_per_lane))

    @cached_property
    def _held(self) -> Callable[[int, int], Part]:
        """The parts in memory. They are made on first use, which may be in a loader process."""
        loader = get_worker_info()
        return lru_cache(LANES // (loader.num_workers if loader else 1) * (PARTS_PER_LANE + 1))(self.load)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_held"}

    def parts(self, step: int) -> list[Part]:
        """Give one part for each example of a step's batch."""
        share, (turn, lane) = self.share, divmod(step, LANES)
        parts = []
        for example in range(turn * share.batch, (turn + 1) * share.batch):
            # Successive examples go round a window of parts, which moves on by one whenever a part is used up.
            oldest, use = divmod(example, self._pace)
            visit = ((oldest + use % PARTS_PER_LANE) * LANES + lane) * share.workers + share.rank
            lap, position = divmod(visit, self.items)
            items, pieces = _visits(share.seed, lap, self.items, self.pieces)
            parts.append(self._held(int(items[position]), int(pieces[position])))
        return parts
