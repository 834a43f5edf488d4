"""Ways to apply one function to many items, such that a crash or a hang costs only that item."""

import socket
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from infra.environment import limit_threads
from infra.errors import InputError, reason

Work = Literal["cpu", "inference", "training"]
"""Inference and training take GPUs where there are any that work."""
MOST_THREADS = 4
"""More threads than this gain little on one scan or one fold."""


@dataclass(frozen=True)
class Failure:
    """What an executor gives in place of the result of an item that failed."""

    reason: str
    retry: bool = False
    """Whether another attempt might succeed."""
    details: str = field(default="", compare=False)
    """The log gets this traceback."""


CRASHED = Failure("the worker process died, perhaps out of memory", retry=True)
SAME_SOFTWARE = "install the same release of quickmri and its dependencies on every node"


def timed_out(seconds: float, retry: bool = False) -> Failure:
    """Describe an item that took longer than this many seconds."""
    return Failure(f"no result after {seconds / 60:g} minutes (--item-minutes)", retry)


def failure_from(error: BaseException, host: str = "") -> Failure:
    """Describe an exception that a worker raised, on `host` if that is known."""
    if isinstance(error, InputError):
        return Failure(reason(error))
    details = "".join(traceback.format_exception(error))
    if isinstance(error, ImportError):
        worker = f"the worker on {host}" if host else "a worker"
        return Failure(f"{worker} cannot load its code ({reason(error)}); {SAME_SOFTWARE}", True, details)
    return Failure(reason(error), True, details)


class Executor(Protocol):
    def __call__(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        """Yield each item's index with its result or a `Failure`, in the order in which they finish."""


def attempt(function: Callable[[Any], Any], item: Any, threads: int | None = None) -> Any:
    """Run one item in this process, and return its result or a `Failure`."""
    try:
        if threads:
            limit_threads(threads)
        return function(item)
    except Exception as error:
        return failure_from(error, socket.gethostname())


def inline(function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[tuple[int, Any]]:
    """Run the items in this process, for work that is brief or starts workers of its own."""
    for index, item in enumerate(items):
        yield index, attempt(function, item)
