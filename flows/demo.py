"""The demo: make a synthetic cohort, run every stage of both methods on it, and score the results."""

from flows.config import RunConfig
from flows.launch import launch
from flows.pipeline import open_run
from flows.recording import require_room_for_reports
from infra.errors import InputError
from infra.ownership import store_named_file
from infra.storage import Location
from models.physics.protocol import Protocol
from tasks.demo.cohort import Subject, cohort_stage
from tasks.derivatives import require_own_dataset
from tasks.protocols.loading import load_protocol

PROTOCOL = "gre-moled-sage"
PICTURE = "demo.png"
# The simulation's built-in heads have other seeds, so the mapping never sees the test subject either.
SUBJECTS = (Subject("01", 901, held_out=False), Subject("02", 902, held_out=False), Subject("03", 903, held_out=True))


def _write_cohort(config: RunConfig, root: Location, protocol: Protocol) -> None:
    """Make the cohort. Any other scan in its folder is refused, since the demo would train on it."""
    with open_run(config) as run:
        require_own_dataset(run.folder(run.out))
        require_room_for_reports(run)
        run.folder(run.out).require_replaceable(PICTURE)
        cohort, present = run.folder(root), root.files(lambda folder: folder.startswith(("train", "test", "truth")))
        cohort.require_free((path for path in present if "/" in path and "/." not in path), cohort.records)
        run.begin()
        if len(run.complete(cohort_stage(SUBJECTS, protocol, root))) < len(SUBJECTS):
            raise InputError(next(row.reason for row in run.rows if row.status == "failed"))


def run_demo(out: Location, prefect: bool | None) -> int:
    print("The demo's subjects are synthetic, and its models are trained for seconds: not for real scans.", flush=True)
    cohort, protocol = out / "cohort", load_protocol(PROTOCOL)
    config = RunConfig.model_validate(
        {
            "out": out.url,
            "cohort": (cohort / "train").url,
            "preprocess": {},
            "simulate": {"protocol": PROTOCOL, "samples": 400, "heads": 4},
            "train": {"recon": {"minutes": 0.4}, "mapping": {"minutes": 0.8, "pretrain": True}},
            "infer": {"cohort": (cohort / "test").url},
        }
    )
    _write_cohort(config, cohort, protocol)
    if code := launch(config, prefect):
        return code
    from tasks.demo.results import present

    table, picture, better = present(out, cohort, SUBJECTS[-1].label, protocol)
    store_named_file(out / PICTURE, picture)
    print("\nOn a synthetic subject that was left out of training:", *table, sep="\n  ")
    print(f"Inputs, results and truth: {out / PICTURE}")
    return 0 if better else 1
