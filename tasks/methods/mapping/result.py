"""The maps of one MOLED scan, as `infer` and the Python call both make them."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from infra.errors import InputError
from infra.nifti import make_image
from tasks.cohort.scans import Scan
from tasks.derivatives import ResultImage
from tasks.methods.bundle import Bundle
from tasks.methods.mapping.card import MappingCard
from tasks.methods.mapping.compatibility import require_fit, way_out
from tasks.methods.mapping.figures import MapFigures, ScanFigures
from tasks.methods.method import Result

MAP_SUFFIXES = {"t2": "T2map", "t2star": "T2starmap"}


@dataclass(frozen=True)
class MoledScan:
    parts: dict[str, Scan]
    """The scan's files by their `part` entity."""
    protocol_is_given: bool
    """Whether the user named the protocol with --protocol."""


def map_endings(card: MappingCard) -> list[str]:
    return [f"desc-{kind}_{MAP_SUFFIXES[name]}" for kind in ("recon", "uncertainty") for name in card.maps]


def _on_grid(maps: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Interpolate the last two axes linearly to another matrix over the same field of view."""
    for axis, size in zip((-2, -1), shape, strict=True):
        if (old := maps.shape[axis]) != size:
            positions = ((np.arange(size) - size // 2) * old / size + old // 2).clip(0, old - 1)
            weights = np.maximum(0, 1 - np.abs(positions[:, None] - np.arange(old))).astype(np.float32)
            maps = np.moveaxis(np.moveaxis(maps, axis, -1) @ weights.T, -1, axis)
    return maps


def map_scan(bundle: Bundle[MappingCard], job: MoledScan) -> Result:
    """Read, check and map one scan. Its results lie on the grid of its files."""
    from models.mapping.filtering import outer_gain
    from models.mapping.orientation import EchoCheckError, check_echoes, oriented_kspace
    from models.mapping.slices import map_slices
    from tasks.methods.mapping.scan import read_moled
    from tasks.pictures.moled import moled_picture

    card, protocol, source = bundle.card, bundle.card.protocol, next(iter(job.parts.values())).location
    scan = read_moled(job.parts)
    doubts = require_fit(job.parts, scan.header, card, job.protocol_is_given)
    judgement = scan.values.judge(source)
    noise_figures = ScanFigures(outer_gain=outer_gain(scan.images, protocol.matrix), doubts=doubts)
    judgement += noise_figures.judge(source)
    try:
        orientation, positions = check_echoes(scan.images, protocol)
    except EchoCheckError as error:
        raise InputError(f"{source}: {error}. If it is a MOLED scan of another sequence, {way_out()}") from None
    kspace = oriented_kspace(scan.images, orientation, protocol)
    with bundle.model() as model:
        mapped = map_slices(model, kspace)
    has_value = mapped.maps > 0
    figures = MapFigures(
        distance_from_training=float(mapped.distances.max()),
        distance_from_training_by_slice=mapped.distances.astype(float).round(2).tolist(),
        relative_uncertainty=float(np.median(mapped.half_widths[has_value] / mapped.maps[has_value])),
        orientation=vars(orientation),
        echo_positions=positions.tolist(),
    )
    common = {
        "Units": "s",
        "SkullStripped": False,
        "MOLEDProtocol": protocol.name,
        "Geometry": card.geometry,
        "Corrections": scan.values.corrections("MOLED scan"),
        "Quality": noise_figures.for_sidecar() | figures.for_sidecar(),
    }
    results = np.stack([mapped.maps, mapped.half_widths])
    stored = orientation.undo(_on_grid(results, orientation.apply(scan.images[0]).shape[-2:]))
    volumes = [volume for each in stored for volume in each.transpose(1, 2, 3, 0)]
    made = {}
    for ending, volume in zip(map_endings(card), volumes, strict=True):
        metadata = common | ({"IncludesThroughSliceDephasing": True} if ending.endswith("T2starmap") else {})
        if "uncertainty" in ending:
            metadata["Description"] = "Half the width of the 90% interval, as learnt on simulated scans"
        made[ending] = ResultImage(make_image(volume, scan.header.geometry), metadata)
    picture = partial(moled_picture, made, scan.images, scan.header, kspace, protocol, positions)
    return Result(made, judgement + figures.judge(source), picture)
