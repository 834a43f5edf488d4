"""Locations on S3."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError
from obstore.exceptions import BaseError
from obstore.store import S3Store

from infra.errors import InputError, StorageError
from infra.storage.lease import lease
from infra.storage.location import FolderFilter, Location, LockCheck
from infra.storage.s3_bucket import FIRST_CONTACT_SECONDS, OUTAGE_SECONDS, Bucket, patiently
from infra.storage.s3_errors import is_passing, refusal
from infra.storage.s3_listing import list_objects

_BUCKETS: dict[str, Bucket] = {}
_CONNECTING = threading.Lock()
_SERVER_IS_RIGHT = threading.Event()
"""It is set once a server has answered this process, or the process that sent it a location."""


def _received(url: str) -> "S3Location":
    """Rebuild a location in a worker, which must ride out an outage even if it starts during one."""
    _SERVER_IS_RIGHT.set()
    return S3Location(url)


class S3Location(Location):
    def __reduce__(self) -> tuple[Any, ...]:
        return _received if _SERVER_IS_RIGHT.is_set() else S3Location, (self.url,)

    @property
    def _bucket_name(self) -> str:
        return self.url.split("/")[2]

    @property
    def _bucket(self) -> Bucket:
        with _CONNECTING:
            if self._bucket_name not in _BUCKETS:
                patience = OUTAGE_SECONDS if _SERVER_IS_RIGHT.is_set() else FIRST_CONTACT_SECONDS
                _BUCKETS[self._bucket_name] = Bucket(self._bucket_name, patience)
                _SERVER_IS_RIGHT.set()
        return _BUCKETS[self._bucket_name]

    @property
    def _key(self) -> str:
        return self.url.removeprefix(f"s3://{self._bucket_name}").lstrip("/")

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, BaseError, BotoCoreError, ClientError, ValueError) as error:
            bucket = _BUCKETS.get(self._bucket_name)
            if cause := refusal(error, not bucket or bucket.has_credentials):
                raise InputError(f"{self}: {cause}") from None
            if isinstance(error, ValueError):
                raise
            # obstore reports a login that expires during the run as it would an outage.
            if problem := bucket and bucket.credentials_problem():
                raise problem from None
            if isinstance(error, BotoCoreError) and not is_passing(error):
                raise InputError(f"{self}: {error}") from None
            raise StorageError(f"{self}: the S3 server is unreachable or failing") from None

    def read(self, limit: int | None = None) -> bytes:
        with self.explained():
            if limit is None:
                return bytes(self._bucket.store().get(self._key).bytes())
            return bytes(self._bucket.store().get_range(self._key, start=0, length=limit))

    def write(self, content: bytes) -> str:
        with self.explained():
            return _identity(len(content), self._bucket.store(writing=True).put(self._key, content)["e_tag"])

    def identity(self) -> str | None:
        with self.explained():
            try:
                meta = self._bucket.store().head(self._key) if self._key else None
            except FileNotFoundError:
                return None
        return meta and _identity(meta["size"], meta["e_tag"])

    def _listing(self, enter: FolderFilter) -> dict[str, dict[str, Any]]:
        with self.explained():
            return list_objects(self._bucket, self._key, enter)

    def files(
        self, enter: FolderFilter = lambda _: True, unreadable: Callable[[str], None] = lambda _: None
    ) -> dict[str, str]:
        return {path: _identity(each["Size"], each.get("ETag")) for path, each in self._listing(enter).items()}

    def modification_times(self, enter: FolderFilter) -> dict[str, float]:
        return {path: each["LastModified"].timestamp() for path, each in self._listing(enter).items()}

    def locked(self, waiting: Callable[[], None]) -> AbstractContextManager[LockCheck]:
        with self.explained():
            return lease(self, self._bucket, self._key, waiting)

    def delete(self) -> None:
        with self.explained(), suppress(FileNotFoundError):
            self._bucket.store(writing=True).delete(self._key)

    def require_writable(self) -> None:
        with self.explained():
            query = {"Bucket": self._bucket_name, "Prefix": f"{self._key}/.probe".lstrip("/")}
            patiently(partial(self._bucket.client(writing=True).list_objects_v2, **query), OUTAGE_SECONDS)

    def object_store(self) -> S3Store:
        with self.explained():
            return self._bucket.store(self._key)


def _identity(size: int, etag: str | None) -> str:
    return f"{size}-" + (etag or "").strip('"')
