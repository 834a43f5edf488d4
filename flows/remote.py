"""Handing a run to a remote Ray cluster as a job, and following it."""

import shlex
import shutil
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from flows.config import RunConfig
from infra.environment import private_folder, variables
from infra.errors import InputError, StorageError
from infra.storage import DiskLocation, Location, locate
from tasks.runner.overview import Overview
from tasks.runner.status import CLOSING, Row

PACKAGES = ("flows", "tasks", "models", "infra")
POLL_SECONDS = 2
SILENT_SECONDS = 120
"""A cluster that does not answer for this long is given up."""


def _submit(config: RunConfig, command: str) -> tuple[Any, str]:
    """Start the job. It brings this installation's code, and takes its credentials from the cluster."""
    from ray.job_submission import JobSubmissionClient

    with private_folder() as folder, variables({"RAY_ADDRESS": str(config.ray_jobs)}):
        for name in PACKAGES:
            shutil.copytree(Path(__file__).parents[1] / name, folder / name, ignore=lambda *_: ["__pycache__"])
        (folder / "run.json").write_text(config.model_dump_json(exclude={"ray_jobs"}, exclude_unset=True), "utf-8")
        try:
            client = JobSubmissionClient(config.ray_jobs)
            return client, client.submit_job(entrypoint=command, runtime_env={"working_dir": str(folder)})
        except Exception as error:  # Ray raises several kinds, and their text can quote a password in the URL.
            cause = "refused the job; check RAY_AUTH_TOKEN" if "auth" in str(error).lower() else "does not answer"
            raise InputError(f"the Ray cluster of --ray-jobs {cause}") from None


def _follow(client: Any, job: str, log: Callable[[str], None]) -> list[str]:
    """Return the job's whole log once it has ended."""
    shown, heard = 0, time.monotonic()
    while time.monotonic() - heard < SILENT_SECONDS:
        time.sleep(POLL_SECONDS)
        try:
            ended, lines = client.get_job_status(job).is_terminal(), client.get_job_logs(job).splitlines()
        except (OSError, RuntimeError):
            continue
        for line in lines[shown:]:
            log(line)
        if ended:
            return list(lines)
        shown, heard = len(lines), time.monotonic()
    raise StorageError(f"the Ray cluster stopped answering; job {job} may still be running")


def hand_off(config: RunConfig, log: Callable[[str], None]) -> list[Row]:
    out, command = locate(config.out), "python -m flows run run.json --no-prefect"
    with ExitStack() as stack:
        if isinstance(out, DiskLocation):
            (marker := out / f".{uuid.uuid4().hex}.partial").write(b"")
            stack.callback(marker.delete)
            refusal = shlex.quote(f"quickmri: the cluster cannot see {out}; use S3 or a shared disk")
            command = f"test -e {shlex.quote(marker.url)} || {{ echo {refusal}; exit 2; }}; {command}"
        client, job = _submit(config, command)
        try:
            log(f"Submitted Ray job {job}")
            lines = _follow(client, job, log)
        except StorageError:
            raise
        except BaseException:
            client.stop_job(job)
            raise
    return rows_of_ended_run(out, lines, f"Ray job {job}: ")


def rows_of_ended_run(out: Location, lines: Sequence[str], prefix: str = "") -> list[Row]:
    """Return the rows of a run in another process, given its output, or raise the error that it ended with."""
    if not any(line.startswith(CLOSING) for line in lines):  # An older run's table says nothing of this one.
        cause = next((line for line in reversed(lines) if line.startswith("quickmri: ")), "it ended early; see its log")
        raise InputError(prefix + cause.removeprefix("quickmri: "))
    return Overview.read(out).latest
