"""Scores of a mapping bundle on simulated scans."""

from typing import Any

import numpy as np
import torch

from models.engine import map_slices
from models.mapping import Mapper
from models.metrics import TISSUE_LIMIT, map_errors
from models.moled.separation import fit_echoes
from tasks.simulate.dataset import Dataset


def score_maps(model: Mapper, data: Dataset, indices: np.ndarray) -> list[dict[str, Any]]:
    """One row per map for the network, and one for the fit to the separated echoes."""

    def read(name: str) -> np.ndarray:
        return np.stack([data.arrays.read(name, int(index)) for index in indices])

    kspace, brain = read("kspace"), read("brain")
    maps, uncertainty = map_slices(model, kspace)
    fitted = np.concatenate([fit_echoes(part, data.protocol).numpy() for part in torch.from_numpy(kspace).split(16)])
    rows = []
    for number, name in enumerate(model.maps):
        truth = read(name).astype(np.float32)
        covered = (np.abs(maps[:, number] - truth) <= uncertainty[:, number])[brain & (truth < TISSUE_LIMIT)]
        common = {"map": name, "samples": len(indices)}
        rows.append(
            common
            | {"method": "network", "coverage": float(covered.mean())}
            | map_errors(maps[:, number], truth, brain)
        )
        rows.append(common | {"method": "echo-fit"} | map_errors(fitted[:, number], truth, brain))
    return rows
