import subprocess
import sys
from pathlib import Path

import pytest

from infra.environment import private_folder
from infra.errors import InputError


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
