import os
import subprocess
import sys
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from infra.environment import set_defaults
from infra.executors import inline
from infra.storage import locate
from tasks.runner.engines import Engines
from tasks.trainer.loop import train
from tests import servers

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.explicit, Phase.generate],
)
settings.load_profile("quick")
set_defaults()
for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "PREFECT_API_URL", "RAY_ADDRESS"):
    os.environ.pop(name, None)
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="test-access-key",
    AWS_SECRET_ACCESS_KEY="test-secret-key",
    AWS_DEFAULT_REGION="us-east-1",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Keeps Ray on loopback. It reads this on import, before any fixture.
)


@pytest.fixture(scope="session")
def data():
    if "QUICKMRI_TEST_DATA" not in os.environ:
        pytest.skip("needs real scans: set QUICKMRI_TEST_DATA")
    return Path(os.environ["QUICKMRI_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with servers.s3(tmp_path_factory.mktemp("s3")) as process:
        yield process


@pytest.fixture
def bucket(s3_server):
    return locate(f"s3://tests/{uuid.uuid4().hex}")


@pytest.fixture(params=["disk", "s3"])
def place(request, tmp_path):
    return locate(tmp_path) if request.param == "disk" else request.getfixturevalue("bucket")


@contextmanager
def in_this_process():
    """Items and training run in this process. The executors, and whole runs on them, have tests of their own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engines, "executor", lambda *_: inline)
        patch.setattr(Engines, "start_ray", lambda _: None)
        patch.setattr(
            "tasks.train.launch.launch", lambda job, *_: train(job, torch.device("cpu"), torch.get_num_threads())
        )
        yield


@pytest.fixture(scope="module")
def no_cluster():
    with in_this_process():
        yield


@pytest.fixture(scope="session")
def quickmri():
    """The installed command, as a process of its own."""

    def run(*arguments, cwd=None, **variables):
        command = [Path(sys.executable).with_name("quickmri"), *map(str, arguments)]
        return subprocess.run(command, cwd=cwd, env=os.environ | variables, text=True, capture_output=True, timeout=400)

    return run


@pytest.fixture
def root(tmp_path):
    return locate(tmp_path)


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    """A folder whose `out` holds a simulated set, a briefly trained model of each method, and their scores."""
    from tasks.runner.status import exit_code
    from tests.cohorts import QUICK, add_subject, run
    from tests.study import PROTOCOL

    root = locate(tmp_path_factory.mktemp("study"))
    add_subject(root / "in", "1", 1)
    train = {"recon": {"steps": 120, "network": "compact", "preprocess": QUICK}, "mapping": {"steps": 60, "batch": 4}}
    simulate = {"protocol": PROTOCOL, "samples": 30, "heads": 3}
    with in_this_process():
        rows = run(root / "out", cohort=(root / "in").url, simulate=simulate, train=train, evaluate={})
    assert exit_code(rows) == 0, rows
    return root
