"""The `quickmri` command. Heavy libraries are imported by the command that needs them, so help is instant."""

import json
import os
import signal
import sys
from dataclasses import asdict
from typing import Annotated, Any

from cyclopts import App, CycloptsError, Parameter
from pydantic import ValidationError

from flows import exchange_commands, protocol_commands
from flows.config import given, read_config, single
from flows.flags import OPTIONS, PREPROCESS, Flat, Json, Options, Prefect, Preprocess
from flows.launch import launch
from flows.method_commands import FoldSettings, train
from infra.environment import set_defaults
from infra.errors import InputError, reason
from infra.storage import locate
from infra.version import __version__
from tasks.methods.options import EvaluateSettings, InferSettings
from tasks.methods.registry import NAMES, profile_of
from tasks.preprocess.settings import ExportSettings
from tasks.regions.settings import RegionSettings
from tasks.runner.status import summary
from tasks.settings import SHIPPED_BUNDLES, explain
from tasks.simulate.settings import SimulateSettings

app = App(
    name="quickmri",
    version=__version__,
    help="T2-weighted images and T2/T2* maps from fast MRI scans. Research software, not for diagnosis.",
    help_format="plaintext",
    default_parameter=Parameter(
        consume_multiple=True, negative_iterable=(), negative_none=(), allow_leading_hyphen=False
    ),
)
app.register_install_completion_command()
app.command(train)
app.command(exchange_commands.import_command, name="import")
app.command(exchange_commands.export_dicom)
app.command(protocol_commands.protocol)
app.command(protocol_commands.signal)


@app.command
def demo(out: str = "demo-output", /, *, prefect: Prefect = None) -> int:
    """Run both methods from start to end on a synthetic cohort, in about three minutes.

    Example: quickmri demo demo-output
    """
    from flows.demo import run_demo

    return run_demo(locate(out), prefect)


@app.command
def check(
    cohort: str,
    /,
    *,
    participant_label: list[str] | None = None,
    prefer: list[str] | None = None,
    as_json: Json = False,
) -> int:
    """Say what each subject can be used for and what is wrong, from headers alone.

    Example: quickmri check /data/study
    """
    from tasks.cohort.check import check as check_cohort
    from tasks.cohort.discovery import discover

    findings = check_cohort(discover(cohort, participant_label or ()), prefer or ())
    troubled = sum(bool(finding.problems) for finding in findings)
    if as_json:
        print(json.dumps([asdict(finding) for finding in findings], indent=2))
    else:
        for finding in findings:
            name = f"sub-{finding.subject}" + (f" ses-{finding.session}" if finding.session else "")
            remarks = [f"problem: {each}" for each in finding.problems] + [f"doubt: {each}" for each in finding.doubts]
            print(f"{name}: {', '.join(finding.uses) or 'unusable'}", *remarks, sep="\n  ")
        print(f"{len(findings)} exams, {troubled} with problems")
    return 0 if not troubled else 1 if any(finding.uses for finding in findings) else 2


@app.command
def preprocess(
    cohort: str,
    out: str,
    /,
    *,
    settings: Annotated[ExportSettings | None, Parameter(name="*", group="Preprocessing")] = None,
    options: Options = OPTIONS,
    prefect: Prefect = None,
) -> int:
    """Denoise, register, mask, bias-correct and normalise each T1w and T2w pair.

    Example: quickmri preprocess /data/study s3://results/study
    """
    return launch(single(out, options, "preprocess", settings=settings, cohort=cohort), prefect)


@app.command
def simulate(
    out: str, /, *, settings: Annotated[SimulateSettings, Flat], options: Options = OPTIONS, prefect: Prefect = None
) -> int:
    """Simulate a MOLED training set.

    Example: quickmri simulate simulated --protocol se-moled --samples 5000
    """
    return launch(single(out, options, "simulate", settings=settings, out=out), prefect)


_MODEL_HELP = f"A training run's OUT/model, or a shipped bundle: {', '.join(SHIPPED_BUNDLES)}."


