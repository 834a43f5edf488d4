"""The call that carries out a run file."""

import os
from dataclasses import dataclass
from typing import Any

from quickmri._errors import public_call


@dataclass(frozen=True)
class RunOutcome:
    exit_code: int
    """It is 0 when all is done, 1 when some items failed, and 2 when nothing could be done."""
    rows: list[dict[str, str]]
    """What became of each item, with the columns of `status.tsv`."""


def run(config: str | os.PathLike[str], **options: Any) -> RunOutcome:
    """Do what `quickmri run CONFIG` does, in a process of its own. `options` are its flags, such as `dry_run=True`.

    A subject that fails is a row of the outcome. A run that is refused as a whole raises `QuickmriError`.
    """
    with public_call():
        from flows.config import read_config
        from flows.launch import run_in_own_process
        from tasks.runner.status import exit_code
        from tasks.settings import RunOptions

        chosen = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in options.items()
        }
        rows = run_in_own_process(read_config(os.fspath(config), RunOptions(**chosen)))
        return RunOutcome(exit_code(rows), [row.cells() for row in rows])
