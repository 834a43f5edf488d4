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
