"""The pipeline: which stages run, in what order, and on whose output.

cohort ─ preprocess ─┬─ train ─ bundles ─ infer ─ regions, evaluate
         simulate ───┘
"""

from collections.abc import Callable, Iterator
from functools import partial

from flows.cohorts import Cohorts
from flows.config import CohortTraining, RunConfig
from flows.recording import begin_recording, require_room_for_reports
from flows.remote import hand_off
from flows.stages import Stages
from infra.environment import private_folder
from infra.storage import Location, locate
from tasks.format_1.folders import open_folder
from tasks.runner.observer import Observer
from tasks.runner.run import Run
from tasks.runner.status import Row


def _steps(config: RunConfig, stages: Stages) -> Iterator[tuple[str, Callable[[], None]]]:
    trainings = [(f"train {name}", partial(stages.train, name, each), each) for name, each in config.trainings.items()]
    if config.preprocess:
        yield "preprocess", partial(stages.preprocess, config.preprocess)
    yield from ((name, work) for name, work, section in trainings if isinstance(section, CohortTraining))
    if config.simulate:
        yield "simulate", partial(stages.simulate, config.simulate)
    yield from ((name, work) for name, work, section in trainings if not isinstance(section, CohortTraining))
    if config.infer:
        yield "infer", partial(stages.infer, config.infer)
    if config.regions:
        yield "regions", partial(stages.regions, config.regions)
    if config.evaluate:
        yield "evaluate", partial(stages.evaluate, config.evaluate)


def open_run(config: RunConfig, observer: Observer | None = None) -> Run:
    """Return a run that takes over what earlier releases left in its folders."""
    out = locate(config.out)
    work: Location = locate(config.work) if config.work else out / "work"
    return Run(out, config, observer, partial(open_folder, out=out, work=work))


def run_pipeline(config: RunConfig, observer: Observer | None = None) -> list[Row]:
    """Rehearse every stage, so that a refusal comes before the first write, and then run them."""
    with private_folder(), open_run(config, observer) as run:
        cohorts = Cohorts(config, run)
        for _, work in _steps(config, Stages(config, run, cohorts)):
            work()
        require_room_for_reports(run)
        if config.dry_run:
            return cohorts.waiting_rows() + run.rows
        has_work = run.has_work
        begin_recording(run, config)
        run.rows += cohorts.waiting_rows()
        if config.require_gpu and has_work:
            run.engines.start_ray()
        for name, work in _steps(config, Stages(config, run, cohorts)):
            run.observer.stage(name, work)
        return run.rows


def carry_out(config: RunConfig, log: Callable[[str], None], observer: Observer | None = None) -> list[Row]:
    """Run here, or as a job on the Ray cluster that the configuration names. `log` gets that job's lines."""
    return hand_off(config, log) if config.ray_jobs and not config.dry_run else run_pipeline(config, observer)
