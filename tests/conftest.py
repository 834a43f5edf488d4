import os
import shutil
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import boto3
import botocore.config
import pytest
from hypothesis import HealthCheck, settings

from infra.environment import set_defaults
from infra.executors import inline
from infra.storage import locate
from tasks.runner import Run

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
set_defaults()
for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3", "PREFECT_API_URL", "RAY_ADDRESS"):
    os.environ.pop(name, None)
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="test-access-key",
    AWS_SECRET_ACCESS_KEY="test-secret-key",
    AWS_DEFAULT_REGION="us-east-1",
)
WEED = os.getenv("QUICKMRI_TEST_WEED") or shutil.which("weed")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(scope="session")
def data():
    if "QUICKMRI_TEST_DATA" not in os.environ:
        pytest.skip("needs real scans: set QUICKMRI_TEST_DATA")
    return Path(os.environ["QUICKMRI_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """SeaweedFS where it is installed, and moto's server elsewhere."""
    port, folder = free_port(), tmp_path_factory.mktemp("s3")
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    if WEED:
        command = [WEED, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3", "-s3.port.iceberg=0"]
        command += [f"-s3.port={port}", f"-s3.port.grpc={free_port()}", "-master.telemetry=false"]
        command += [
            f"-{part}.port{kind}={free_port()}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")
        ]
        command += ["-master.volumeSizeLimitMB=256", "-volume.max=100"]
    os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{port}"
    server = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    client = boto3.client("s3", config=botocore.config.Config(retries={"max_attempts": 0}))
    try:
        for attempts_left in reversed(range(200)):
            try:
                client.create_bucket(Bucket="tests")
                break
            except Exception:
                if not attempts_left:
                    raise
                time.sleep(0.3)
        yield
    finally:
        server.kill()
        server.wait()


@pytest.fixture
def bucket(s3_server):
    return locate(f"s3://tests/{uuid.uuid4().hex}")


@pytest.fixture(params=["disk", "s3"])
def place(request, tmp_path):
    return locate(tmp_path) if request.param == "disk" else request.getfixturevalue("bucket")


@pytest.fixture
def no_cluster(monkeypatch):
    """Items run in this process. The executors and whole runs on them have tests of their own."""
    monkeypatch.setattr(Run, "_executor", lambda *_: inline)


@pytest.fixture(scope="session")
def quickmri():
    """The installed command, as a process of its own."""

    def run(*arguments, cwd=None, **variables):
        command = [Path(sys.executable).with_name("quickmri"), *map(str, arguments)]
        return subprocess.run(command, cwd=cwd, env=os.environ | variables, text=True, capture_output=True, timeout=400)

    return run
