"""Accuracy of the reconstruction, on subjects unseen in training. Budgets are in steps of one worker."""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from scipy import ndimage

from benchmarks.measure import data, main, score, stages
from infra.storage import locate
from infra.tables import read_table
from models.engine import tuned
from models.kspace import fit_matrix, to_image
from models.metrics import psnr
from models.recon.lesions import measure_lesions
from models.recon.sampling import Sampling
from models.recon.volumes import keep_measured_band, reconstruct
from tasks.anatomy.prepared import PreparedExam
from tasks.anatomy.recipe import prepare
from tasks.anatomy.settings import PreprocessSettings
from tasks.cohort import pairing
from tasks.cohort.discovery import discover
from tasks.methods.bundle import open_bundle
from tasks.methods.recon.inference import reconstruct_exam

MODEL = "t2-8x"
DENSE = {"network": "dense-unet-small", "steps": 1100, "batch": 2, "caution": 0}
UNSEEN = {
    "sub-001": "glioma",
    "sub-14": "ms-other",
    "sub-19": "ms-1mm",
    "sub-12_ses-1": "ms-raw",
    "sub-12_ses-2": "ms-raw",
}
"""The exams that the shipped model was not trained on, with their cohorts."""
SCANNERS: dict[str, list[str]] = {
    "12-bit": [],
    **{window: ["--window", window] for window in ("fermi", "hamming", "hann")},
    "coarse": ["--coarse"],
    "shaded": [],
    **{f"ratio-{ratio}": ["--ratio", str(ratio)] for ratio in (2, 4, 12)},
}
"""The arguments of make_scan.py for each kind of fast scan."""


def _gains(out: Path, cohort: str, **evaluate: Any) -> dict[str, Any]:
    """Over zero-filling, by scan and region."""
    section = {"lesions": str(data() / f"reference/{cohort}")} if cohort != "ms-raw" else {}
    stages(out, work=str(out.parents[1] / "work"), cohort=str(data() / cohort), evaluate=section | evaluate)
    gains: dict[str, Any] = {}
    for row in read_table(locate(out / "evaluation/scores-recon.tsv")):
        name, sign = f"{row['scan']} {row['region']}", 1 if row["method"] == "network" else -1
        gains[name] = gains.get(name, 0) + sign * float(row["psnr_db"])
    return gains


def _exam(out: Path, subject: str) -> PreparedExam:
    return PreparedExam.open(locate(next((out.parent / "work/preprocess").glob(f"sub-{subject}[-_]*.zarr"))))


def _one_fold(out: Path, **settings: Any) -> dict[str, Any]:
    train = {"recon": settings | {"participant_label": ["07", "19"]}}
    stages(out, work=str(out.parents[1] / "work"), workers=1, cohort=str(data() / "ms-1mm"), train=train)
    return _gains(out, "ms-1mm", model=str(out / "recon"), participant_label="26")


def paper(out: Path) -> dict[str, Any]:
    return {"dense-unet": _gains(out / "both", "ms-1mm", cross_validate=True, recon=DENSE)}


def engine(out: Path) -> dict[str, Any]:
    """What the engine's precision costs a trained Dense-Unet: a fold of `paper`, on 20 slices of its test subject."""
    bundle = open_bundle(str(out.parent / "paper/both/evaluation/folds/dense-unet-small_both_8x_26"))
    exam = _exam(out, "26")
    volumes = exam.levelled("t1"), exam.levelled("fast"), exam.levelled("t2"), exam.read("mask")
    t1, fast, truth, brain = (each[80:100] for each in volumes)
    models: dict[str, Any] = {"eager_db": bundle.load().eval(), "engine_db": tuned(bundle.load())}
    return {name: psnr(reconstruct(each, t1, fast, exam.sampling).image, truth, brain) for name, each in models.items()}


def ablations(out: Path) -> dict[str, Any]:
    """On one fold. A step of the U-net costs three of the Dense-Unet, so their times are equal."""
    return {
        "t2 alone": _one_fold(out / "t2", **DENSE, inputs="t2"),
        "unet": _one_fold(out / "unet", **DENSE | {"network": "unet", "steps": 350}),
    }


def _file(root: Path, exam: str, ending: str) -> Path:
    return root / exam.replace("_", "/") / f"anat/{exam}_{ending}.nii.gz"


