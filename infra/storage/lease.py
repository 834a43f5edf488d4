"""A lock on S3: an object that its holder keeps rewriting, and that others take over once it stands still."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError

from infra.errors import StorageError
from infra.storage.location import Location, LockCheck

RENEW_SECONDS = 2.0
STALE_SECONDS = 60.0
"""A lease that has not been renewed for this long is taken over. It is longer than the outages that a run rides out."""


@contextmanager
def lease(location: Location, store: Any, key: str, waiting: Callable[[], None]) -> Iterator[LockCheck]:
    """Hold the object `key` of an obstore store, and yield a function that raises once the lease has been lost."""
    owner, released, lost = uuid.uuid4().hex, threading.Event(), threading.Event()

    def put(mode: Any) -> None:
        store.put(key, f"{owner} {time.time_ns()}".encode(), mode=mode)

    def holder() -> tuple[bool, str]:
        """Return whether the lease is ours, and the object's version."""
        found = store.get(key)
        version = found.meta["e_tag"]
        return bytes(found.bytes()).startswith(owner.encode()), version

    def renew() -> None:
        while not released.wait(RENEW_SECONDS):
            try:
                ours, version = holder()
                if ours:
                    put({"e_tag": version})
                else:
                    lost.set()
            except FileNotFoundError:  # Another run took it over, and has finished since.
                lost.set()
            except BaseError:  # The next round shows whether an outage has cost the lease.
                continue

    def check() -> None:
        if lost.is_set():
            raise StorageError(f"{location}: another run has taken this lock over, so this run stops; run it again")

    seen, since = None, time.monotonic()
    with location.explained():
        while True:
            with suppress(AlreadyExistsError, PreconditionError, FileNotFoundError if seen else AlreadyExistsError):
                put({"e_tag": seen} if seen and time.monotonic() - since > STALE_SECONDS else "create")
                break
            with suppress(FileNotFoundError):
                ours, version = holder()
                if ours:  # A retried request had already succeeded.
                    break
                if seen is None:
                    waiting()
                if version != seen:
                    seen, since = version, time.monotonic()
                time.sleep(RENEW_SECONDS / 2)
                continue
            seen = None
    renewing = threading.Thread(target=renew, daemon=True)
    renewing.start()
    try:
        yield check
    finally:
        released.set()
        renewing.join()
        with suppress(BaseError, FileNotFoundError):
            if holder()[0]:
                store.delete(key)
