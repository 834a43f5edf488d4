"""The connection to one bucket. boto3 finds its endpoint, region and credentials, and obstore moves the bytes."""

import os
import threading
import time
from collections.abc import Callable
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import boto3
import botocore.session
import botocore.utils
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from obstore.auth.boto3 import Boto3CredentialProvider
from obstore.store import S3Store

from infra.errors import InputError, StorageError
from infra.storage.s3_errors import credentials_error, is_passing, is_untrusted

Answer = TypeVar("Answer")

OUTAGE_SECONDS = 45
"""Requests to a server that is known to be the right one are repeated for this long."""
FIRST_CONTACT_SECONDS = 3
"""A server that has never answered is given up sooner, since its address is probably wrong."""
_SYSTEM_CERTIFICATES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")


def patiently(request: Callable[[], Answer], seconds: float) -> Answer:
    """Repeat a request of boto3 through an outage. boto3's own retries are bounded by count, and not by time."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return request()
        except (BotoCoreError, ClientError) as error:
            if not is_passing(error) or time.monotonic() > deadline:
                raise
        time.sleep(0.5)


def _certificates(session: botocore.session.Session) -> str | None:
    """Return the file of trusted authorities. obstore trusts the system's, so boto3 must too."""
    named = session.get_config_variable("ca_bundle") or os.getenv("REQUESTS_CA_BUNDLE") or os.getenv("SSL_CERT_FILE")
    if named and not os.path.isfile(named := os.path.expanduser(named)):
        raise InputError(f"the file of trusted certificates, {named}, does not exist; check AWS_CA_BUNDLE")
    return named or next(filter(os.path.isfile, _SYSTEM_CERTIFICATES), None)


class Bucket:
    """A bucket that has answered. It is read without credentials if it is public and they do not open it."""

    def __init__(self, name: str, patience_seconds: float) -> None:
        self.name, self._patience = name, patience_seconds
        core = botocore.session.get_session()
        # The default parser of dates would take most of a listing's time.
        core.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=_parsed_time)
        self._session = boto3.Session(botocore_session=core)
        self._certificates = _certificates(core)
        self._region = os.getenv("AWS_REGION") or self._session.region_name or "us-east-1"
        self._stores: dict[tuple[str | None, bool], S3Store] = {}
        self._clients: dict[tuple[str, bool], Any] = {}
        self._creating = threading.Lock()
        problem = self.credentials_problem()
        self.has_credentials = not problem and self._session.get_credentials() is not None
        opens_signed = self.has_credentials and self._opens(signed=True)
        is_anonymous = not opens_signed and self._opens(signed=False)
        if problem and not is_anonymous:
            raise problem
        # Credentials that are good for one prefix only do not open the whole bucket, and are still the ones to use.
        self._reads_signed = self.has_credentials and not is_anonymous

    def credentials_problem(self) -> Exception | None:
        """Return the error to raise if credentials are configured and cannot be had at present."""
        try:
            if credentials := self._session.get_credentials():
                credentials.get_frozen_credentials()
        except (BotoCoreError, ClientError, RuntimeError) as error:
            return credentials_error(error, f"s3://{self.name}")
        return None

    def _note_region(self, response_dict: dict[str, Any] | None, **_: Any) -> None:
        """A server that turns a request away names the bucket's region, and boto3 then asks there."""
        if response_dict and response_dict["status_code"] in (301, 307, 400):
            self._region = response_dict["headers"].get("x-amz-bucket-region", self._region)

    def _opens(self, signed: bool) -> bool:
        """Return whether the bucket may be listed in this way, and learn its region."""
        client = self._client(signed)
        server = urlsplit(client.meta.endpoint_url).netloc.rpartition("@")[2]
        try:
            patiently(lambda: client.head_bucket(Bucket=self.name), self._patience)
        except (BotoCoreError, ClientError) as error:
            if is_untrusted(error):
                advice = "name its authority's file in AWS_CA_BUNDLE"
                raise InputError(f"s3://{self.name}: the certificate of {server} is not trusted; {advice}") from None
            if is_passing(error):
                advice = "check AWS_ENDPOINT_URL and the network"
                raise StorageError(f"s3://{self.name}: no S3 server answers at {server}; {advice}") from None
            if not isinstance(error, ClientError):
                raise
            if error.response["ResponseMetadata"]["HTTPStatusCode"] == 404:
                raise InputError(f"s3://{self.name}: no such bucket at {server}") from None
            return False
        return True

    def _client(self, signed: bool) -> Any:
        with self._creating:  # boto3's sessions are not safe in threads, though its clients are.
            if (self._region, signed) not in self._clients:
                config = Config(
                    connect_timeout=5, retries={"total_max_attempts": 1}, signature_version=None if signed else UNSIGNED
                )
                try:
                    client = self._session.client("s3", self._region, verify=self._certificates, config=config)
                except ValueError:  # Its text would quote a password in the URL.
                    raise InputError(
                        "check AWS_REGION, and AWS_ENDPOINT_URL, whose form is https://host:port"
                    ) from None
                client.meta.events.register("response-received.s3.HeadBucket", self._note_region)
                self._clients[self._region, signed] = client
            return self._clients[self._region, signed]

    def _signs(self, writing: bool) -> bool:
        if writing and not self.has_credentials and (problem := self.credentials_problem()):
            raise problem
        return self.has_credentials if writing else self._reads_signed

    def client(self, writing: bool = False) -> Any:
        """Return a boto3 client for this bucket. It repeats no request by itself."""
        return self._client(self._signs(writing))

    def store(self, prefix: str | None = None, writing: bool = False) -> S3Store:
        """Return an obstore store for this bucket, or for a folder of it."""
        if (prefix, signed := self._signs(writing)) not in self._stores:
            self._stores[prefix, signed] = self._new_store(prefix, signed)
        return self._stores[prefix, signed]

    def _new_store(self, prefix: str | None, signed: bool) -> S3Store:
        options: Any = {"allow_http": True, "timeout": timedelta(minutes=10)}
        if self._certificates and self._certificates not in _SYSTEM_CERTIFICATES:
            options["root_certificate"] = Path(self._certificates).read_bytes()
        return S3Store(
            self.name,
            prefix=prefix,
            endpoint=self._client(signed).meta.endpoint_url,
            region=self._region,
            skip_signature=not signed,
            disable_bulk_delete=True,  # Google Cloud Storage lacks it.
            # boto3 renews temporary credentials ten minutes ahead, so asking every five never meets an expired one.
            credential_provider=Boto3CredentialProvider(self._session, ttl=timedelta(minutes=5)) if signed else None,
            client_options=options,
            # Waits are drawn at random and can stay short, so only time may end the retries.
            retry_config={
                "max_retries": 10_000,
                "retry_timeout": timedelta(seconds=OUTAGE_SECONDS),
                "backoff": {"init_backoff": timedelta(seconds=0.2), "max_backoff": timedelta(seconds=3), "base": 3},
            },
        )


def _parsed_time(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except (TypeError, ValueError):
        return botocore.utils.parse_timestamp(text)
