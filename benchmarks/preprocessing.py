"""Preprocessing beside ANTsPy, against known motions, and against the references of ms-raw."""

import json
import shutil
from itertools import product
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.affines import apply_affine
from nibabel.processing import conform
from scipy.spatial.transform import Rotation

from benchmarks.measure import data, main, peer, quickmri
from benchmarks.painted_pairs import paint_pair
from models.fields import random_field
from models.metrics import psnr
from tasks.anatomy.prepared import PreparedExam
from tasks.anatomy.recipe import prepare
from tasks.anatomy.settings import PreprocessSettings
from tasks.cohort import pairing
from tasks.cohort.discovery import discover
from tasks.cohort.volumes import read_slices
from tasks.methods.bundle import open_bundle
from tasks.methods.recon.inference import reconstruct_exam

EXAM = "sub-12/ses-1/anat/sub-12_ses-1"
COHORTS = ("ms-raw", "ms-1mm", "ms-other", "glioma")
SLICES_MM = ((1, 1), (1, 5), (3, 4), (5, 5))
"""The thicknesses of the T1w's and the T2w's slices in the painted pairs."""
MOTIONS = {"still": (0, 0), "moved": (30, 15)}
"""In millimetres and degrees."""


def _cohort(out: Path, pairs: dict[str, tuple[Path, Path]]) -> Path:
    out.mkdir(parents=True, exist_ok=True)
    (out / "cohort.csv").write_text(
        "subject,T1w,T2w\n" + "".join(f"{name},{t1},{t2}\n" for name, (t1, t2) in pairs.items())
    )
    return out / "cohort.csv"


def _save(path: Path, voxels: np.ndarray, affine: np.ndarray) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(voxels.astype(np.float32), affine), path)
    return path


def _distance(found: Any, reference: np.ndarray, mask: Any) -> float:
    """Mean millimetres, over the brain, from the rigid transform nearest to the affine reference."""
    points = apply_affine(mask.affine, np.argwhere(mask.get_fdata() > 0)[::50])
    targets = apply_affine(reference, points)
    turn = Rotation.align_vectors(targets - targets.mean(0), points - points.mean(0))[0]
    return float(
        np.linalg.norm(
            apply_affine(found, points) - turn.apply(points - points.mean(0)) - targets.mean(0), axis=1
        ).mean()
    )


def speed(out: Path) -> dict[str, Any]:
    t1, t2 = (data() / f"ms-raw/{EXAM}_{suffix}.nii.gz" for suffix in ("T1w", "T2w"))
    cohort = _cohort(out, {"1": (t1, t2)})
    quickmri("preprocess", cohort, out / "warm-up")  # Compiles, once per installation.
    ours, ants = quickmri("preprocess", cohort, out / "ours"), peer("peer_ants.py", "exam", t1, t2, out)
    total, reference = sum(ants["core_seconds"].values()), data() / "reference/ms-raw/sub-12_ses-1"
    off = _distance(
        ants["T2w_to_T1w"], np.loadtxt(f"{reference}_T2w-to-T1w.txt"), nib.load(f"{reference}_brain.nii.gz")
    )
    return {
        "ours": ours,
        "ants": ants["core_seconds"] | {"total": total},
        "times_faster": total / ours.core_seconds,
        "ants_mm": off,
    }


def accuracy(out: Path) -> dict[str, Any]:
    figures: dict[str, Any] = {"cost": quickmri("preprocess", data() / "ms-raw", out / "plain")}
    motion = np.eye(4)
    motion[:3, :3], motion[:3, 3] = Rotation.from_rotvec([9, -7.2, 9.6], degrees=True).as_matrix(), (18, -18, 15.9)
    shutil.copytree(data() / "ms-raw", out / "in", copy_function=shutil.copyfile)
    for path in (out / "in").rglob("*T1w.nii.gz"):
        _save(path, nib.load(path).get_fdata(), motion @ nib.load(path).affine)
    quickmri("preprocess", out / "in", out / "moved")
    for path in sorted((out / "plain").rglob("*_mask.nii.gz")):
        name, mask = path.name.partition("_desc")[0], nib.load(path)
        reference, figures[name] = np.loadtxt(data() / f"reference/ms-raw/{name}_T2w-to-T1w.txt"), {}
        for case, moved in (("plain", np.eye(4)), ("moved", motion)):
            sidecar = json.loads(next((out / case).rglob(f"{name}_desc-preproc_T1w.json")).read_text())
            figures[name][f"{case}_mm"] = _distance(sidecar["Quality"]["T2w_to_T1w"], moved @ reference, mask)
        if (brain := data() / f"reference/ms-raw/{name}_brain.nii.gz").exists():
            ours, theirs = mask.get_fdata(), nib.load(brain).get_fdata()
            figures[name]["dice"] = float(2 * (ours * theirs).sum() / (ours + theirs).sum())
    return figures


def _pairs(cohort: Path) -> dict[str, pairing.Pair]:
    exams = discover(str(cohort)).exams
    return {exam.name: pairing.pair(exam, pairing.only(pairing.anatomy(exam, "T2w"))) for exam in exams}


