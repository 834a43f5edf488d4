"""S3 as real stores behave. Each habit is played by a proxy on loopback, in front of the tests' server."""

import json
import os
import pickle
import re
import shutil
import ssl
import subprocess
import threading
import time
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import boto3
import numpy as np
import pytest

from infra.arrays import Arrays, group_files
from infra.errors import InputError, StorageError
from infra.storage import lease, locate, s3
from tests.infra.s3_proxy import error, s3_proxy
from tests.servers import WEED, eventually, free_port


@pytest.fixture
def reconnect(s3_server, monkeypatch, tmp_path):
    """Forget all connections, as a new process has, and set or remove AWS variables."""
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / name))

    def forget(**variables):
        monkeypatch.setattr(s3, "_BUCKETS", {})
        monkeypatch.setattr(s3, "_SERVER_IS_RIGHT", threading.Event())
        for name, value in variables.items():
            monkeypatch.setenv(f"AWS_{name}", str(value)) if value else monkeypatch.delenv(f"AWS_{name}")

    return forget


@pytest.fixture
def store(reconnect):
    """Put a proxy in front of the server, and return the list of its requests."""
    upstream = os.environ["AWS_ENDPOINT_URL"]
    with ExitStack() as stack:

        def start(answer=lambda _: None, tls=None, **variables):
            url, requests = stack.enter_context(s3_proxy(upstream, answer, tls))
            reconnect(ENDPOINT_URL=url, **variables)
            return requests

        yield start


@pytest.fixture
def quick_leases(monkeypatch):
    for name, seconds in {"RENEW_SECONDS": 0.05, "POLL_SECONDS": 0.05, "STALE_SECONDS": 0.8}.items():
        monkeypatch.setattr(lease, name, seconds)


NO_KEYS = {"ACCESS_KEY_ID": None, "SECRET_ACCESS_KEY": None}


def new_bucket(name):
    boto3.client("s3").create_bucket(Bucket=name)
    return locate(f"s3://{name}")


def test_a_public_bucket_is_read_without_an_account_and_a_private_one_asks_for_keys(bucket, store):
    for path, content in group_files("a.zarr", {"values": np.eye(2)}, {}).items():
        (bucket / path).write(content)
    public = {"tests": ("GET", "HEAD")}
    requests = store(lambda r: r.method not in public.get(r.bucket, ()) and error(403, "AccessDenied"), **NO_KEYS)
    assert "a.zarr/zarr.json" in bucket.files() and np.array_equal(Arrays(bucket / "a.zarr").read("values"), np.eye(2))
    for refused in (locate("s3://private/in").files, lambda: (bucket / "new").write(b"")):
        with pytest.raises(InputError, match="there are no AWS credentials"):
            refused()
    assert not any(request.region for request in requests)


def test_a_public_bucket_works_beside_a_private_one_in_another_region(bucket, store):
    private = new_bucket("in-ireland")
    (bucket / "scan").write(b"public")

    def amazon(request):
        if request.bucket == "tests":  # The user's role has no rights outside their own account.
            return request.region and error(403, "AccessDenied")
        if request.region != "eu-west-1":
            return error(301 if request.region else 403, "PermanentRedirect", **{"x-amz-bucket-region": "eu-west-1"})
        return None

    store(amazon)
    (private / "result").write((bucket / "scan").read())
    assert (private / "result").read() == b"public" and list(private.files()) == ["result"]


def test_aws_region_comes_before_the_default_region(bucket, store):
    requests = store(REGION="ap-south-1")
    (bucket / "file").write(b"x")
    assert bucket.files() and {request.region for request in requests} == {"ap-south-1"}


def test_keys_that_are_good_for_one_prefix_only_are_used(bucket, store):
    store(lambda request: not (request.region and bucket.name in request.target) and error(403, "AccessDenied"))
    bucket.require_writable()
    (bucket / "file").write(b"x")
    assert list(bucket.files()) == ["file"] and (bucket / "file").read() == b"x"


