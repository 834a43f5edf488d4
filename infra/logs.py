"""The log of a run: our own notes, tracebacks, and the libraries' warnings, kept off the terminal."""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

MAX_ENTRIES = 20_000
LOG = logging.getLogger("quickmri")
LOG.setLevel(logging.INFO)


class _LatestEntries(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.entries: deque[str] = deque(maxlen=MAX_ENTRIES)
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))

    def emit(self, record: logging.LogRecord) -> None:
        self.entries.append(self.format(record) + "\n")


@contextmanager
def captured_log(store: Callable[[str], None]) -> Iterator[None]:
    """Collect the log, and give its text to `store` at the end, since a bucket cannot be appended to."""
    logging.getLogger().addHandler(handler := _LatestEntries())
    logging.captureWarnings(True)
    try:
        yield
    finally:
        logging.captureWarnings(False)
        logging.getLogger().removeHandler(handler)
        store("".join(handler.entries))
