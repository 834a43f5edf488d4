"""Real servers on loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import boto3
import botocore.config

REPOSITORY = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
WEED = os.getenv("QUICKMRI_TEST_WEED") or shutil.which("weed")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(condition, seconds=180):
    """Its first true value. Errors count as false."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(Exception):
            if value := condition():
                return value
        time.sleep(0.1)
    value = condition()
    assert value, f"still false after {seconds} s"
    return value


@contextmanager
def running(*command, **options):
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options)
    try:
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(3)
        process.kill()
        process.wait()


class S3:
    """SeaweedFS where it is installed, and moto's server elsewhere."""

    def __init__(self, folder):
        port = free_port()
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        if WEED:
            command = [
                WEED,
                "server",
                f"-dir={folder}",
                "-ip=127.0.0.1",
                "-ip.bind=127.0.0.1",
                "-s3",
                f"-s3.port={port}",
            ]
            command += ["-s3.port.iceberg=0", f"-s3.port.grpc={free_port()}", "-master.telemetry=false"]
            parts = ("master", "volume", "filer")
            command += [f"-{part}.port{kind}={free_port()}" for part in parts for kind in ("", ".grpc")]
            command += ["-master.volumeSizeLimitMB=256", "-volume.max=100"]
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{port}"
        self._command, self._folder = command, folder

    def start(self):
        self._process = subprocess.Popen(
            self._command, cwd=self._folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )

    def stop(self):
        self._process.kill()
        self._process.wait()


@contextmanager
def s3(folder):
    server = S3(folder)
    server.start()
    try:
        client = boto3.client("s3", config=botocore.config.Config(retries={"max_attempts": 0}))
        eventually(lambda: client.create_bucket(Bucket="tests"), 60)
        yield server
    finally:
        server.stop()


class Prefect:
    def __init__(self, folder):
        self.port = free_port()
        self.variables = {
            "PREFECT_HOME": str(folder / "home"),
            "PREFECT_API_URL": f"http://127.0.0.1:{self.port}/api",
            "PREFECT_SERVER_UI_ENABLED": "false",
            "PREFECT_WORKER_QUERY_SECONDS": "2",
            "PREFECT_WORKER_PREFETCH_SECONDS": "0",
            "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "2",
        }

    def listed(self, kind):
        url = f"{self.variables['PREFECT_API_URL']}/{kind}/filter"
        return json.load(
            urllib.request.urlopen(urllib.request.Request(url, b"{}", {"Content-Type": "application/json"}))
        )

    def command(self, *arguments, **variables):
        command = [BIN / "prefect", "--no-prompt", *map(str, arguments)]
        subprocess.run(command, env=os.environ | self.variables | variables, cwd=REPOSITORY, check=True)

    def deploy(self, config):
        self.command("work-pool", "create", "quickmri", "--type", "process")
        self.command("deploy", "--prefect-file", "deploy.yaml", "--all", QUICKMRI_CONFIG=str(config))


@contextmanager
def prefect(folder, *flags):
    server = Prefect(folder)
    start = "server", "start", "--host", "127.0.0.1", "--port", server.port, *flags
    with running(BIN / "prefect", *start, env=os.environ | server.variables):
        eventually(lambda: server.listed("flows") == [])
        yield server