def test_an_expired_login_is_named_and_does_not_keep_a_public_bucket_shut(bucket, store, tmp_path, monkeypatch):
    (bucket / "scan").write(b"public")
    monkeypatch.setenv("HOME", str(tmp_path))
    settings = {"start_url": "https://127.0.0.1", "region": "us-east-1", "account_id": "1", "role_name": "mri"}
    (tmp_path / "AWS_CONFIG_FILE").write_text("[default]\n" + "".join(f"sso_{k} = {v}\n" for k, v in settings.items()))
    store(lambda request: request.bucket != "tests" and error(403, "AccessDenied"), **NO_KEYS)
    assert (bucket / "scan").read() == b"public"
    for refused in (locate("s3://private/in").files, bucket.require_writable):
        with pytest.raises(InputError, match="aws sso login"):
            refused()


@pytest.fixture
def issue_keys(tmp_path):
    """The profile's keys come from a file, and are always about to expire."""
    (tmp_path / "AWS_CONFIG_FILE").write_text(f"[default]\ncredential_process = cat {tmp_path}/keys")

    def issue(secret):
        soon = (datetime.now(UTC) + timedelta(minutes=2)).isoformat()
        keys = {"Version": 1, "AccessKeyId": "test-access-key", "SecretAccessKey": secret, "Expiration": soon}
        (tmp_path / "keys").write_text(json.dumps(keys))

    return issue


@pytest.mark.skipif(not WEED, reason="moto accepts any key; install SeaweedFS")
def test_expiring_credentials_are_renewed_and_their_end_is_no_outage(bucket, reconnect, issue_keys, tmp_path):
    (bucket / "file").write(b"content")
    reconnect(**NO_KEYS)
    issue_keys("no longer valid")
    with pytest.raises(InputError, match="secret key is wrong"):
        (bucket / "file").read()
    issue_keys("test-secret-key")
    assert eventually((bucket / "file").read, 5) == b"content"
    (tmp_path / "keys").unlink()
    for request in (bucket.files, (bucket / "file").read):
        with pytest.raises(InputError, match="credentials cannot be loaded"):
            time.sleep(0.2), request()


def test_a_wrong_endpoint_or_bucket_is_reported_at_once(reconnect, monkeypatch):
    with pytest.raises(InputError, match="no such bucket"):
        locate("s3://not-there/out").require_writable()
    monkeypatch.setattr(s3, "FIRST_CONTACT_SECONDS", 0.2)
    reconnect(ENDPOINT_URL=f"http://user:hunter2@127.0.0.1:{(port := free_port())}")
    began = time.monotonic()
    with pytest.raises(StorageError, match=f"no S3 server answers at 127.0.0.1:{port}; check AWS_ENDPOINT_URL"):
        locate("s3://tests/in").files()
    assert time.monotonic() - began < 10
    reconnect(ENDPOINT_URL="minio.lab:9000")
    with pytest.raises(InputError, match="https://host:port"):
        locate("s3://tests/in").files()


def test_a_worker_that_starts_during_an_outage_rides_it_out(bucket, store, monkeypatch):
    (bucket / "file").write(b"x")
    sent, statuses = pickle.dumps(bucket), iter([503, 503, 0, 500, 429])
    monkeypatch.setattr(s3, "FIRST_CONTACT_SECONDS", 0)
    store(lambda _: (status := next(statuses, 0)) and error(status, "SlowDown"))
    assert list(pickle.loads(sent).files()) == ["file"]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_a_private_authority_is_trusted_through_aws_ca_bundle(bucket, store, tmp_path):
    common = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
    signed = "-CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    for name, extra in {"ca": "-addext keyUsage=keyCertSign", "server": signed}.items():
        command = f"{common} -subj /CN={name} -out {name}.pem -keyout {name}.key {extra}"
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(tmp_path / "server.pem", tmp_path / "server.key")
    store(tls=tls)
    with pytest.raises(InputError, match=r"not trusted.*AWS_CA_BUNDLE"):
        bucket.files()
    store(tls=tls, CA_BUNDLE=tmp_path / "ca.pem")
    (bucket / "file").write(b"x")
    assert list(bucket.files()) == ["file"] and (bucket / "file").read() == b"x"


def test_an_archived_scan_is_not_blamed_on_the_keys(bucket, store):
    store(lambda request: request.method == "GET" and error(403, "InvalidObjectState"))
    with pytest.raises(InputError, match=r"scan: it is archived.*restore it first$"):
        (bucket / "scan").read()


