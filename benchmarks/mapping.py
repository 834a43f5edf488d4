"""Accuracy of the maps: on simulated scans of unseen subjects, on a phantom, and on the real slice."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import data, main, score, stages
from infra.arrays import Arrays
from infra.storage import locate
from models.mapping.slices import map_slices
from models.metrics import TISSUE_LIMIT, map_errors
from tasks.bundle import open_bundle
from tasks.methods.mapping.scoring import score_maps
from tasks.simulated_set import SimulatedSet, open_simulated_set
from tasks.synthesis.scanner import grid_for, scan
from tasks.synthesis.settings import Nonidealities
from tasks.synthesis.tissue import Tissue, pose, vary_contrast

RUNS = Path(__file__).parents[1] / "runs"
"""Where the recipes write."""
SAGE = "gre-moled-sage"
NOISE = {"noise": 0.01}
SCANNER = Nonidealities.model_validate(NOISE)
TUBES_MS = (20, 30, 40, 50, 65, 80, 100, 120, 145, 180, 240, 300)


def _unseen(out: Path, protocol: str) -> SimulatedSet:
    section = {"protocol": protocol, "samples": 150, "templates": str(data() / "ms-1mm"), "nonidealities": NOISE}
    stages(out.parent / f"unseen/{protocol}", simulate=section | {"phantom_share": 0, "seed": 1})
    return open_simulated_set(locate(out.parent / f"unseen/{protocol}/simulated"))


def _on_real_slice(out: Path, model: str) -> dict[str, float]:
    stages(out, cohort=str(data() / "gre-moled"), infer={"model": model, "overwrite": True})
    reference, result = data() / "reference/gre-moled", out / "sub-01/anat/sub-01_acq-moled_desc-recon_T2starmap.nii.gz"
    return score("map", reference / "sub-01_T2starmap.nii.gz", reference / "sub-01_brain.nii.gz", result)


def _tubes(model: Any) -> dict[int, float]:
    """Tubes of 24 mm in air. Per tube, the median over 20 scanners of the absolute error of its centre's mean."""
    protocol = model.spec.protocol
    x, y = np.ix_(*(np.linspace(-110, 110, size, endpoint=False) for size in grid_for(protocol)))
    distances = np.array([np.hypot(x - 38 * (n % 4 - 1.5), y - 38 * (n // 4 - 1)) for n in range(len(TUBES_MS))])
    inside, t2 = distances.min(0) < 12, np.array(TUBES_MS, np.float32)[distances.argmin(0)] / 1e3
    tissue = Tissue(inside.astype(np.float32), t2, np.zeros_like(t2), inside & False, inside)
    errors = []
    for seed in range(20):
        sample = scan(np.random.default_rng(seed), protocol, tissue, SCANNER)
        estimate, truth = map_slices(model, sample.kspace[None])[0][0, 0], sample.labels[model.maps[0]]
        centres = (distances[:, ::2, ::2] < 7) & (sample.labels["m0"] > 0.3)
        errors.append([estimate[centre].mean() / truth[centre].mean() - 1 for centre in centres])
    return dict(zip(TUBES_MS, np.median(np.abs(errors), 0).tolist(), strict=True))


def accuracy(out: Path) -> dict[str, Any]:
    """The shipped bundles, and what recipes/mqmoled.yaml has trained."""
    figures: dict[str, Any] = {"real": _on_real_slice(out / "real", SAGE)}
    for name in ("se-moled", "gre-moled", SAGE, *["mqmoled"] * (RUNS / "mqmoled/mapping/model").exists()):
        model, unseen = (
            open_bundle(str(RUNS / "mqmoled/mapping") if name == "mqmoled" else name).load(),
            _unseen(out, name),
        )
        figures[name] = {"scores": score_maps(model, unseen, np.arange(unseen.samples)), "tubes": _tubes(model)}
    return figures


def _trained(out: Path, **settings: Any) -> str:
    """On the set of recipes/gre-moled-sage.yaml, by one worker."""
    stages(out, workers=1, train={"mapping": {"data": str(RUNS / SAGE / "simulated"), **settings}})
    return str(out / "mapping")


def baseline(out: Path) -> dict[str, Any]:
    """The default beside a plain U-net on real and imaginary parts, at equal training time."""
    figures, unseen = {}, _unseen(out, SAGE)
    for name, settings in {"default": {}, "plain": {"network": "unet-small", "features": "complex"}}.items():
        bundle = open_bundle(_trained(out / name, minutes=2, **settings))
        scores = score_maps(bundle.load(), unseen, np.arange(unseen.samples))
        figures[name] = {"steps": bundle.card["training"]["steps"], "scores": scores}
    return figures


def _unfamiliar_scans(unseen: SimulatedSet) -> tuple[np.ndarray, ...]:
    """Scans with a striped, rimmed lesion; the same with a spike and a lost line; truth, lesion and brain."""
    cases, grid = [], grid_for(unseen.protocol)
    x, y = np.ix_(*(np.arange(size) - size // 2 for size in grid))
    for seed in range(40):
        rng = np.random.default_rng(seed)
        template = unseen.templates[seed % len(unseen.templates)]
        maps = Arrays(unseen.root / f"templates/{template.name}.zarr").read("maps", template.slices // 2 + seed % 9)
        tissue = vary_contrast(rng, pose(rng, maps, np.ones(2), grid, np.array([220, 220])))
        radius = np.hypot(x - rng.uniform(-30, 30), y - rng.uniform(-30, 30))
        pattern = np.where(radius > 18, 0.025, 0.11 * np.exp(0.35 * np.sin((x + y) / 3))).astype(np.float32)
        sample = scan(rng, unseen.protocol, replace(tissue, t2=np.where(radius < 24, pattern, tissue.t2)), SCANNER)
        corrupted = sample.kspace.copy()
        corrupted[0, *rng.integers(8, 120, 2)] += 0.05 * np.abs(corrupted).max()
        corrupted[..., rng.choice([32, 64, 96]) + rng.integers(-6, 7)] = 0
        brain = sample.labels["brain"] & (sample.labels["t2star"] < TISSUE_LIMIT)
        cases.append((sample.kspace, corrupted, sample.labels["t2star"], brain & (radius[::2, ::2] < 24), brain))
    return tuple(map(np.stack, zip(*cases, strict=True)))


def pretraining(out: Path) -> dict[str, Any]:
    """The masked U-net's claim: pre-trained against direct training, at equal total steps."""
    clean, corrupted, truth, lesion, brain = _unfamiliar_scans(_unseen(out, SAGE))
    figures = {}
    for name, seed in ((name, seed) for name in ("direct", "pre-trained") for seed in range(3)):
        place = _trained(
            out / f"{name}-{seed}", steps=400, batch=4, seed=seed, pretrain=name != "direct", pretrain_share=0.2
        )
        model = open_bundle(place).load()
        figures[f"{name}-{seed}"] = {
            "lesion_error": map_errors(map_slices(model, clean)[0][:, 0], truth, lesion)["voxel_error"],
            "corrupted_error": map_errors(map_slices(model, corrupted)[0][:, 0], truth, brain)["voxel_error"],
            "real": _on_real_slice(out / "real", place),
        }
    return figures


if __name__ == "__main__":
    main(accuracy, baseline, pretraining)
