"""The demo: make a synthetic cohort, run every stage of both methods on it, and score the results."""

from flows.config import RunConfig
from flows.launch import launch
from infra.errors import InputError
from infra.records import digest
from infra.storage import Location
from infra.version import __version__
from tasks.demo.cohort import Subject, WriteSubject
from tasks.protocols.loading import load_protocol
from tasks.runner import Item, Run, Stage
from tasks.settings import RunOptions

PROTOCOL = "gre-moled-sage"
# The simulation's built-in heads have other seeds, so the mapping never sees the test subject either.
SUBJECTS = (Subject("01", 901, held_out=False), Subject("02", 902, held_out=False), Subject("03", 903, held_out=True))


def run_demo(out: Location, prefect: bool | None) -> int:
    print("The demo's subjects are synthetic, and its models are trained for seconds: not for real scans.", flush=True)
    cohort, protocol = out / "cohort", load_protocol(PROTOCOL)
    with Run(out, RunOptions()) as run:
        run.begin()
        stage = Stage("cohort", WriteSubject(cohort, protocol), "inline", cohort, run.records_for("cohort", cohort))
        items = [
            Item(f"sub-{each.label}", each, digest(__version__, each.seed), subject=each.label) for each in SUBJECTS
        ]
        if len(run.execute(stage, items)) < len(items):
            raise InputError(next(row.reason for row in run.rows if row.status == "failed"))
    config = {
        "out": out.url,
        "cohort": (cohort / "train").url,
        "preprocess": {},
        "simulate": {"protocol": PROTOCOL, "samples": 400, "heads": 4},
        "train": {"recon": {"minutes": 0.4}, "mapping": {"minutes": 0.8, "pretrain": True}},
        "infer": {"cohort": (cohort / "test").url},
    }
    if code := launch(RunConfig.model_validate(config), prefect):
        return code
    from tasks.demo.results import present

    table, better = present(out, cohort, SUBJECTS[-1].label, protocol)
    print("\nOn a synthetic subject that was left out of training:", *table, sep="\n  ")
    print(f"Inputs, results and truth: {out / 'demo.png'}")
    return 0 if better else 1
