"""Reconstruction from raw k-space: against BART, on real k-space, by pattern of lines, and in memory.

The model is the one that recipes/t2-raw.yaml trains, or the bundle that QUICKMRI_RAW_MODEL names.
"""

import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nibabel.affines import from_matvec
from scipy import ndimage

from benchmarks.measure import data, main, quickmri
from benchmarks.peer_bart import bart_images
from benchmarks.raw_scanner import write_raw
from infra.storage import locate
from models.kspace import to_image
from models.metrics import image_scores
from models.raw.coils import noise_variance, virtual_coils
from models.raw.lines import pattern_lines
from models.raw.reconstruction import SliceProblem
from models.raw.slices import Lines, RawSlice
from models.recon.sampling import Sampling
from tasks.cohort.pairing import Pair
from tasks.cohort.scans import Scan
from tasks.cohort.volumes import Volume, foreground, read_map, read_slices
from tasks.importing.dense_kspace import read_cfl
from tasks.methods.bundle import open_bundle
from tasks.methods.raw.evaluation import compared
from tasks.methods.raw.exam import open_exam
from tasks.methods.raw.jobs import RawJob, Undersampling
from tasks.raw_scans.scan import open_scan

MODEL = os.getenv("QUICKMRI_RAW_MODEL", "runs/t2-raw/raw")
EXAMS = {
    "glioma": ("glioma/sub-001/anat/sub-001", None),
    "ms-other": ("ms-other/sub-14/anat/sub-14", None),
    "ms-raw": ("ms-raw/sub-12/ses-1/anat/sub-12_ses-1", "reference/ms-raw/sub-12_ses-1_brain.nii.gz"),
}
"""The unseen exams, with a brain mask for the one that is not stripped."""
BART_SLICES = 4


def _truth(name: str) -> tuple[Volume, np.ndarray]:
    stem, mask = EXAMS[name]
    truth = read_slices(locate(data() / f"{stem}_T2w.nii.gz"))
    if mask:
        return truth, read_map(locate(data() / mask))[0].arranged_like(truth.affine).voxels > 0
    return truth, truth.voxels > 0.02 * truth.voxels.max()


def _scorer(truth: np.ndarray, mask: np.ndarray) -> Callable[[np.ndarray], dict[str, float]]:
    """Return the function that scores an image within the mask, after one factor of scale."""

    def scores(image: np.ndarray) -> dict[str, float]:
        inside = image[mask].astype(float)
        found = image_scores(image * np.float32(inside @ truth[mask] / (inside @ inside)), truth, {"": mask})[""]
        return {name: found[name] for name in ("psnr_db", "ssim")}

    return scores


def _best_of_bart(slices: Sequence[RawSlice], score: Callable[[np.ndarray], dict[str, float]]) -> dict[str, Any]:
    images, seconds = defaultdict(list), defaultdict(list)
    for setting, image, cost in (each for raw in slices for each in bart_images(raw)):
        images[setting].append(image)
        seconds[setting].append(cost)
    scores = {setting: score(np.stack(planes)) for setting, planes in images.items()}
    best = max(scores, key=lambda setting: scores[setting]["psnr_db"])
    return scores[best] | {"setting": best, "core_seconds_per_slice": float(np.mean(seconds[best]))}


def against_bart(out: Path) -> dict[str, Any]:
    """Spread lines at ratio 8. A raw file that is already in OUT is kept, so that other coils can be tried."""
    figures = {}
    for name, (stem, _) in EXAMS.items():
        (truth, brain), raw = _truth(name), out / name / "guided/sub-1/anat/sub-1_acq-fast_T2w.mrd"
        if not raw.exists():
            write_raw(raw, truth, pattern_lines("spread", truth.voxels.shape[2], 8))
        shutil.copy(data() / f"{stem}_T1w.nii.gz", raw.with_name("sub-1_T1w.nii.gz"))
        shutil.copytree(raw.parents[2], out / name / "unguided", ignore=shutil.ignore_patterns("*T1w*"))
        images, costs = {"central lines": Sampling.at_ratio(brain.shape, 8).zero_filled(truth.voxels)}, {}
        for cohort in ("guided", "unguided"):
            costs[cohort] = quickmri(
                "infer", out / name / cohort, results := out / name / f"{cohort}-out", "--model", MODEL
            )
            result = read_map(locate(results / "sub-1/anat/sub-1_acq-fast_desc-recon_T2w.nii.gz"))[0]
            images[cohort] = result.arranged_like(truth.affine).voxels
        areas = brain.sum((1, 2)).cumsum()
        chosen = np.searchsorted(areas, areas[-1] * (np.arange(BART_SLICES) + 0.5) / BART_SLICES)
        whole, few = _scorer(truth.voxels, brain), _scorer(truth.voxels[chosen], brain[chosen])
        with open_scan(locate(raw)) as scan:
            grid = np.array(scan.geometry.affine)[:, [2, 0, 1, 3]]
            stored, inside = (truth.with_voxels(each).arranged_like(grid).voxels for each in (truth.voxels, brain))
            numbers = chosen if grid[:3, 0] @ truth.affine[:3, 0] > 0 else len(scan) - 1 - chosen
            bart = _best_of_bart([scan.read(n) for n in numbers], _scorer(stored[numbers], inside[numbers]))
        figures[name] = {
            "whole brain": {each: whole(image) for each, image in images.items()},
            "same slices": {each: few(image[chosen]) for each, image in images.items()} | {"BART": bart},
            "core_seconds_per_slice": {each: cost.core_seconds / len(brain) for each, cost in costs.items()},
        }
    return figures