def _voxels(path: Path) -> np.ndarray:
    return np.asarray(nib.load(path).dataobj, np.float32)


def _inferred(out: Path, exam: str) -> Path:
    """Run `infer` on the fast scan in `out`/in, beside the exam's T1w, and return the result's path."""
    shutil.copyfile(_file(data() / UNSEEN[exam], exam, "T1w"), _file(out / "in", exam, "T1w"))
    stages(out / "out", work=str(out.parents[1] / "work"), cohort=str(out / "in"), infer={"model": MODEL})
    return _file(out / "out", exam, "acq-fast_desc-recon_T2w")


def _lesion_figures(images: dict[str, np.ndarray], truth: Path, mask: Path, covered: np.ndarray) -> dict[str, Any]:
    """Measure the lesions of an axial exam. A share is the contrast in the result over that in zero-filling."""
    full, lesions = _voxels(truth).T, _voxels(mask).T > 0
    spacing_mm = np.array(nib.load(truth).header.get_zooms()[::-1])
    found = measure_lesions({name: each.T for name, each in images.items()}, full, lesions, full > 0, spacing_mm)
    kept = [(each.kept["result"], each.kept["fast"]) for each in found if each.kept and each.volume_mm3 > 30]
    shares = [result / fast for result, fast in kept if fast > 0]  # Ringing can turn a faint lesion's contrast over.
    return {
        "lesion_coverage": float(covered.T[lesions].mean()),
        "lesions_over_30_mm3": len(kept),
        "under_90_percent": sum(result < 0.9 * fast for result, fast in kept),
        "least_and_median_share": [min(shares), float(np.median(shares))],
        "least_kept": min(kept)[0],
    }


def unseen(out: Path) -> dict[str, Any]:
    """Score `infer` at one eighth by the independent scorer, with the interval's coverage and the real lesions."""
    figures = {}
    for exam, cohort in UNSEEN.items():
        truth, fast = _file(data() / cohort, exam, "T2w"), _file(out / exam / "in", exam, "acq-fast_T2w")
        masks, lesions = (list(data().glob(f"reference/{cohort}/{exam}_{kind}.*")) for kind in ("brain", "lesions"))
        score("undersample", truth, fast)
        result, full = _inferred(out / exam, exam), _voxels(truth).clip(0)
        images = {"result": _voxels(result), "fast": _voxels(fast)}
        half_width = _voxels(result.with_name(result.name.replace("desc-recon", "desc-uncertainty")))
        covered = np.abs(images["result"] - full) <= half_width
        brain = _voxels(masks[0]) > 0 if masks else full > 0.02 * full.max()
        figures[exam] = score("recon", truth, fast, result, *masks) | {"coverage": float(covered[brain].mean())}
        for mask in lesions:
            figures[exam] |= _lesion_figures(images, truth, mask, covered)
    return figures


def _shaded(source: Path, target: Path) -> Path:
    """Write a scan whose brightness doubles from the back of the brain to its front."""
    image, voxels = nib.load(source), _voxels(source)
    rows = np.flatnonzero(voxels.any((0, 2)))
    shading = np.interp(np.arange(voxels.shape[1]), rows[[0, -1]], [1, 2])
    target.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(np.float32(voxels * shading[:, None]), image.affine), target)
    return target


def scanners(out: Path) -> dict[str, Any]:
    """Score `infer` on `glioma` as scanners deliver it. Gains are over ideal zero-filling at one eighth."""
    exam, figures = "sub-001", {}
    plain = _file(data() / UNSEEN[exam], exam, "T2w")
    for name, arguments in SCANNERS.items():
        truth = _shaded(plain, out / name / "truth.nii.gz") if name == "shaded" else plain
        fast = _file(out / name / "in", exam, "acq-fast_T2w")
        subprocess.check_call([sys.executable, data().parent / "make_scan.py", "image", truth, fast, *arguments])
        figures[name] = {"gain_db": score("scaled", truth, _inferred(out / name, exam))["gain_db"]}
        if name.startswith("ratio"):
            figures[name]["own_zero_filling_db"] = score("scaled", truth, fast)["gain_db"]
    return figures