def known_motions(out: Path) -> dict[str, Any]:
    """Return the mean error over the brain, in millimetres, of each kind of pair. Each has a label map of its own."""
    label_maps, figures = sorted((data() / "label-maps").glob("*.nii.gz")), {}
    for number, (slices, motion) in enumerate(product(SLICES_MM, MOTIONS), 1):
        painted = paint_pair(label_maps[-number], number, slices, *MOTIONS[motion])
        (folder := out / f"{number}/sub-1/anat").mkdir(parents=True, exist_ok=True)
        for ending, image in painted.images.items():
            nib.save(image, folder / f"sub-1_{ending}.nii")
        description, _ = prepare(_pairs(out / str(number))["sub-1"], PreprocessSettings(brain_extraction=False))
        figures[f"{slices[0]} and {slices[1]} mm, {motion}"] = painted.error_mm(
            np.array(description.figures.T2w_to_T1w)
        )
    return figures


def skipped_registration(out: Path) -> dict[str, Any]:
    """Return by how many decibels the reconstruction of each real exam is better with its registration than without."""
    figures = {}
    with open_bundle("t2-8x").model() as model:
        for name, pair in (each for cohort in COHORTS for each in _pairs(data() / cohort).items()):
            exams = [
                PreparedExam.in_memory(*prepare(pair, PreprocessSettings(registration=on))) for on in (True, False)
            ]
            truth, brain = read_slices(pair.t2.location).voxels, exams[0].read("mask")
            registered, skipped = (psnr(reconstruct_exam(model, exam, True).image, truth, brain) for exam in exams)
            figures[name] = {"moved_mm": exams[0].figures.registration_mm, "better_db": registered - skipped}
    return figures


def restoration(out: Path) -> dict[str, Any]:
    """Known Rician noise and a known bias field, each added to a corrected subject's two images."""
    rng, figures = np.random.default_rng(0), {}
    sources = [
        nib.load(data() / f"ms-1mm/sub-26/anat/sub-26_{suffix}.nii.gz").slicer[20:162, 20:200, 40:130]
        for suffix in ("T1w", "T2w")
    ]
    clean, affine = [image.get_fdata().clip(0) for image in sources], sources[0].affine
    brain, field = (clean[0] > 0) & (clean[1] > 0), 0.15 * random_field(rng, clean[0].shape, 1.5)
    versions = {
        "noisy": [
            np.hypot(v + rng.normal(0, s := 0.08 * v[brain].mean(), v.shape), rng.normal(0, s, v.shape)) for v in clean
        ],
        "biased": [voxels * np.exp(field) for voxels in clean],
    }
    for name, flag in (("noisy", "--no-bias-correction"), ("biased", "--no-denoise")):
        for suffix, voxels in zip(("T1w", "T2w", "desc-brain_mask"), (*versions[name], brain), strict=True):
            mask = _save(out / f"{name}/sub-1/anat/sub-1_{suffix}.nii", voxels, affine)
        quickmri("preprocess", out / name, out / f"{name}-out", flag, "--no-normalise", "--no-registration")
    for suffix, truth, noisy, biased in zip(("T1w", "T2w"), clean, *versions.values(), strict=True):
        peer(
            "peer_ants.py", "restore", *(out / f"{name}/sub-1/anat/sub-1_{suffix}.nii" for name in versions), mask, out
        )
        denoised, corrected = (
            nib.load(out / f"{name}-out/sub-1/anat/sub-1_desc-preproc_{suffix}.nii.gz").get_fdata() for name in versions
        )
        images = {"added": noisy, "ours": denoised, "ants": nib.load(out / "denoised.nii").get_fdata()}
        fields = {
            "added": brain[brain],
            "ours": biased[brain] / corrected[brain],
            "ants": nib.load(out / "field.nii").get_fdata()[brain],
        }
        figures[f"{suffix}_noise_left"] = {
            name: float(np.sqrt(np.mean((v - truth)[brain] ** 2))) for name, v in images.items()
        }
        figures[f"{suffix}_bias_left"] = {
            name: float((np.log(v * 1.0) - field[brain]).std()) for name, v in fields.items()
        }
    return figures


def size(out: Path) -> dict[str, Any]:
    """A pair of the paper's size, and `check` on 2,000 subjects."""
    large = [
        conform(nib.load(data() / f"ms-raw/{EXAM}_{s}.nii.gz"), (336, 336, 261), (0.744, 0.744, 0.7), order=1)
        for s in ("T1w", "T2w")
    ]
    t1, t2 = (_save(out / f"large-{n}.nii.gz", image.get_fdata(), image.affine) for n, image in enumerate(large))
    for number in range(2000):
        (folder := out / f"many/sub-{number}/anat").mkdir(parents=True)
        for suffix, source in (("T1w", t1), ("T2w", t2)):
            (folder / f"sub-{number}_{suffix}.nii.gz").hardlink_to(source)
            (folder / f"sub-{number}_{suffix}.json").write_text('{"PhaseEncodingDirection": "j"}')
    return {
        "large": quickmri("preprocess", _cohort(out, {"1": (t1, t2)}), out / "out"),
        "large_infer": quickmri("infer", out / "cohort.csv", out / "out", "--model", "t2-8x", "--retrospective"),
        "check": quickmri("check", out / "many"),
    }


if __name__ == "__main__":
    main(speed, accuracy, known_motions, skipped_registration, restoration, size)
