"""The Prefect flows that `deploy.yaml` declares. Each stage is one task; reuse is the runner's job, not Prefect's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx
from prefect import flow, get_run_logger, task
from prefect.artifacts import create_markdown_artifact, create_progress_artifact, update_progress_artifact
from prefect.cache_policies import NO_CACHE

from flows.config import EvaluateSection, RunConfig, given, read_config, single
from flows.pipeline import carry_out
from tasks.anatomy.settings import PreprocessSettings
from tasks.methods.mapping.settings import MappingSettings
from tasks.methods.options import InferSettings
from tasks.methods.recon.settings import ReconSettings
from tasks.preprocess.settings import ExportSettings
from tasks.regions.settings import RegionSettings
from tasks.runner.observer import Observer
from tasks.runner.status import Row, exit_code, summary
from tasks.settings import RunOptions
from tasks.simulate.settings import SimulateSettings

_flow = flow(persist_result=False)
_OPTIONS, _PREPROCESS = RunOptions(), PreprocessSettings()


class ItemsFailedError(Exception):
    """Makes a run with failed subjects show as failed."""

    def __init__(self, rows: list[Row]) -> None:
        super().__init__(f"{sum(row.status == 'failed' for row in rows)} of {len(rows)} items failed; see status.tsv")
        self.rows = rows

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.rows,)


class _PrefectObserver(Observer):
    def stage(self, name: str, work: Callable[[], None]) -> None:
        task(name=name, cache_policy=NO_CACHE, persist_result=False)(lambda: work())()

    def say(self, message: str) -> None:
        super().say(message)
        get_run_logger().warning("%s", message)

    @contextmanager
    def progress(self, title: str, total: float, counted: bool = True) -> Iterator[Callable[[float], None]]:
        artifact, shown = create_progress_artifact(0, description=title), 0
        with super().progress(title, total, counted) as on_terminal:

            def show(completed: float) -> None:
                nonlocal shown
                on_terminal(completed)
                if (percent := min(100, int(100 * completed / total))) > shown:
                    with suppress(httpx.HTTPError):  # A busy server must not cost the run.
                        update_progress_artifact(artifact, shown := percent, description=title)  # type: ignore[arg-type]

            yield show


def _execute(config: RunConfig) -> list[Row]:
    rows = carry_out(config, get_run_logger().info, _PrefectObserver())
    lines = summary(rows)
    get_run_logger().info("\n".join(lines))
    # Indented, it is a code block, in which no subject's name can act as markup.
    create_markdown_artifact("\n".join(f"    {line}" for line in lines), description="What this run did")
    if exit_code(rows):
        raise ItemsFailedError(rows)
    return rows


@_flow
def pipeline(config: RunConfig) -> list[Row]:
    """Run the stages of a configuration given in full."""
    return _execute(config)


@_flow
def run(config: str, options: RunOptions = _OPTIONS) -> list[Row]:
    """Run the stages of a configuration file."""
    return _execute(read_config(config, options))


@_flow
def preprocess(
    cohort: str, out: str, settings: ExportSettings | None = None, options: RunOptions = _OPTIONS
) -> list[Row]:
    """Denoise, register, mask, bias-correct and normalise a cohort, on Dask."""
    return _execute(single(out, options, "preprocess", settings=settings, cohort=cohort))


@_flow
def simulate(out: str, settings: SimulateSettings, options: RunOptions = _OPTIONS) -> list[Row]:
    """Simulate a MOLED training set, on Ray."""
    return _execute(single(out, options, "simulate", settings=settings, out=out))


@_flow
def train_recon(
    out: str,
    cohorts: list[str],
    settings: ReconSettings | None = None,
    preprocess: PreprocessSettings = _PREPROCESS,
    options: RunOptions = _OPTIONS,
) -> list[Row]:
    """Train a T2 reconstruction, on Ray Train."""
    return _execute(
        single(out, options, "train", "recon", settings=settings, cohort=cohorts, out=out, preprocess=given(preprocess))
    )


@_flow
def train_mapping(
    out: str, data: str, settings: MappingSettings | None = None, options: RunOptions = _OPTIONS
) -> list[Row]:
    """Train a MOLED mapping, on Ray Train."""
    return _execute(single(out, options, "train", "mapping", settings=settings, data=data, out=out))


@_flow
def infer(
    cohort: str, out: str, model: str, settings: InferSettings | None = None, options: RunOptions = _OPTIONS
) -> list[Row]:
    """Apply a bundle to the new and changed scans of a cohort, on Ray actors."""
    return _execute(single(out, options, "infer", settings=settings, cohort=cohort, model=model))


@_flow
def regions(cohort: str, out: str, settings: RegionSettings | None = None, options: RunOptions = _OPTIONS) -> list[Row]:
    """Measure the maps in OUT by region, on Dask."""
    return _execute(single(out, options, "regions", settings=settings, cohort=cohort))


@_flow
def evaluate(out: str, section: EvaluateSection, options: RunOptions = _OPTIONS) -> list[Row]:
    """Score a bundle, or cross-validate, on Ray actors."""
    return _execute(single(out, options, "evaluate", settings=section, out=out))
