"""A lock on S3: an object that its holder keeps rewriting, and that others take over once it stands still."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError

from infra.storage import Location

RENEW_SECONDS = 2.0
STALE_SECONDS = 60.0
"""Longer than the outages that a run rides out."""


@contextmanager
def lease(location: Location, store: Any, key: str, waiting: Callable[[], None]) -> Iterator[None]:
    owner, released = uuid.uuid4().hex, threading.Event()

    def put(mode: Any) -> None:
        store.put(key, f"{owner} {time.time_ns()}".encode(), mode=mode)

    def holder() -> tuple[bool, str]:
        """Whether it is us, and the object's version."""
        found = store.get(key)
        version = found.meta["e_tag"]
        return bytes(found.bytes()).startswith(owner.encode()), version

    def renew() -> None:
        while not released.wait(RENEW_SECONDS):
            with suppress(BaseError, FileNotFoundError):
                ours, version = holder()
                if ours:
                    put({"e_tag": version})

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
        yield
    finally:
        released.set()
        renewing.join()
        with suppress(BaseError, FileNotFoundError):
            if holder()[0]:
                store.delete(key)
