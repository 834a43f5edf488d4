"""The maps of one MOLED scan, as `infer` and the Python call both make them."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import numpy as np

from infra.errors import InputError
from infra.nifti import make_image
from tasks.cohort.scans import Scan
from tasks.derivatives import ResultImage
from tasks.methods.bundle import Bundle
from tasks.methods.mapping.card import MappingCard
from tasks.methods.mapping.scan import read_moled, require_protocol
from tasks.methods.method import Result
from tasks.quality import Figures, Limit

MAP_SUFFIXES = {"t2": "T2map", "t2star": "T2starmap"}


@dataclass(frozen=True)
class MoledScan:
    parts: dict[str, Scan]
    """Its files by their `part` entity."""
    protocol_is_given: bool
    """Whether the user named the protocol with --protocol."""


class MappingFigures(Figures):
    novelty: Annotated[float, Limit("the scan is unlike the training scans", 0, 1.5)]
    relative_uncertainty: Annotated[float, Limit("the map is uncertain", 0, 0.4)]
    novelty_by_slice: list[float]
    orientation: dict[str, Any]
    echo_positions: list[list[float]]


def map_endings(card: MappingCard) -> list[str]:
    return [f"desc-{description}_{MAP_SUFFIXES[name]}" for description in ("recon", "uncertainty") for name in card.maps]


def _on_grid(maps: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Interpolate linearly to another matrix over the same field of view."""
    for axis, size in zip((-2, -1), shape, strict=True):
        if (old := maps.shape[axis]) != size:
            positions = ((np.arange(size) - size // 2) * old / size + old // 2).clip(0, old - 1)
            weights = np.maximum(0, 1 - np.abs(positions[:, None] - np.arange(old))).astype(np.float32)
            maps = np.moveaxis(np.moveaxis(maps, axis, -1) @ weights.T, -1, axis)
    return maps


def _picture(card: MappingCard, kspace: np.ndarray, results: np.ndarray, novelty: np.ndarray, echoes: np.ndarray) -> bytes:
    """Draw the slice with the most signal, and the least familiar one."""
    from tasks.pictures.drawing import sheet
    from tasks.pictures.moled import moled_row

    rows, (maps, widths) = [], results
    for level in dict.fromkeys([np.count_nonzero(maps, (1, 2, 3)).argmax(), novelty.argmax()]):
        shown: dict[str, np.ndarray] = {}
        for number, name in enumerate(card.maps):
            shown |= {name: maps[level, number], f"{name} uncertainty": widths[level, number]}
        rows.append(moled_row(kspace[level], shown, card.protocol.spacing_mm, echoes))
    return sheet(rows)


def map_scan(bundle: Bundle[MappingCard], job: MoledScan) -> Result:
    from models.mapping.orientation import EchoCheckError, check_echoes, oriented_kspace
    from models.mapping.slices import map_slices

    card, protocol, scan = bundle.card, bundle.card.protocol, next(iter(job.parts.values()))
    require_protocol(job.parts, protocol, job.protocol_is_given)
    images, header = read_moled(job.parts, protocol)
    try:
        orientation, positions = check_echoes(images, protocol)
    except EchoCheckError as error:
        raise InputError(f"{scan.location}: {error}") from None
    kspace = oriented_kspace(images, orientation, protocol)
    with bundle.model() as model:
        maps, widths, novelty = map_slices(model, kspace)
    figures = MappingFigures(
        novelty=float(novelty.max()),
        relative_uncertainty=float(np.median(widths[maps > 0] / maps[maps > 0])),
        novelty_by_slice=novelty.astype(float).round(2).tolist(),
        orientation=vars(orientation),
        echo_positions=positions.tolist(),
    )
    common = {
        "Units": "s",
        "SkullStripped": False,
        "MOLEDProtocol": protocol.name,
        "Geometry": card.geometry,
        "Quality": figures.for_sidecar(),
    }
    results = np.stack([maps, widths])
    stored = orientation.undo(_on_grid(results, orientation.apply(images[0]).shape[-2:]))
    volumes = [volume for each in stored for volume in each.transpose(1, 2, 3, 0)]
    made = {}
    for ending, volume in zip(map_endings(card), volumes, strict=True):
        metadata = common | ({"IncludesThroughSliceDephasing": True} if ending.endswith("T2starmap") else {})
        if "uncertainty" in ending:
            metadata["Description"] = "Half the width of the 90% interval, as learnt on simulated scans"
        made[ending] = ResultImage(make_image(volume, header.geometry), metadata)
    return Result(made, figures.judge(scan.location), partial(_picture, card, kspace, results, novelty, positions))
