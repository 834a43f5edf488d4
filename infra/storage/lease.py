"""A lock on S3: an object that its holder keeps rewriting, and that others take over once it stands still."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError
from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError

from infra.errors import StorageError
from infra.storage.location import Location, LockCheck
from infra.storage.s3_bucket import Bucket

RENEW_SECONDS = 8.0
STALE_SECONDS = 60.0
"""A lease that has not been renewed for this long is taken over. It exceeds a renewal's interval and an outage."""
POLL_SECONDS = 1.0


class _LockObject:
    """The object behind a lease, as one of the runs that want it sees it."""

    def __init__(self, bucket: Bucket, key: str) -> None:
        self._bucket, self._store, self._key = bucket, bucket.store(writing=True), key
        self._owner, self._version = uuid.uuid4().hex, None
        self._drops_versions = True

    def read(self) -> tuple[bool, str | None]:
        """Return whether the lease is ours, and the object's ETag, or None if there is no object."""
        try:
            found = self._store.get(self._key)
        except FileNotFoundError:
            return False, None
        etag = found.meta["e_tag"]
        return bytes(found.bytes()).startswith(self._owner.encode()), etag

    def _put(self, mode: Any) -> bool:
        try:
            written = self._store.put(self._key, f"{self._owner} {time.time_ns()}".encode(), mode=mode)
        except (AlreadyExistsError, PreconditionError):
            return False
        self._drop_version(written["version"])
        return True

    def replace(self, etag: str | None) -> bool:
        """Write the object if its ETag is still this one, and return whether it was."""
        if etag is None:
            return self._put("create")
        if self._put({"e_tag": etag}):
            return True
        # Some versions of Ceph match only an ETag without its quotes, which R2 answers with an error.
        with suppress(BaseError):
            return self._put({"e_tag": etag.strip('"')})
        return False

    def delete(self) -> None:
        self._store.delete(self._key)
        self._drop_version(None)

    def _drop_version(self, newer: Any) -> None:
        """Delete the version of ours that has just been superseded, so that a versioned bucket does not fill up.

        Stores that keep no versions may still give ids, and would delete the lock itself. So the old one is read first.
        """
        superseded, self._version = self._version, newer
        if superseded in (None, newer) or not self._drops_versions:
            return
        client = self._bucket.client(writing=True)
        query = {"Bucket": self._bucket.name, "Key": self._key, "VersionId": superseded}
        try:
            if client.head_object(**query).get("VersionId") == superseded:
                client.delete_object(**query)
        except ClientError as error:  # The user may lack the right to delete versions.
            self._drops_versions = error.response["ResponseMetadata"]["HTTPStatusCode"] != 403
        except BotoCoreError:  # An outage leaves this one version behind.
            pass


def _acquire(lock: _LockObject, waiting: Callable[[], None]) -> None:
    """Wait for the lease. Reading before writing keeps runs apart even on a server that ignores conditions."""
    seen, since = None, time.monotonic()
    while True:
        is_ours, etag = lock.read()  # It can be ours if the answer to a successful request was lost.
        if etag and etag != seen and not is_ours:
            if seen is None:
                waiting()
            seen, since = etag, time.monotonic()
        is_free = etag is None or time.monotonic() - since > STALE_SECONDS
        if is_ours or (is_free and lock.replace(etag)):
            return
        time.sleep(POLL_SECONDS)


@contextmanager
def lease(location: Location, bucket: Bucket, key: str, waiting: Callable[[], None]) -> Iterator[LockCheck]:
    """Hold an object of a bucket, and yield a function that raises an error once the lease has been lost."""
    released, lost = threading.Event(), threading.Event()

    def renew() -> None:
        while not released.wait(RENEW_SECONDS):
            with suppress(BaseError, FileNotFoundError):  # The next round shows whether an outage has cost the lease.
                is_ours, etag = lock.read()
                if is_ours:
                    lock.replace(etag)
                else:
                    lost.set()

    def check() -> None:
        if lost.is_set():
            raise StorageError(f"{location}: another run has taken this lock over, so this run stops; run it again")

    with location.explained():
        _acquire(lock := _LockObject(bucket, key), waiting)
    renewing = threading.Thread(target=renew, daemon=True)
    renewing.start()
    try:
        yield check
    finally:
        released.set()
        renewing.join()
        with suppress(BaseError, FileNotFoundError):
            if lock.read()[0]:
                lock.delete()
