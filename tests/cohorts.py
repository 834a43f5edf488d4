"""Small synthetic cohorts."""

import gzip
from functools import cache

import nibabel as nib
import numpy as np

from models.recon.sampling import Sampling
from tasks.demo.cohort import weighted_images
from tasks.synthesis.heads import make_head

SHAPE = (80, 96, 40)
AFFINE = np.array([[2.2, 0, 0, -88], [0, 2.2, 0, -122], [0, 0, 3.5, -56], [0, 0, 0, 1]])
QUICK = {"brain_extraction": False}


@cache
def head(seed):
    return make_head(seed, SHAPE, AFFINE)


@cache
def images(seed):
    return tuple(each.astype(np.float32) for each in weighted_images(np.random.default_rng(seed), head(seed)))


def fast_image(seed, ratio=8):
    return Sampling.at_ratio(SHAPE[:2], ratio).zero_filled(images(seed)[1].transpose(2, 0, 1)).transpose(1, 2, 0)


def save(location, image, affine=AFFINE):
    content = (nib.Nifti1Image(image, affine) if isinstance(image, np.ndarray) else image).to_bytes()
    location.write(gzip.compress(content, 1) if location.name.endswith(".gz") else content)


def load(location):
    return nib.Nifti1Image.from_bytes(gzip.decompress(location.read()))


def anat(root, label, ending):
    return root / f"sub-{label}/anat/sub-{label}_{ending}"


def add_subject(root, label, seed, fast=False):
    save(anat(root, label, "T1w.nii.gz"), images(seed)[0])
    save(
        anat(root, label, "acq-fast_T2w.nii.gz" if fast else "T2w.nii.gz"),
        fast_image(seed) if fast else images(seed)[1],
    )


def run(out, **sections):
    from flows.config import RunConfig
    from flows.pipeline import run_pipeline

    return run_pipeline(RunConfig.model_validate({"out": str(out), **sections}))


def outcomes(rows, stage):
    return {row.item: row.status for row in rows if row.stage == stage}


def reasons(rows):
    return {row.subject: row.reason for row in rows if row.status == "failed"}


def latest_rows(out):
    from tasks.runner.overview import Overview

    return Overview.read(out).latest


def remove(folder):
    for path in folder.files():
        (folder / path).delete()


def contents(folder):
    """Every file but the locks, which a run may take before it refuses."""
    return {path: (folder / path).read() for path in folder.files() if not path.endswith(".quickmri.lock")}


def call(*words):
    """Run a command in this process, and return its exit code."""
    from flows.cli import app

    function, arguments, _ = app.parse_args(list(map(str, words)), exit_on_error=False, print_error=False)
    return function(*arguments.args, **arguments.kwargs) or 0
