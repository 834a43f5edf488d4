"""Locations on S3. boto3 resolves credentials, profile and endpoint; obstore moves the bytes."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any

import boto3
from botocore.exceptions import BotoCoreError
from obstore import exceptions
from obstore.auth.boto3 import Boto3CredentialProvider
from obstore.store import S3Store

from infra.errors import InputError, StorageError
from infra.storage.lease import lease
from infra.storage.location import FolderFilter, Location, LockCheck

OUTAGE_SECONDS = 45
_REFUSALS = {
    "NoSuchBucket": "no such bucket",
    "InvalidAccessKeyId": "the access key is not known to the server",
    "SignatureDoesNotMatch": "the secret key is wrong",
    "ExpiredToken": "the credentials have expired",
    "without LOCATION": "the bucket is in another region; set AWS_DEFAULT_REGION",
    "403 Forbidden": "access denied; check the AWS keys or profile",
}


@cache
def _connection() -> tuple[Boto3CredentialProvider, dict[str, str]]:
    session = boto3.Session()
    if session.get_credentials() is None:
        raise InputError("no AWS credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE")
    client = session.client("s3", region_name=session.region_name or "us-east-1").meta
    # boto3 renews temporary credentials ten minutes ahead, so asking every five never meets an expired one.
    provider = Boto3CredentialProvider(session, ttl=timedelta(minutes=5))
    return provider, {"endpoint": client.endpoint_url, "region": client.region_name}


@cache
def _store(bucket: str, prefix: str | None = None) -> S3Store:
    provider, config = _connection()
    return S3Store(
        bucket,
        prefix=prefix,
        config=config,  # type: ignore[arg-type]
        credential_provider=provider,
        client_options={"allow_http": True, "timeout": timedelta(minutes=10)},
        # Waits are drawn at random and can stay short, so only time may end the retries.
        retry_config={
            "max_retries": 10_000,
            "retry_timeout": timedelta(seconds=OUTAGE_SECONDS),
            "backoff": {"init_backoff": timedelta(seconds=0.2), "max_backoff": timedelta(seconds=3), "base": 3},
        },
    )


class S3Location(Location):
    @property
    def _bucket(self) -> str:
        return self.url.split("/")[2]

    @property
    def _key(self) -> str:
        return self.url.removeprefix(f"s3://{self._bucket}").lstrip("/")

    @contextmanager
    def explained(self) -> Iterator[None]:
        # A server's own words can quote the access key, so they are matched and never passed on.
        try:
            yield
        except BotoCoreError as error:
            raise InputError(f"{self}: {error}") from None
        except (FileNotFoundError, exceptions.BaseError) as error:
            for code, cause in _REFUSALS.items():
                if code in str(error):
                    raise InputError(f"{self}: {cause}") from None
            if isinstance(error, FileNotFoundError):
                raise InputError(f"{self}: no such key") from None
            raise StorageError(f"{self}: the S3 server is unreachable or failing") from None

    def read(self, limit: int | None = None) -> bytes:
        with self.explained():
            if limit is None:
                return bytes(_store(self._bucket).get(self._key).bytes())
            return bytes(_store(self._bucket).get_range(self._key, start=0, length=limit))

    def write(self, content: bytes) -> str:
        with self.explained():
            return _identity(len(content), _store(self._bucket).put(self._key, content)["e_tag"])

    def identity(self) -> str | None:
        with self.explained():
            try:
                meta = _store(self._bucket).head(self._key) if self._key else None
            except FileNotFoundError:
                return None
        return meta and _identity(meta["size"], meta["e_tag"])

    def _listing(self, enter: FolderFilter) -> Iterator[tuple[str, Any]]:
        @cache
        def wanted(folder: str) -> bool:
            return not folder or (wanted(folder.rpartition("/")[0]) and enter(folder))

        with self.explained():
            for page in _store(self._bucket).list(self._key or None, chunk_size=1000):
                for meta in page:
                    path = meta["path"].removeprefix(self._key).lstrip("/")
                    if path and wanted(path.rpartition("/")[0]):
                        yield path, meta

    def files(
        self, enter: FolderFilter = lambda _: True, unreadable: Callable[[str], None] = lambda _: None
    ) -> dict[str, str]:
        return {path: _identity(meta["size"], meta["e_tag"]) for path, meta in self._listing(enter)}

    def modification_times(self, enter: FolderFilter) -> dict[str, float]:
        return {path: meta["last_modified"].timestamp() for path, meta in self._listing(enter)}

    def locked(self, waiting: Callable[[], None]) -> AbstractContextManager[LockCheck]:
        return lease(self, _store(self._bucket), self._key, waiting)

    def delete(self) -> None:
        with self.explained(), suppress(FileNotFoundError):
            _store(self._bucket).delete(self._key)

    def require_writable(self) -> None:
        with self.explained():
            next(iter(_store(self._bucket).list(f"{self._key}/.probe".lstrip("/"))), None)

    def object_store(self) -> S3Store:
        with self.explained():
            return _store(self._bucket, self._key)


def _identity(size: int, etag: str | None) -> str:
    return f"{size}-" + (etag or "").strip('"')
