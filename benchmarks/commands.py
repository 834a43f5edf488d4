"""Commands as whole processes. What they do on S3 needs QUICKMRI_BENCH_S3, an s3:// URL to write under."""

import os
import shutil
import subprocess
import sys
import time
import uuid
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import data, main, quickmri, score
from infra.environment import cores
from infra.executors import Failure, attempt
from infra.nifti import write_image
from infra.storage import Location, locate
from tasks.bundle import open_bundle
from tasks.cohort.discovery import discover
from tasks.cohort.pairing import moled_parts
from tasks.demo.cohort import moled_exam
from tasks.derivatives import Derivatives
from tasks.infer.actors import Map
from tasks.runner import Item

MODEL = "se-moled"
_WORK: list[Map] = []


def _moled_cohort(root: Location, subjects: int, slices: int) -> None:
    images, _, affine = moled_exam(1, open_bundle(MODEL).protocol, min(slices, 7))
    write_image(root / "code/scan.nii.gz", np.tile(images, slices // images.shape[2]), affine)
    (root / "T2w.json").write_json({"MOLEDProtocol": MODEL})
    content = (root / "code/scan.nii.gz").read()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: (root / f"sub-{n}/anat/sub-{n}_acq-moled_T2w.nii.gz").write(content), range(subjects)))


def start(out: Path) -> dict[str, Any]:
    """Help, and one exam of each kind from files to report."""
    helps = []
    for _ in range(7):
        began = time.perf_counter()
        subprocess.run([Path(sys.executable).with_name("quickmri"), "--help"], check=True, capture_output=True)
        helps.append(time.perf_counter() - began)
    source, anat = data() / "ms-raw/sub-01/ses-1/anat", out / "in/sub-01/anat"
    score("undersample", source / "sub-01_ses-1_T2w.nii.gz", anat / "sub-01_acq-fast_T2w.nii.gz")
    shutil.copyfile(source / "sub-01_ses-1_T1w.nii.gz", anat / "sub-01_T1w.nii.gz")
    charles = data() / "moled-files/sub1_stat_02.Charles", out / "imported", "--protocol", "gre-moled-sage"
    raw = data() / "moled-files/multicoil_data_MOLED.mat", out / "raw", "--protocol", MODEL
    return {
        "help_seconds": float(np.median(helps)),
        "infer_ms_raw": quickmri("infer", out / "in", out / "out", "--model", "t2-8x"),
        "again": quickmri("infer", out / "in", out / "out", "--model", "t2-8x"),
        "import_charles": quickmri("import", *charles, "--subject", 1),
        "import_raw": quickmri("import", *raw, "--subject", 1),
        "infer_one_slice": quickmri("infer", out / "raw", out / "mapped", "--model", MODEL),
    }


def _each_command(root: Location) -> dict[str, float]:
    for path in (data() / "ms-raw/sub-03").rglob("*.*"):
        (root / f"in/{path.relative_to(data() / 'ms-raw')}").write(path.read_bytes())
    cohort, work, brief = root / "in", ("--work", root / "work"), ("--steps", 20)
    commands: dict[str, list[object]] = {
        "check": [cohort],
        "preprocess": [cohort, root / "prepared", *work],
        "train recon": [root / "recon", "--cohort", cohort, *brief, *work],
        "infer": [cohort, root / "results", "--model", "t2-8x", "--retrospective", *work],
        "evaluate": [root / "scores", "--cohort", cohort, "--model", "t2-8x", *work],
        "simulate": [root / "simulated", "--protocol", MODEL, "--samples", 100],
        "train mapping": [root / "mapping", "--data", root / "simulated", *brief],
        "protocol": [MODEL],
        "signal": [data() / "oracle/se-moled.seq", data() / "oracle/se-moled.npz", root / "signal.npy"],
        "status": [root / "results"],
        "clean": [root / "results", *work],
    }
    seconds = {name: quickmri(*name.split(), *arguments).seconds for name, arguments in commands.items()}
    root.delete()
    return seconds


def _bucket() -> Location | None:
    return locate(url) / uuid.uuid4().hex if (url := os.getenv("QUICKMRI_BENCH_S3")) else None


def each(out: Path) -> dict[str, Any]:
    """Seconds on one exam or 100 samples, which are mostly start-up. Later commands reuse the preprocessing."""
    return {name: _each_command(root) for name, root in (("disk", locate(out)), ("s3", _bucket())) if root}


def demo(out: Path) -> dict[str, Any]:
    return {"cost": quickmri("demo", out)}


def _bare(out: Path, threads: int, item: Item[Any]) -> float:
    if not _WORK:
        _WORK.append(Map(open_bundle(MODEL), Derivatives(locate(out / "bare"), locate(out / "in")), False))
    began = time.perf_counter()
    if isinstance(result := attempt(_WORK[0], item, threads), Failure):
        raise RuntimeError(result.reason)
    return time.perf_counter() - began


def throughput(out: Path) -> dict[str, Any]:
    """`infer` over 21-slice exams, beside a bare pool of processes that do the same to each."""
    _moled_cohort(locate(out / "in"), subjects := 200, 21)
    began = time.perf_counter()
    items = [Item(exam.name, moled_parts(exam.scans), "") for exam in discover(str(out / "in")).exams]
    with ProcessPoolExecutor(cores(), get_context("spawn")) as pool:
        times = list(pool.map(partial(_bare, out, 1), items))
    bare, ours = time.perf_counter() - began, quickmri("infer", out / "in", out / "out", "--model", MODEL)
    return {
        "exams": subjects,
        "bare_seconds": bare,
        "infer": ours,
        "share": bare / ours.seconds,
        "seconds_per_exam_on_one_core": float(np.median(times)),
    }


def _opening_seconds(page: Path) -> float:
    """Headless Chromium, from its start to a picture of the first screen."""
    flags = (
        "--headless",
        "--no-sandbox",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={page.parent}/profile",
    )
    began = time.perf_counter()
    command = ["chromium", *flags, "--window-size=1400,1000", f"--screenshot={page}.png", page.as_uri()]
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - began


def scale(out: Path) -> dict[str, Any]:
    """One-slice subjects from S3 to S3, and the opening of their downloaded report."""
    if not (bucket := _bucket()):
        return {"skipped": "set QUICKMRI_BENCH_S3"}
    figures = {}
    for subjects in (200, 2000):
        root = bucket / str(subjects)
        _moled_cohort(root / "in", subjects, 1)
        first, again = (quickmri("infer", root / "in", root / "out", "--model", MODEL) for _ in range(2))
        for path in (root / "out").files(lambda folder: folder == "figures"):
            locate(out / f"{subjects}/{path}").write((root / "out" / path).read())
        figures[str(subjects)] = {
            "first": first,
            "again": again,
            "seconds_each": first.seconds / subjects,
            "report_opens_seconds": _opening_seconds(out / f"{subjects}/report.html"),
        }
        root.delete()
    return figures


if __name__ == "__main__":
    main(start, each, demo, throughput, scale)
