"""Scores of a mapping bundle on simulated scans."""

from typing import Any

import numpy as np
import torch

from models.mapping.network import Mapper
from models.mapping.separation import fit_echoes
from models.mapping.slices import map_slices
from models.metrics import TISSUE_LIMIT, map_errors
from tasks.pictures.drawing import sheet
from tasks.pictures.moled import moled_row
from tasks.simulated_set import SimulatedSet


def score_maps(model: Mapper, data: SimulatedSet, indices: np.ndarray) -> list[dict[str, Any]]:
    """One row per map for the network, and one for the fit to the separated echoes."""
    kspace, brain = data.read("kspace", indices), data.read("brain", indices)
    maps, uncertainty, _ = map_slices(model, kspace)
    fitted = np.concatenate([fit_echoes(part, data.protocol).numpy() for part in torch.from_numpy(kspace).split(16)])
    rows = []
    for number, name in enumerate(model.maps):
        truth = data.read(name, indices).astype(np.float32)
        covered = (np.abs(maps[:, number] - truth) <= uncertainty[:, number])[brain & (truth < TISSUE_LIMIT)]
        common = {"map": name, "samples": len(indices)}
        rows.append(
            common
            | {"method": "network", "coverage": float(covered.mean())}
            | map_errors(maps[:, number], truth, brain)
        )
        rows.append(common | {"method": "echo-fit"} | map_errors(fitted[:, number], truth, brain))
    return rows


def samples_sheet(model: Mapper, data: SimulatedSet, indices: np.ndarray) -> bytes:
    rows, shown = [], indices[:3]
    kspace, truths = data.read("kspace", shown), [data.read(name, shown).astype(np.float32) for name in model.maps]
    for number, (scan, maps, widths, _) in enumerate(zip(kspace, *map_slices(model, kspace), strict=True)):
        planes: dict[str, np.ndarray] = {}
        for name, estimate, width, truth in zip(model.maps, maps, widths, truths, strict=True):
            planes |= {name: estimate, f"{name} truth": truth[number], f"{name} uncertainty": width}
            planes[f"{name} error"] = np.abs(estimate - truth[number]) * (truth[number] > 0)
        rows.append(moled_row(scan, planes, data.protocol.spacing_mm))
    return sheet(rows)
