"""Commands as whole processes. What they do on S3 needs QUICKMRI_BENCH_S3, an s3:// URL to write under."""

import os
import shutil
import subprocess
import sys
import time
import uuid
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import data, main, quickmri
from infra.environment import cores
from infra.executors import Failure, attempt
from infra.nifti import Geometry, image_bytes, make_image, read_image
from infra.storage import Location, locate
from models.recon.sampling import Sampling
from tasks.cohort.discovery import discover
from tasks.demo.cohort import moled_exam
from tasks.infer.stage import infer_stage
from tasks.methods.bundle import open_bundle
from tasks.methods.options import InferSettings
from tasks.protocols.loading import load_protocol
from tasks.runner.items import Selection, Stage

MODEL = "se-moled"


def _moled_cohort(root: Location, subjects: int, slices: int) -> None:
    protocol = load_protocol(MODEL)
    images, _, affine = moled_exam(1, protocol, min(slices, 7))
    content = image_bytes(make_image(np.tile(images, slices // images.shape[2]), Geometry(affine.tolist())))
    (root / "T2w.json").write_json({"MOLEDProtocol": MODEL, "SliceThickness": 1e3 * protocol.slice_thickness})
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: (root / f"sub-{n}/anat/sub-{n}_acq-moled_T2w.nii.gz").write(content), range(subjects)))


def _write_fast_scan(full: Location, fast: Location) -> None:
    """Write an axial scan as it would look with the central eighth of its phase-encoding lines."""
    voxels, header = read_image(full)
    planes = voxels.astype(np.float32).transpose(2, 0, 1)
    blurred = Sampling.at_ratio(planes.shape, 8).zero_filled(planes).transpose(1, 2, 0)
    fast.write(image_bytes(make_image(blurred, Geometry(header.affine.tolist()))))


def _remove(root: Location) -> None:
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda path: (root / path).delete(), root.files()))


def start(out: Path) -> dict[str, Any]:
    """Time the help, and one exam of each kind from files to report."""
    helps = []
    for _ in range(7):
        began = time.perf_counter()
        subprocess.run([Path(sys.executable).with_name("quickmri"), "--help"], check=True, capture_output=True)
        helps.append(time.perf_counter() - began)
    source, anat = data() / "ms-raw/sub-01/ses-1/anat", out / "in/sub-01/anat"
    _write_fast_scan(locate(source / "sub-01_ses-1_T2w.nii.gz"), locate(anat / "sub-01_acq-fast_T2w.nii.gz"))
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
    _remove(root)
    return seconds


def _bucket() -> Location | None:
    return locate(url) / uuid.uuid4().hex if (url := os.getenv("QUICKMRI_BENCH_S3")) else None


def each(out: Path) -> dict[str, Any]:
    """Time each command on one exam or 100 samples, mostly start-up. Later commands reuse the preprocessing."""
    return {name: _each_command(root) for name, root in (("disk", locate(out)), ("s3", _bucket())) if root}


def demo(out: Path) -> dict[str, Any]:
    return {"cost": quickmri("demo", out)}


@cache
def _inference(cohort: Location) -> Stage[Any]:
    return infer_stage(
        Selection(discover(cohort.url), cohort), open_bundle(MODEL), InferSettings(), cohort.parent / "bare"
    )


def _bare(cohort: Location, number: int) -> float:
    """Map one exam and write its files, with no record or lock, and return the seconds that it took."""
    stage, began = _inference(cohort), time.perf_counter()
    if isinstance(product := attempt(stage.process, stage.entries[number], threads=1), Failure):
        raise RuntimeError(product.reason)
    for path, content in product.files.items():
        (stage.root / path).write(content)
    return time.perf_counter() - began


def throughput(out: Path) -> dict[str, Any]:
    """Time `infer` on 21-slice exams, beside a bare pool of processes that do the same to each."""
    _moled_cohort(locate(out / "in"), subjects := 200, 21)
    began = time.perf_counter()
    with ProcessPoolExecutor(cores(), get_context("spawn")) as pool:
        times = list(pool.map(partial(_bare, locate(out / "in")), range(subjects)))
    bare, ours = time.perf_counter() - began, quickmri("infer", out / "in", out / "out", "--model", MODEL)
    return {
        "exams": subjects,
        "bare_seconds": bare,
        "infer": ours,
        "share": bare / ours.seconds,
        "seconds_per_exam_on_one_core": float(np.median(times)),
    }


def _opening_seconds(page: Path) -> float:
    """Time headless Chromium, from its start to a picture of the first screen."""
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
    """Time one-slice subjects from S3 to S3, and the opening of their downloaded report."""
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
        _remove(root)
    return figures


if __name__ == "__main__":
    main(start, each, demo, throughput, scale)
