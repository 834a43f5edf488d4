"""Running a configuration for the command line, and saying how it went."""

import os
import sys
from functools import partial

from flows.config import RunConfig
from infra.environment import private_folder, variables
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
