"""What every run leaves in OUT, however it ends: its log, the status table and the report."""

from functools import partial

from flows.config import RunConfig
from infra.logs import captured_log
from tasks.runner.overview import STATUS, Overview
from tasks.runner.run import Run

LOG_FILE = "quickmri.log"
REPORT = "report.html"


def require_room_for_reports(run: Run) -> None:
    """Refuse an OUT that cannot be written to, or that holds somebody else's file under one of these names."""
    for area in (run.out, run.work):
        area.require_writable()
    for path in (STATUS, REPORT, LOG_FILE):
        run.folder(run.out).require_replaceable(path)


def begin_recording(run: Run, config: RunConfig) -> None:
    """End the rehearsal, and have the three files written when the run ends."""
    run.begin()
    run.enter_context(captured_log(partial(_store_log, run)))
    run.callback(_store_status_and_report, run, config)
    run.enter_context(run.engines)


def _store_log(run: Run, text: str) -> None:
    run.locks.require_held()
    run.folder(run.out).store_file(LOG_FILE, run.redacted(text).encode(errors="backslashreplace"))


def _store_status_and_report(run: Run, config: RunConfig) -> None:
    from tasks.report.page import report_page

    if not run.rows:
        return
    run.locks.require_held()
    out = run.folder(run.out)
    overview, finished = Overview.read(run.out).after(run.rows, run.coverage, run.out, run.look_into)
    overview.store(out)
    configuration = config.model_dump(mode="json", exclude_none=True, exclude={"ray_jobs"})
    out.store_file(REPORT, report_page(run.out, overview.rows, finished, configuration))
