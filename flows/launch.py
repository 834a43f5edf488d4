"""Running a configuration for the command line, and saying how it went."""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen

from flows.config import RunConfig
from infra.environment import private_folder, variables
from infra.storage import locate
from tasks.runner.status import CLOSING, Row, exit_code, summary


def _under_prefect(config: RunConfig) -> list[Row]:
    with private_folder(), variables({"PREFECT_LOGGING_LEVEL": os.getenv("PREFECT_LOGGING_LEVEL", "CRITICAL")}):
        from flows.prefect_flows import ItemsFailedError, pipeline

        try:
            return pipeline.with_options(validate_parameters=False)(config)
        except ItemsFailedError as error:
            return error.rows


def launch(config: RunConfig, prefect: bool | None) -> int:
    """Carry out a run and return its exit code. By default it is a Prefect flow run wherever a server is set."""
    from flows.pipeline import carry_out

    tracked = bool(os.getenv("PREFECT_API_URL")) if prefect is None else prefect
    if tracked and not config.dry_run:
        rows = _under_prefect(config)
    else:
        rows = carry_out(config, partial(print, file=sys.stderr, flush=True))
    code = exit_code(rows)
    # A manifest's file names can name patients, so only a terminal shows them, and never a job's or a scheduler's log.
    stream = sys.stderr if code else sys.stdout
    print("\n".join(summary(rows, private=stream.isatty())), file=stream)
    if rows and not config.dry_run:
        print(f"{CLOSING} {config.out}/report.html. Results, status.tsv and quickmri.log lie beside it")
    return code


def run_in_own_process(config: RunConfig) -> list[Row]:
    """Run the command and pass its output on. A run changes its process's folder, signals and thread limits."""
    from flows.pipeline import run_pipeline
    from flows.remote import rows_of_ended_run

    if config.dry_run:
        return run_pipeline(config)
    search_path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.getenv("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "run.json").write_text(config.model_dump_json(exclude_unset=True), "utf-8")
        command, lines = [sys.executable, "-P", "-m", "flows", "run", f"{folder}/run.json"], []
        environment = os.environ | {"PYTHONPATH": search_path}
        with Popen(command, env=environment, stdout=PIPE, stderr=STDOUT, text=True, errors="replace") as process:
            try:
                for line in process.stdout or ():
                    print(line, end="", flush=True)
                    lines.append(line.rstrip())
            except KeyboardInterrupt:
                process.terminate()
                process.communicate()
                raise
    return rows_of_ended_run(locate(config.out), lines)
