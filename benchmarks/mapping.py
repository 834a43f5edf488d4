"""Accuracy of the maps: on simulated scans of unseen subjects, on a phantom, and on the real slice."""

import shutil
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import data, main, stages
from infra.arrays import Arrays
from infra.storage import locate
from infra.tables import read_table
from models.kspace import to_image
from models.mapping.slices import map_slices
from models.metrics import TISSUE_LIMIT, map_errors
from tasks.importing.settings import ImportSettings
from tasks.importing.stage import import_scan
from tasks.methods.bundle import open_bundle
from tasks.methods.mapping.explanation import better_protocols, explain
from tasks.methods.mapping.scoring import score_maps
from tasks.methods.mapping.unseen import read_labelled
from tasks.protocols.loading import load_protocol
from tasks.settings import SHIPPED_BUNDLES
from tasks.simulated_set import SimulatedSet, open_simulated_set
from tasks.synthesis.scanner import grid_for, scan
from tasks.synthesis.settings import Nonidealities
from tasks.synthesis.tissue import Tissue, pose, vary_contrast

RUNS = Path(__file__).parents[1] / "runs"
"""Where the recipes write."""
SAGE = "gre-moled-sage"
PROTOCOLS = ("se-moled", "gre-moled", SAGE, "mqmoled", "sage-moled")
PRETRAINING_MINUTES, PRETRAINING_SEEDS = 30, 2
NOISE = {"noise": 0.01}
SCANNER = Nonidealities.model_validate(NOISE)
TUBES_MS = (20, 30, 40, 50, 65, 80, 100, 120, 145, 180, 240, 300)


def _unseen(out: Path, protocol: str) -> SimulatedSet:
    section = {"protocol": protocol, "samples": 150, "templates": str(data() / "ms-1mm"), "nonidealities": NOISE}
    stages(out.parent / f"unseen/{protocol}", simulate=section | {"phantom_share": 0, "seed": 1})
    return open_simulated_set(locate(out.parent / f"unseen/{protocol}/simulated"))


def _loaded(place: str) -> Any:
    return open_bundle(place).load()


def _scores(model: Any, unseen: SimulatedSet) -> list[dict[str, Any]]:
    return score_maps(model, read_labelled(unseen, np.arange(unseen.samples)))[0]


def _models() -> dict[str, str]:
    """Return for each protocol what its recipe has trained, or else its shipped bundle."""
    trained = {name: str(RUNS / name / "mapping") for name in PROTOCOLS if (RUNS / name / "mapping/model").exists()}
    return {name: name for name in PROTOCOLS if name in SHIPPED_BUNDLES} | trained


def _on_real_slice(out: Path, model: str) -> list[dict[str, str]]:
    """Import the real export under a model's protocol, and score it against the exam's multi-echo scans."""
    cohort, protocol = out / "cohort", open_bundle(model).card.protocol.name
    settings = ImportSettings(protocol=protocol, subject="01", orientation="RAS", overwrite=True)
    import_scan(locate(data() / "moled-files/sub1_stat_02.Charles"), locate(cohort), settings)
    for reference in (data() / "gre-moled/sub-01/anat").glob("*_echo-*"):
        shutil.copyfile(reference, cohort / "sub-01/anat" / reference.name)
    stages(out, evaluate={"cohort": str(cohort), "model": model, "overwrite": True})
    rows = read_table(locate(out / "evaluation/scores-references.tsv"))
    return [row for row in rows if row["model"] == open_bundle(model).label]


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
        estimate, truth = map_slices(model, sample.kspace[None]).maps[0, 0], sample.labels[model.maps[0]]
        centres = (distances[:, ::2, ::2] < 7) & (sample.labels["m0"] > 0.3)
        errors.append([estimate[centre].mean() / truth[centre].mean() - 1 for centre in centres])
    return dict(zip(TUBES_MS, np.median(np.abs(errors), 0).tolist(), strict=True))


def accuracy(out: Path) -> dict[str, Any]:
    """Score each protocol's model on unseen subjects, on tubes and, where it fits, on the real slice."""
    figures: dict[str, Any] = {}
    for name, place in _models().items():
        model = _loaded(place)
        figures[name] = {"scores": _scores(model, _unseen(out, name)), "tubes": _tubes(model)}
        if name in (SAGE, "sage-moled"):
            figures[name]["real"] = _on_real_slice(out / f"real/{name}", place)
    return figures


def pairings(out: Path) -> dict[str, Any]:
    """Check 30 scans of each protocol under each model with as many trains."""
    figures = {}
    for name, place in _models().items():
        bundle = open_bundle(place)
        model, protocol = _loaded(place), bundle.card.protocol
        for other in (each for each in PROTOCOLS if len(load_protocol(each).trains) == len(protocol.trains)):
            rows = []
            for kspace in _unseen(out, other).read("kspace", np.arange(30))[:, None]:
                found = explain(kspace, protocol, bundle.card.maps, map_slices(model, kspace))
                rows.append(
                    (found.misfit, found.field_variation_hz, better_protocols(to_image(kspace), protocol, found))
                )
            figures[f"{other} scans as {name}"] = rows
    return figures


def _trained(out: Path, simulated: Path, **settings: Any) -> str:
    stages(out, workers=1, train={"mapping": {"data": str(simulated), **settings}})
    return str(out / "mapping")


def baseline(out: Path) -> dict[str, Any]:
    """Set the default beside a plain U-net on real and imaginary parts, at equal training time."""
    figures, unseen = {}, _unseen(out, SAGE)
    for name, settings in {"default": {}, "plain": {"network": "unet-small", "features": "complex"}}.items():
        bundle = open_bundle(_trained(out / name, RUNS / SAGE / "simulated", minutes=2, **settings))
        figures[name] = {"steps": bundle.card.training.steps, "scores": _scores(bundle.load(), unseen)}
    return figures


def _unfamiliar_scans(unseen: SimulatedSet) -> tuple[np.ndarray, ...]:
    """Return scans with a striped, rimmed lesion; the same with a spike and a lost line; truth, lesion and brain."""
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
    """Test the masked U-net's claim at equal training time. Pre-training sees label maps, which the scans lack."""
    clean, corrupted, truth, lesion, brain = _unfamiliar_scans(_unseen(out, SAGE))
    sources: dict[str, dict[str, Any]] = {
        "scans": {"templates": str(data() / "ms-raw"), "heads": 8},
        "maps": {"label_maps": str(data() / "label-maps")},
    }
    for name, source in sources.items():
        stages(out / name, simulate={"protocol": SAGE, "samples": 4000, **source})
    arms: dict[str, dict[str, Any]] = {
        "direct": {},
        "pre-trained": {"pretrain": True, "pretrain_share": 0.2, "pretrain_data": str(out / "maps/simulated")},
    }
    figures = {}
    for name, seed in product(arms, range(PRETRAINING_SEEDS)):
        place = _trained(
            out / f"{name}-{seed}", out / "scans/simulated", minutes=PRETRAINING_MINUTES, seed=seed, **arms[name]
        )
        model = _loaded(place)
        figures[f"{name}-{seed}"] = {
            "lesion_error": map_errors(map_slices(model, clean).maps[:, 0], truth, lesion)["voxel_error"],
            "corrupted_error": map_errors(map_slices(model, corrupted).maps[:, 0], truth, brain)["voxel_error"],
            "real": _on_real_slice(out / "real", place),
        }
    return figures


if __name__ == "__main__":
    main(accuracy, pairings, baseline, pretraining)
