"""Scores of a mapping bundle on simulated scans."""

from typing import Any

import numpy as np
import torch

from models.mapping.network import Mapper
from models.mapping.separation import fit_echoes
from models.mapping.slices import map_slices
from models.metrics import TISSUE_LIMIT, map_errors
from models.physics.echoes import varying_decays
from tasks.methods.mapping.unseen import Labelled
from tasks.pictures.drawing import sheet
from tasks.pictures.moled import moled_row

SHOWN_SAMPLES = 3


def score_maps(model: Mapper, scans: Labelled) -> tuple[list[dict[str, Any]], bytes]:
    """Return two rows for each map, one for the model and one for a fit to the separated echoes, and a picture."""
    protocol, brain = model.spec.protocol, scans.labels["brain"]
    mapped = map_slices(model, scans.kspace)
    fitted = torch.cat([fit_echoes(part, protocol) for part in torch.from_numpy(scans.kspace).split(16)]).numpy()
    rows: list[dict[str, Any]] = []
    planes: dict[str, np.ndarray] = {}
    for number, name in enumerate(model.maps):
        truth, estimate, width = scans.labels[name], mapped.maps[:, number], mapped.half_widths[:, number]
        error = np.abs(estimate - truth) * (truth > 0)
        coverage = float((error <= width)[brain & (truth < TISSUE_LIMIT)].mean())
        common = {"map": name, "samples": len(truth)}
        rows.append(common | {"method": "network", "coverage": coverage} | map_errors(estimate, truth, brain))
        rows.append(
            common | {"method": "echo-fit"} | map_errors(fitted[:, varying_decays(protocol).index(name)], truth, brain)
        )
        planes |= {name: estimate, f"{name} truth": truth, f"{name} uncertainty": width, f"{name} error": error}
    pictured = [
        moled_row(kspace, {title: values[number] for title, values in planes.items()}, protocol.spacing_mm)
        for number, kspace in enumerate(scans.kspace[:SHOWN_SAMPLES])
    ]
    return rows, sheet(pictured)
