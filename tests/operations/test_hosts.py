"""Hosts that allow less than a workstation does."""

import os
import shutil
import subprocess
import sys

from flows.remote import PACKAGES
from infra.storage import locate
from tests.cohorts import anat
from tests.operations.conftest import add_moled_slice
from tests.servers import REPOSITORY, free_port


def test_a_run_under_prefect_needs_no_writable_installation_or_home_and_bypasses_the_proxy(tmp_path):
    """A file stands in the way of each cache and of the home folder, since permissions do not stop root."""
    for name in PACKAGES:
        shutil.copytree(REPOSITORY / name, tmp_path / "site" / name, ignore=lambda *_: ["__pycache__"])
    for source in list((tmp_path / "site").rglob("*.py")):
        source.with_name("__pycache__").touch()
    (tmp_path / "file").touch()
    add_moled_slice(locate(tmp_path / "in"), "1")
    host = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    host |= dict.fromkeys(["HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"], str(tmp_path / "file/home"))
    host |= {"PYTHONPATH": str(tmp_path / "site"), "http_proxy": f"http://127.0.0.1:{free_port()}"}
    config = "out: out\ncohort: in\ninfer: {model: se-moled}\nsimulate: {protocol: se-moled, samples: 2, heads: 2}"
    (tmp_path / "run.yaml").write_text(config)
    command = [sys.executable, "-m", "flows", "run", "run.yaml", "--prefect"]
    done = subprocess.run(command, cwd=tmp_path, env=host, text=True, capture_output=True, timeout=900)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    assert anat(locate(tmp_path / "out"), "1", "acq-moled_desc-recon_T2map.nii.gz").exists()
