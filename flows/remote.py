"""Handing a run to a remote Ray cluster as a job, and following it."""

import shutil
import time
from collections.abc import Callable
from pathlib import Path

from flows.config import RunConfig
from infra.environment import private_folder, variables
from infra.errors import InputError, StorageError
from infra.storage import locate
from tasks.status import Row, read_status

PACKAGES = ("flows", "tasks", "models", "infra")
POLL_SECONDS = 2
SILENT_SECONDS = 120
"""A cluster that does not answer for this long is given up."""


def hand_off(config: RunConfig, log: Callable[[str], None]) -> list[Row]:
    """The job brings this installation's code. It takes its credentials from the cluster, never from here."""
    from ray.job_submission import JobSubmissionClient

    with private_folder() as folder, variables({"RAY_ADDRESS": str(config.ray_jobs)}):
        for name in PACKAGES:
            shutil.copytree(
                Path(__file__).parents[1] / name, folder / name, ignore=shutil.ignore_patterns("__pycache__")
            )
        (folder / "run.json").write_text(config.model_dump_json(exclude={"ray_jobs"}, exclude_none=True))
        try:
            client = JobSubmissionClient(config.ray_jobs)
            job = client.submit_job(
                entrypoint="python -m flows run run.json --no-prefect", runtime_env={"working_dir": str(folder)}
            )
        except (OSError, ValueError, RuntimeError) as error:
            cause = "refused the job; check RAY_AUTH_TOKEN" if "auth" in str(error).lower() else "does not answer"
            raise InputError(f"the Ray cluster of --ray-jobs {cause}") from None
    log(f"Submitted Ray job {job}")
    shown, heard, info = 0, time.monotonic(), None
    try:
        while info is None or not info.status.is_terminal():
            time.sleep(POLL_SECONDS)
            try:
                info, lines, heard = client.get_job_info(job), client.get_job_logs(job).splitlines(), time.monotonic()
            except (OSError, RuntimeError):
                if time.monotonic() - heard > SILENT_SECONDS:
                    raise StorageError(f"the Ray cluster stopped answering; job {job} may still be running") from None
                continue
            for line in lines[shown:]:
                log(line)
            shown = len(lines)
    except StorageError:
        raise
    except BaseException:
        client.stop_job(job)
        raise
    # An older run's table says nothing of this one. The job ends with this line only after writing its own.
    if not any(line.startswith("Look at ") for line in lines):
        cause = next((line for line in reversed(lines) if line.startswith("quickmri: ")), f"it ended as {info.status}")
        raise InputError(f"Ray job {job}: {cause.removeprefix('quickmri: ')}")
    return read_status(locate(config.out))
