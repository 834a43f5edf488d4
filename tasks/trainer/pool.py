"""A window over more data than fits in memory."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Generic, TypeVar

import numpy as np

Part = TypeVar("Part")


class Pool(Generic[Part]):
    """Holds `size` of `count` parts, and swaps one for the next every `dwell` steps.

    What it offers depends on the step alone, so a resumed run sees what an undisturbed one would.
    """

    def __init__(self, load: Callable[[int], Part], count: int, size: int, dwell: int, seed: list[int]) -> None:
        self._order = np.random.default_rng(seed).permutation(count)
        self._size, self._dwell = min(size, count), dwell
        self._source = load

    @cached_property
    def _load(self) -> Callable[[int], Part]:
        """Made on first use, so that a pool can be sent to another process."""
        return lru_cache(self._size + self._size // 4 + 1)(self._source)

    def draw(self, step: int, rng: np.random.Generator) -> Part:
        position = step // self._dwell + rng.integers(self._size)
        return self._load(int(self._order[position % len(self._order)]))
