import os
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from infra.environment import private_folder, set_defaults
from infra.errors import InputError
from tests.servers import eventually, free_port, running


def test_a_starting_folder_that_vanishes_does_not_hide_how_the_run_ended(tmp_path, monkeypatch):
    (start := tmp_path / "start").mkdir()
    monkeypatch.chdir(start)
    with private_folder() as folder:
        assert Path.cwd() == folder
    assert Path.cwd() == start
    with pytest.raises(InputError, match="the real cause"), private_folder():
        start.rmdir()
        raise InputError("the real cause")


def test_limiting_threads_waits_for_an_import_that_another_thread_has_begun(tmp_path):
    (tmp_path / "torch.py").write_text("import time\ntime.sleep(1)\nset_num_threads = print")
    script = """
import sys, threading, time
from infra.environment import limit_threads
threading.Thread(target=__import__, args=["torch"]).start()
while "torch" not in sys.modules:
    time.sleep(0.01)
limit_threads(3)
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "3\n"


@pytest.mark.parametrize(
    ("before", "after"), [("", "localhost,127.0.0.1"), (".lab", ".lab,localhost,127.0.0.1"), ("*", "*")]
)
def test_calls_to_loopback_bypass_the_users_proxy(before, after, monkeypatch, tmp_path):
    for name, value in {"http_proxy": f"http://127.0.0.1:{free_port()}", "no_proxy": "", "NO_PROXY": before}.items():
        monkeypatch.setenv(name, value)
    set_defaults()
    set_defaults()
    with running(sys.executable, "-m", "http.server", "-b", "127.0.0.1", port := free_port(), cwd=tmp_path):
        assert eventually(lambda: httpx.get(f"http://127.0.0.1:{port}"), 10).status_code == 200
    assert os.environ["NO_PROXY"] == after


def test_prefect_gets_a_home_only_where_the_users_cannot_be_written(tmp_path, monkeypatch):
    monkeypatch.delenv("PREFECT_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    with private_folder():
        assert "PREFECT_HOME" not in os.environ
    monkeypatch.setenv("HOME", str(tmp_path / "not mounted"))
    with private_folder() as folder:
        assert Path(os.environ["PREFECT_HOME"]).parent == folder
