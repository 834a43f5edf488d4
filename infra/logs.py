"""The log of a run: our own notes, tracebacks, and the libraries' warnings, kept off the terminal."""

import logging
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from infra.errors import InputError, StorageError
from infra.storage import Location

MAX_ENTRIES = 20_000
LOG = logging.getLogger("quickmri")
LOG.setLevel(logging.INFO)


class _Latest(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.entries: deque[str] = deque(maxlen=MAX_ENTRIES)
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))

    def emit(self, record: logging.LogRecord) -> None:
        self.entries.append(self.format(record) + "\n")


@contextmanager
def logged_to(location: Location) -> Iterator[None]:
    """The file is written at the end, since a bucket cannot be appended to."""
    logging.getLogger().addHandler(handler := _Latest())
    logging.captureWarnings(True)
    try:
        yield
    finally:
        logging.captureWarnings(False)
        logging.getLogger().removeHandler(handler)
        with suppress(InputError, StorageError):  # Whatever else failed to be written has been reported.
            location.write("".join(handler.entries).encode(errors="backslashreplace"))
