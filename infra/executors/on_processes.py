"""Worker processes on this machine, for jobs that are too small to repay starting a cluster.

They are fresh interpreters. Those of `multiprocessing` would run a caller's script again, and its pools lose every
item in flight when one worker crashes.
"""

import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

import cloudpickle

from infra.environment import THREAD_VARIABLES
from infra.executors import CRASHED, Failure, attempt, timed_out

_PACKAGES = str(Path(__file__).parents[2])
_KEPT_ERROR_BYTES = 4000


class _Worker:
    """The driver's view of one worker process."""

    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._function: bytes | None = None
        # The current folder is left off the search path, since it may hold a `models` or `tasks` of the user's.
        search_path = os.pathsep.join([*filter(None, sys.path), _PACKAGES])
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-X", "faulthandler", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=self._errors,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": search_path},
            )

    def give(self, function: bytes, item: Any, threads: int) -> None:
        """Hand over an item. A function is sent once, so that the worker keeps whatever it loads on first use."""
        with suppress(OSError):  # A worker that has died shows it when its result is read.
            self.connection.send((None if function is self._function else function, cloudpickle.dumps(item), threads))
        self._function = function

    def result(self) -> Any:
        """Return the result of the item in hand, or the cause of the worker's death."""
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            code = self._process.wait()
        self._errors.seek(0)
        details = self._errors.read()[-_KEPT_ERROR_BYTES:].decode(errors="replace")
        if code == -signal.SIGKILL:  # This is how the kernel ends a process when memory runs out.
            return Failure(CRASHED.reason, True, details)
        cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        return Failure(f"the worker process died ({cause})", True, details)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def stop(self) -> None:
        with self._process, self._errors, self.connection:
            self._process.kill()


class LocalProcesses:
    """A pool that keeps its workers between calls, so that a later stage finds the libraries imported."""

    def __init__(self) -> None:
        self._idle: list[_Worker] = []

    def run(
        self,
        function: Callable[[Any], Any],
        items: Sequence[Any],
        workers: int,
        threads: int,
        timeout: float = math.inf,
    ) -> Generator[tuple[int, Any], None, None]:
        """Act as an `Executor`. Closing the generator early ends the workers that are still busy."""
        pickled_function, waiting = cloudpickle.dumps(function), deque(enumerate(items))
        busy: dict[_Worker, tuple[int, float]] = {}
        try:
            while waiting or busy:
                while waiting and len(busy) < workers:
                    (index, item), worker = waiting.popleft(), self._idle.pop() if self._idle else _Worker()
                    busy[worker] = index, time.monotonic() + timeout
                    worker.give(pickled_function, item, threads)
                wait([worker.connection for worker in busy], timeout=1)
                for worker, (index, deadline) in list(busy.items()):
                    if (has_answered := worker.connection.poll()) or time.monotonic() > deadline:
                        result = worker.result() if has_answered else timed_out(timeout)
                        if has_answered and worker.is_alive:
                            self._idle.append(worker)
                        else:
                            worker.stop()
                        del busy[worker]
                        yield index, result
        finally:
            for worker in busy:
                worker.stop()

    def close(self) -> None:
        """End the idle workers. The pool can still be used afterwards."""
        while self._idle:
            self._idle.pop().stop()


def _end_with_driver() -> None:
    """Exit once the driver is gone, so that nothing is written after its locks have been released."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _serve(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the driver's to answer.
    threading.Thread(target=_end_with_driver, daemon=True).start()
    function: Any = None

    def process(message: tuple[bytes | None, bytes, int]) -> Any:
        nonlocal function
        pickled_function, pickled_item, threads = message
        os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(threads)))
        function = pickled_function or function
        if isinstance(function, bytes):
            function = pickle.loads(function)
        return attempt(function, pickle.loads(pickled_item), threads)

    while True:
        connection.send(attempt(process, connection.recv()))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