def test_files_are_deleted_on_a_store_without_bulk_delete(bucket, store):
    store(lambda request: "delete" in request.query and error(400, "InvalidArgument"))
    (bucket / "file").write(b"x")
    (bucket / "file").delete()
    assert not bucket.files()


def test_odd_keys_cost_only_themselves(bucket, store):
    odd = {"sub-1/1": "sub-1//scan", "sub-1/2": "sub-1/./scan", "sub-1/3": "sub-1/folder/"}
    for name in (*odd, "sub-1/scan"):
        (bucket / name).write(b"x")

    def with_odd_keys(request):
        response = request.forward()
        for stored, listed in odd.items():
            response.body = re.sub(stored.replace("/", "(/|%2F)").encode(), listed.encode(), response.body)
        return response

    store(with_odd_keys)
    assert set(bucket.files()) == {"sub-1/scan", "sub-1//scan", "sub-1/./scan"}
    with pytest.raises(InputError, match="sub-1//scan: a key cannot be used"):
        (bucket / "sub-1//scan").read()


def test_unwanted_folders_are_not_listed_and_subjects_are_listed_together(bucket, store):
    wanted = {"sub-1/a", "sub-1-b/a", "sub-10/a", "sub-2/anat/a", "sub.tsv", "sourcedata.txt", "README"}
    for name in (*wanted, "sourcedata/1.dcm", "s/1.dcm", "derivatives/sub-1/a", "sub-2/func/a"):
        (bucket / name).write(b"x")
    answers = []

    def in_pages_of_two(request):
        request.target += "&max-keys=2" * ("list-type" in request.query)
        answers.append(request.forward())
        return answers[-1]

    requests = store(in_pages_of_two)
    assert set(bucket.files(lambda folder: folder.startswith("sub-") and "func" not in folder)) == wanted
    assert not any(b"1.dcm" in answer.body for answer in answers)
    assert len({request.query["prefix"] for request in requests if request.query}) == 2


def ceph(request):
    if '"' in request.headers.get("if-match", ""):
        return error(412, "PreconditionFailed")
    if "if-match" in request.headers:
        request.headers["if-match"] = f'"{request.headers["if-match"]}"'
    return None


def r2(request):
    """It wants the quotes, and gives version ids that mean nothing."""
    if '"' not in request.headers.get("if-match", '"'):
        return error(400, "InvalidArgument")
    request.target = request.target.partition("?versionId")[0]
    response = request.forward()
    response.headers["x-amz-version-id"] = response.headers.get("etag", "none").strip('"')
    return response


def ignoring_conditions(request):
    request.headers = {name: value for name, value in request.headers.items() if not name.startswith("if-")}


@pytest.mark.parametrize("habit", [lambda _: None, ceph, r2, ignoring_conditions])
def test_a_dead_runs_lock_is_taken_over_and_then_kept_fresh(bucket, store, quick_leases, habit):
    (bucket / "lock").write(b"someone else")
    store(habit)
    waits, began = [], time.monotonic()
    with (bucket / "lock").locked(lambda: waits.append(1)) as check:
        assert time.monotonic() - began > lease.STALE_SECONDS
        for _ in range(3):
            content = (bucket / "lock").read()
            eventually(lambda: (bucket / "lock").read() != content, 5)  # noqa: B023
        check()
    assert waits == [1] and not bucket.files()


def test_a_lock_that_was_taken_over_is_noticed_and_left_alone(bucket, quick_leases):
    with (bucket / "lock").locked(lambda: None) as check:
        (bucket / "lock").write(b"someone else")
        with pytest.raises(StorageError, match="taken this lock over"):
            eventually(check, 1)
    assert (bucket / "lock").read() == b"someone else"


def test_a_lock_leaves_no_versions_on_a_versioned_bucket(store, quick_leases):
    versioned, client = new_bucket("versioned"), boto3.client("s3")
    client.put_bucket_versioning(Bucket="versioned", VersioningConfiguration={"Status": "Enabled"})
    requests = store()
    with (versioned / "lock").locked(lambda: None) as check:
        eventually(lambda: sum(request.method == "PUT" for request in requests) > 5, 10)
        check()
    assert not client.list_object_versions(Bucket="versioned").get("Versions") and not versioned.files()