@app.command
def infer(
    cohort: str,
    out: str,
    /,
    *,
    model: Annotated[str, Parameter(help=_MODEL_HELP)],
    settings: Annotated[InferSettings | None, Flat] = None,
    options: Options = OPTIONS,
    prefect: Prefect = None,
) -> int:
    """Reconstruct or map a cohort's scans, as the model decides.

    Example: quickmri infer /data/study results --model t2-8x
    """
    return launch(single(out, options, "infer", settings=settings, cohort=cohort, model=model), prefect)


@app.command
def regions(
    cohort: str,
    out: str,
    /,
    *,
    settings: Annotated[RegionSettings | None, Flat] = None,
    options: Options = OPTIONS,
    prefect: Prefect = None,
) -> int:
    """Measure the maps that infer wrote to OUT, by region, into OUT/regions.tsv.

    Example: quickmri regions /data/study results --atlas atlas_dseg.nii.gz
    """
    return launch(single(out, options, "regions", settings=settings, cohort=cohort), prefect)


@app.command
def evaluate(
    out: str,
    /,
    *,
    model: Annotated[str | None, Parameter(help=_MODEL_HELP)] = None,
    cohort: Annotated[str | None, Parameter(help="Full T1w and T2w pairs, for a reconstruction.")] = None,
    data: Annotated[str | None, Parameter(help="A simulated set, for a mapping.")] = None,
    settings: Annotated[EvaluateSettings | None, Flat] = None,
    training: Annotated[FoldSettings | None, Parameter(name="*", group="Training the folds")] = None,
    preprocess: Preprocess = PREPROCESS,
    options: Options = OPTIONS,
    prefect: Prefect = None,
) -> int:
    """Score a model beside its baseline, or cross-validate a way of training.

    Example: quickmri evaluate scores --cohort /data/held-out --model t2-8x
    """
    inputs: dict[str, Any] = {
        "cohort": cohort,
        "data": data,
        "model": model or [],
        "out": out,
        "preprocess": given(preprocess),
    }
    method = next(name for name in NAMES if profile_of(name).trains_on == ("data" if data else "cohort"))
    return launch(single(out, options, "evaluate", settings=settings, **inputs, **{method: given(training)}), prefect)


@app.command
def run(config: str, /, *, options: Options = OPTIONS, prefect: Prefect = None) -> int:
    """Run the stages of a YAML file, each on the output of the one before.

    Example: quickmri run study.yaml --dry-run
    """
    return launch(read_config(config, options), prefect)


@app.command
def status(out: str, /, *, as_json: Json = False) -> int:
    """Show the state of everything in OUT. It exits as the latest run did, and with 1 while an earlier failure stands.

    Example: quickmri status results --json
    """
    from tasks.runner.overview import STATUS, Overview

    overview = Overview.read(locate(out))
    if not (rows := overview.rows):
        raise InputError(f"{locate(out)} holds no {STATUS}: nothing has run there")
    print(json.dumps([row.cells() for row in rows], indent=2) if as_json else "\n".join(summary(rows, most=len(rows))))
    return overview.exit_code


@app.command
def clean(out: str, /, *, work: str | None = None, dry_run: bool = False) -> None:
    """Remove work data that no finished item uses, and checkpoints of unfinished trainings.

    Example: quickmri clean results --dry-run
    """
    from tasks.clean import clean as clean_up
    from tasks.runner.observer import Observer

    removed = clean_up(locate(out), locate(work) if work else locate(out) / "work", dry_run, Observer().say)
    print(*removed, f"{'Would free' if dry_run else 'Freed'} {sum(removed.values()) / 1e6:.1f} MB", sep="\n")


def _message(error: Exception) -> str:
    for cause in (error, error.__cause__, error.__context__):
        if isinstance(cause, ValidationError):
            return explain(cause)
    return str(error) if isinstance(error, CycloptsError) else reason(error)


def main() -> None:
    set_defaults()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up as after Ctrl-C.
    try:
        command, arguments, _ = app.parse_args(print_error=False, exit_on_error=False)
        code = command(*arguments.args, **arguments.kwargs)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("quickmri: interrupted; the same command continues from here", file=sys.stderr)
        code = 130
    except BrokenPipeError:  # The reader has seen enough, as `head` has.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = 128 + signal.SIGPIPE
    except Exception as error:
        if os.getenv("QUICKMRI_TRACEBACK"):
            raise
        print(f"quickmri: {_message(error)}", file=sys.stderr)
        code = 2
    sys.exit(code or 0)