def _low_field_gain(model: Any, t1: np.ndarray, t2_kspace: np.ndarray, ratio: float) -> float:
    """Return the gain within the head. The slices are no neighbours, so each is a volume of its own."""
    truth, sampling = np.abs(to_image(t2_kspace)), Sampling.at_ratio(t2_kspace.shape, ratio)
    fast = np.abs(to_image(fit_matrix(fit_matrix(t2_kspace, sampling.counts), sampling.shape)))
    smooth = ndimage.gaussian_filter(t1, 1.5, axes=(1, 2))
    head = ndimage.binary_fill_holes(smooth > 0.25 * np.percentile(smooth, 99), axes=(1, 2))
    level, guide = np.percentile(fast[head], 99), t1 / np.percentile(t1[head], 99)
    slices = zip(guide[:, None], fast[:, None] / level, strict=True)
    result = level * np.concatenate([reconstruct(model, *each, sampling).image for each in slices])
    keep_measured_band(model, result, fast, sampling)
    return psnr(result.clip(0), truth, head) - psnr(fast, truth, head)


def low_field(out: Path) -> dict[str, Any]:
    """Cut real k-space at 0.055 T, with its own phase and noise, and reconstruct it without any preprocessing."""
    model, figures = tuned(open_bundle(MODEL).load()), {}
    for path in sorted(data().glob("kspace/low-field-*.npz")):
        t1, t2 = (np.moveaxis(np.load(path)[name], -1, 0) for name in ("t1w", "t2w"))
        guide = np.abs(to_image(fit_matrix(t1, t2.shape[1:])))
        figures[path.stem] = {f"1/{ratio}": _low_field_gain(model, guide, t2, ratio) for ratio in (2, 3, 4, 8, 12)}
    return figures


def _spheres(model: Any, exam: PreparedExam, diameter: float) -> dict[str, list[float]]:
    """Put spheres at six places in white matter: 60% brighter in the T2w alone, or 40% darker in the T1w alone."""
    t1, t2, sampling, rng = exam.levelled("t1"), exam.levelled("t2"), exam.sampling, np.random.default_rng(0)
    white = ndimage.binary_erosion(ndimage.uniform_filter(t1, 3) > 0.8, iterations=4)
    kept, leaked = [], []
    for level, x, y in rng.permutation(np.argwhere(white))[:6]:
        guide, full = (volume[level - 7 : level + 8] for volume in (t1, t2))
        inside = diameter / 2 >= np.linalg.norm(np.indices(guide.shape).T - [7, x, y], axis=-1).T
        sphere = inside.astype(np.float32)
        fast, bright = (sampling.zero_filled(full * (1 + gain * sphere)) for gain in (0, 0.6))
        plain, with_bright, with_dark = (
            reconstruct(model, first, second, sampling).image[inside].mean()
            for first, second in ((guide, fast), (guide, bright), (guide * (1 - 0.4 * sphere), fast))
        )
        kept.append(float((with_bright - plain) / (bright - fast)[inside].mean()))
        leaked.append(float(abs(with_dark - plain) / plain / 0.4))
    return {"t2_only_kept": [float(np.mean(kept)), min(kept)], "t1_only_leaked": [float(np.mean(leaked)), max(leaked)]}


def robustness(out: Path) -> dict[str, Any]:
    """Spoil the T1w of `glioma` after its registration. Spheres give their mean and their worst value."""
    (scans,) = discover(str(data() / "glioma")).exams
    description, arrays = prepare(pairing.pair(scans, pairing.anatomy(scans, "T2w")[0]), PreprocessSettings())
    model: Any = tuned(open_bundle(MODEL).load())
    exam = PreparedExam.in_memory(description, arrays)
    figures: dict[str, Any] = {f"{size} mm": _spheres(model, exam, size) for size in (3, 5, 8)}
    truth, brain = arrays["t2"] * arrays["gain"], arrays["mask"]
    for name, guide in {"missing": 0 * arrays["t1"], "2 mm off along phase": np.roll(arrays["t1"], 2, 2)}.items():
        result = reconstruct_exam(model, PreparedExam.in_memory(description, arrays | {"t1": guide}), True)
        gain = psnr(result.image, truth, brain) - psnr(result.zero_filled, truth, brain)
        figures[name] = {"gain_db": gain, **result.figures.for_sidecar()}
    return figures


if __name__ == "__main__":
    main(unseen, scanners, low_field, robustness, paper, engine, ablations)