@torch.inference_mode()
def _unguided(kspace: np.ndarray, ratio: float, pattern: Any) -> dict[str, Any]:
    """Under-sample one real slice of shape (coils, readout, phase), and score it within the head."""
    size = kspace.shape[2]
    full = Lines(to_image(kspace, (1,)).astype(np.complex64), np.arange(size) - size // 2)
    truth = full.root_sum_of_squares(size)
    smooth = ndimage.gaussian_filter(truth, 2)
    score = _scorer(truth[None], ndimage.binary_fill_holes(smooth > 0.25 * np.percentile(smooth, 99))[None])
    raw = RawSlice(full.only(pattern_lines(pattern, size, ratio)), full.only(np.arange(-12, 12)), size)
    coils, zero_filled = (
        virtual_coils(raw, np.eye(len(kspace)) / noise_variance(raw.image) ** 0.5),
        raw.image.root_sum_of_squares(size),
    )
    first = SliceProblem(raw.image, coils, 1, torch.device("cpu")).first_images()[0]
    with open_bundle(MODEL).model() as model:
        problem = SliceProblem(raw.image, coils, float(np.percentile(first[foreground(first)], 99)), model.device)
        images = {
            "zero-filled": zero_filled,
            "linear SENSE": problem.sense(),
            "network": problem.reconstruct(model, None).image,
        }
    bart = {"BART": _best_of_bart([raw], score)} if len(kspace) > 1 else {}
    return {name: score(image[None]) for name, image in images.items()} | bart


def real_kspace(out: Path) -> dict[str, Any]:
    eight = read_cfl(locate(data() / "kspace/eight-coils.cfl")).slices[0]
    figures = {f"eight coils, spread at {ratio}": _unguided(eight, ratio, "spread") for ratio in (4, 8)}
    for path in sorted((data() / "kspace").glob("low-field-*.npz")):
        scores = [_unguided(plane[None], 4, "spread") for plane in np.load(path)["t2w"].transpose(2, 0, 1)]
        figures[f"{path.stem}, spread at 4"] = {
            name: np.mean([each[name]["psnr_db"] for each in scores]) for name in scores[0]
        }
    return figures


def sampling(out: Path) -> dict[str, Any]:
    """Each pattern at ratios 4, 6 and 8, on four slices of `glioma`, whose T1w is aligned as it comes."""
    (whole, brain), figures, bundle = _truth("glioma"), {}, open_bundle(MODEL)
    first, step = 45, 20
    chosen, affine = (
        slice(first, first + 4 * step, step),
        whole.affine @ from_matvec(np.diag([step, 1, 1]), [first, 0, 0]),
    )
    write_raw(path := out / "full.mrd", Volume(whole.voxels[chosen], affine), None)
    t1 = read_slices(locate(data() / f"{EXAMS['glioma'][0]}_T1w.nii.gz")).voxels
    guide = (t1 / np.percentile(t1[brain], 99)).astype(np.float32)[chosen]
    pair, score = (
        Pair(Scan(locate(path), "", {"sub": "1"}, "T2w"), None, None),
        _scorer(whole.voxels[chosen], brain[chosen]),
    )
    for ratio in (4, 6, 8):
        for pattern in ("centre", "regular", "integrated", "spread"):
            with open_exam(RawJob(pair, Undersampling(pattern, ratio)), bundle.card.preprocess) as exam:
                linear, made = compared(bundle, exam, guide)
                images = {"linear SENSE": linear} | {name: each.image for name, each in made.items()}
                figures[f"{pattern} at {ratio}"] = exam.sampling | {name: score(each) for name, each in images.items()}
    return figures


def memory(out: Path) -> dict[str, Any]:
    """32 coils and slices of 320 x 320, with a quarter of the lines."""
    truth, figures = _truth("ms-raw")[0], {}
    for count in (10, 40):
        zoomed = ndimage.zoom(truth.voxels[:count], [1, *(320 / np.array(truth.voxels.shape[1:]))], order=1)
        raw = out / f"{count}/sub-1/anat/sub-1_acq-fast_T2w.mrd"
        write_raw(
            raw, Volume(zoomed, np.diag([3.3, 0.7, 0.7, 1])[[1, 2, 0, 3]]), pattern_lines("spread", 320, 4), coils=32
        )
        figures[f"{count} slices"] = quickmri("infer", out / str(count), out / f"{count}-out", "--model", MODEL)
    return figures


if __name__ == "__main__":
    main(against_bart, real_kspace, sampling, memory)
