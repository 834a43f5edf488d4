import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import models
from models.engine import BATCH_PIXELS, in_batches


def test_a_halved_batch_stays_halved_and_no_image_is_lost(monkeypatch):
    monkeypatch.setitem(BATCH_PIXELS, "cuda", 800)
    tried, done = [], []

    def small_memory(batch):
        tried.append(batch.stop - batch.start)
        if tried[-1] > 3:
            raise torch.OutOfMemoryError
        done.extend(range(batch.start, batch.stop))

    for _ in range(2):
        in_batches(torch.device("cuda"), 9, 100, small_memory)
    assert tried == [8, 4, *[2, 2, 2, 2, 1] * 2] and done == [*range(9)] * 2


def test_one_image_that_does_not_fit_is_an_error(monkeypatch):
    def no_memory(_):
        raise torch.OutOfMemoryError

    monkeypatch.setitem(BATCH_PIXELS, "cuda", 800)
    with pytest.raises(torch.OutOfMemoryError):
        in_batches(torch.device("cuda"), 9, 100, no_memory)


def test_compiled_loops_run_where_no_cache_can_be_written(tmp_path):
    """A file stands in the way of each cache folder, since permissions do not stop root."""
    shutil.copytree(Path(models.__file__).parent, tmp_path / "models", ignore=lambda *_: ["__pycache__"])
    sources = {path.relative_to(tmp_path): path.read_text() for path in tmp_path.rglob("*.py")}
    for path in sources:
        (tmp_path / path).with_name("__pycache__").touch()
    imports = [
        ".".join(path.with_suffix("").parts) for path, text in sources.items() if "numba" in text or "compiled" in text
    ]
    (tmp_path / "script.py").write_text(
        f"import {', '.join(imports)}\nprint(models.compiled.compiled()(lambda x: 2 * x)(21))"
    )
    (blocked := tmp_path / "__pycache__").touch()
    homeless = os.environ | dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked))
    assert subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, env=homeless) == b"42\n"
