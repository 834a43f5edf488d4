"""Accuracy of the reconstruction, on subjects unseen in training. Budgets are in steps of one worker."""

from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from safetensors.torch import load
from scipy import ndimage

from benchmarks.measure import data, main, score, stages
from infra.storage import locate
from infra.tables import read_table
from models.metrics import psnr
from models.recon.sampling import under_sampled
from models.recon.volumes import reconstruct
from tasks.anatomy.prepared import OpenExam
from tasks.bundle import build_model, open_bundle

DENSE = {"network": "dense-unet-small", "steps": 1100, "batch": 2, "caution": 0}


def _gains(out: Path, cohort: str, **evaluate: Any) -> dict[str, Any]:
    """Over zero-filling, by scan and region."""
    section = {"lesions": str(data() / f"reference/{cohort}")} if cohort != "ms-raw" else {}
    stages(out, work=str(out.parents[1] / "work"), cohort=str(data() / cohort), evaluate=section | evaluate)
    gains: dict[str, Any] = {}
    for row in read_table(locate(out / "evaluation/scores-recon.tsv")):
        name, sign = f"{row['scan']} {row['region']}", 1 if row["method"] == "network" else -1
        gains[name] = gains.get(name, 0) + sign * float(row["psnr_db"])
    return gains


def _exam(out: Path, subject: str) -> OpenExam:
    return OpenExam(locate(next((out.parent / "work/preprocess").glob(f"sub-{subject}-*"))))


def _one_fold(out: Path, **settings: Any) -> dict[str, Any]:
    train = {"recon": settings | {"participant_label": ["07", "19"]}}
    stages(out, work=str(out.parents[1] / "work"), workers=1, cohort=str(data() / "ms-1mm"), train=train)
    return _gains(out, "ms-1mm", model=str(out / "recon"), participant_label="26")


def paper(out: Path) -> dict[str, Any]:
    return {"dense-unet": _gains(out / "both", "ms-1mm", cross_validate=True, recon=DENSE)}


def engine(out: Path) -> dict[str, Any]:
    """What the engine's precision costs a trained Dense-Unet: a fold of `paper`, on 20 slices of its test subject."""
    bundle = open_bundle(str(out.parent / "paper/both/evaluation/folds/dense-unet-small_both_8x_26"))
    exam, eager = _exam(out, "26"), build_model(bundle.card).eval()
    eager.load_state_dict(load(bundle.weights))
    t1, fast, truth, brain = (each[80:100] for each in (*map(exam.levelled, ("t1", "fast", "t2")), exam.read("mask")))
    models: dict[str, Any] = {"eager_db": eager, "engine_db": bundle.load()}
    return {name: psnr(reconstruct(model, t1, fast, exam.band), truth, brain) for name, model in models.items()}


def ablations(out: Path) -> dict[str, Any]:
    """On one fold. A step of the U-net costs three of the Dense-Unet, so their times are equal."""
    return {
        "t2 alone": _one_fold(out / "t2", **DENSE, inputs="t2"),
        "unet": _one_fold(out / "unet", **DENSE | {"network": "unet", "steps": 350}),
    }


def default(out: Path) -> dict[str, Any]:
    return {name: _gains(out / name, name, cross_validate=True, recon={"steps": 5000}) for name in ("ms-1mm", "ms-raw")}


def shipped(out: Path) -> dict[str, Any]:
    """On another site's exam: through `evaluate`, and from a fast scan by the independent scorer."""
    source, anat = data() / "glioma/sub-001/anat", out / "in/sub-001/anat"
    score("undersample", source / "sub-001_T2w.nii.gz", fast := anat / "sub-001_acq-fast_T2w.nii.gz")
    figures = {"evaluate": _gains(out / "evaluate", "glioma", model="t2-8x")}
    (anat / "sub-001_T1w.nii.gz").unlink(missing_ok=True)
    for name in ("without T1w", "with T1w", "T1w 2 mm off"):
        if name != "without T1w":
            t1 = nib.load(source / "sub-001_T1w.nii.gz")
            moved = np.roll(t1.get_fdata(dtype=np.float32), 2 * name.endswith("off"), 1)
            nib.save(nib.Nifti1Image(moved, t1.affine), anat / "sub-001_T1w.nii.gz")
        stages(out / name, cohort=str(out / "in"), infer={"model": "t2-8x", "allow_missing_t1": True})
        result = out / name / "sub-001/anat/sub-001_acq-fast_desc-recon_T2w.nii.gz"
        figures[name] = score("recon", source / "sub-001_T2w.nii.gz", fast, result)
    exam = _exam(out, "001")
    return figures | {f"{size} mm": _spheres(open_bundle("t2-8x").load(), exam, size) for size in (3, 5, 8)}


def _spheres(model: Any, exam: OpenExam, diameter: float) -> dict[str, list[float]]:
    """At six places in white matter: 60% brighter in T2w alone, or 40% darker in T1w alone."""
    t1, t2, rng = exam.levelled("t1"), exam.levelled("t2"), np.random.default_rng(0)
    white = ndimage.binary_erosion(ndimage.uniform_filter(t1, 3) > 0.8, iterations=4)
    kept, leaked = [], []
    for level, x, y in rng.permutation(np.argwhere(white))[:6]:
        first, second = (volume[level - 7 : level + 8] for volume in (t1, t2))
        inside = diameter / 2 >= np.linalg.norm(np.indices(first.shape).T - [7, x, y], axis=-1).T
        sphere = inside.astype(np.float32)
        fast, bright = (under_sampled(second * (1 + gain * sphere), exam.band) for gain in (0, 0.6))
        plain = reconstruct(model, first, fast, exam.band)
        kept.append(
            float(
                (reconstruct(model, first, bright, exam.band) - plain)[inside].mean() / (bright - fast)[inside].mean()
            )
        )
        change = (reconstruct(model, first * (1 - 0.4 * sphere), fast, exam.band) - plain)[inside].mean()
        leaked.append(float(abs(change) / plain[inside].mean() / 0.4))
    return {"t2_only_kept": [float(np.mean(kept)), min(kept)], "t1_only_leaked": [float(np.mean(leaked)), max(leaked)]}


def robustness(out: Path) -> dict[str, Any]:
    """Each fold of `default` on its test subject, with T1w spoilt after registration. Spheres: mean and worst."""
    figures = {}
    for subject in ("07", "19", "26"):
        model = open_bundle(str(out.parent / f"default/ms-1mm/evaluation/folds/compact_both_8x_{subject}")).load()
        exam = _exam(out, subject)
        t1, fast, truth, brain = *(exam.levelled(name) for name in ("t1", "fast", "t2")), exam.read("mask")
        guides = {"missing": 0 * t1} | {f"2 mm along axis {axis}": np.roll(t1, 2, axis) for axis in range(3)}
        gains = {
            name: psnr(reconstruct(model, guide, fast, exam.band), truth, brain) - psnr(fast, truth, brain)
            for name, guide in guides.items()
        }
        figures[subject] = gains | {f"{size} mm": _spheres(model, exam, size) for size in (3, 5, 8)}
    return figures


if __name__ == "__main__":
    main(paper, engine, ablations, default, robustness, shipped)
