"""Ways to apply one function to many items, such that a crash or a hang costs one item only."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from infra.environment import limit_threads
from infra.errors import InputError, reason


@dataclass(frozen=True)
class Failure:
    reason: str
    retry: bool = False
    details: str = field(default="", compare=False)
    """A traceback, for the log."""


CRASHED = Failure("the worker process died, perhaps out of memory", retry=True)


def timed_out(seconds: float, retry: bool = False) -> Failure:
    return Failure(f"no result after {seconds / 60:g} minutes (--item-minutes)", retry)


class Executor(Protocol):
    def __call__(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        """Yield each item's index with its result or a `Failure`, in the order of finishing."""


def attempt(function: Callable[[Any], Any], item: Any, threads: int | None = None) -> Any:
    """Run one item in a worker."""
    try:
        if threads:
            limit_threads(threads)
        return function(item)
    except InputError as error:
        return Failure(reason(error))
    except Exception as error:
        return Failure(reason(error), retry=True, details=traceback.format_exc())


def inline(function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[tuple[int, Any]]:
    """In this process, for work too small to repay a cluster."""
    for index, item in enumerate(items):
        yield index, attempt(function, item)
