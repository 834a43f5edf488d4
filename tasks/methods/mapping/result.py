"""The maps of one MOLED scan, as `infer` and the Python call both make them."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from models.mapping.slices import MappedSlices

MAP_SUFFIXES = {"t2": "T2map", "t2star": "T2starmap"}
FIELD_SIDECARS = {
    "M0map": {"Units": "arbitrary", "Description": "Magnetisation before the shot, times the coils' sensitivity"},
    "fieldmap": {"Units": "Hz", "Description": "Off-resonance; its sign follows the phase of the oriented scan"},
}


@dataclass(frozen=True)
class MoledScan:
    parts: dict[str, Scan]
    """The scan's files by their `part` entity."""
    protocol_is_given: bool
    """Whether the user named the protocol with --protocol."""


def _mask_ending(card: MappingCard) -> str:
    """An exam's spin-echo and gradient-echo scans have one stem, and their masks must not share a name."""
    return "desc-valid_mask" if "t2star" in card.maps else "label-T2_desc-valid_mask"


def _gives_fields(card: MappingCard) -> bool:
    return bool(card.refinement_steps) and card.geometry == "undistorted"


def map_endings(card: MappingCard) -> list[str]:
    maps = [f"desc-{kind}_{MAP_SUFFIXES[name]}" for kind in ("recon", "uncertainty") for name in card.maps]
    return [*maps, *[f"desc-recon_{suffix}" for suffix in FIELD_SIDECARS] * _gives_fields(card), _mask_ending(card)]


def _on_grid(maps: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Interpolate the last two axes linearly to another matrix over the same field of view."""
    for axis, size in zip((-2, -1), shape, strict=True):
        if (old := maps.shape[axis]) != size:
            positions = ((np.arange(size) - size // 2) * old / size + old // 2).clip(0, old - 1)
            weights = np.maximum(0, 1 - np.abs(positions[:, None] - np.arange(old))).astype(np.float32)
            maps = np.moveaxis(np.moveaxis(maps, axis, -1) @ weights.T, -1, axis)
    return maps


def _volumes(
    card: MappingCard, mapped: "MappedSlices", shape: tuple[int, ...]
) -> list[tuple[np.ndarray, dict[str, Any]]]:
    """Return, in the order of `map_endings`, each (slices, *shape) volume with the sidecar keys that only it has."""
    volumes: list[tuple[np.ndarray, dict[str, Any]]] = []
    interval = {"Description": "Half the width of the 90% interval, as learnt on simulated scans"}
    for values, own in ((mapped.maps, {}), (mapped.half_widths, interval)):
        for number, name in enumerate(card.maps):
            dephasing = {"IncludesThroughSliceDephasing": True} if name == "t2star" else {}
            volumes.append((_on_grid(values[:, number], shape), {"Units": "s", **dephasing, **own}))
    if mapped.fields is not None and _gives_fields(card):
        volumes += zip(_on_grid(mapped.fields, shape).swapaxes(0, 1), FIELD_SIDECARS.values(), strict=True)
    low, high = card.valid_range_s
    valid = np.asarray(((mapped.maps >= low) & (mapped.maps <= high)).all(1), np.float32)
    description = {"Type": "ROI", "Description": f"Where every map lies within {low:g} to {high:g} s"}
    return [*volumes, (_on_grid(valid, shape) > 0.99, description)]


def map_scan(bundle: Bundle[MappingCard], job: MoledScan) -> Result:
    """Read, check and map one scan. Its results lie on the grid of its files."""
    from models.mapping.filtering import outer_gain
    from models.mapping.orientation import EchoCheckError, check_echoes, oriented_kspace
    from models.mapping.slices import map_slices
    from tasks.methods.mapping.explanation import better_protocols, explain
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
    if not (has_value := mapped.maps > 0).any():
        raise InputError(f"{source}: the model finds no brain in it")
    explanation = explain(kspace, protocol, card.maps, mapped)
    if fitting := better_protocols(scan.images, protocol, explanation):
        raise InputError(
            f"{source}: {protocol.name} cannot explain its echoes (the misfit is {explanation.misfit:.2f}), and "
            f"{' or '.join(fitting)} can; state the protocol that the scanner ran, and give that one's --model"
        )
    figures = MapFigures(
        misfit=explanation.misfit,
        misfit_by_slice=[misfit and round(misfit, 3) for misfit in explanation.misfits],
        field_variation_hz=explanation.field_variation_hz,
        distance_from_training=float(mapped.distances.max()),
        distance_from_training_by_slice=mapped.distances.astype(float).round(2).tolist(),
        relative_uncertainty=float(np.median(mapped.half_widths[has_value] / mapped.maps[has_value])),
        orientation=vars(orientation),
        echo_positions=positions.tolist(),
    )
    judgement += figures.judge(source)
    common = {
        "SkullStripped": card.finds_brain,
        "MOLEDProtocol": protocol.name,
        "Geometry": card.geometry,
        "PhaseEncodingDirection": "i" if orientation.transposed else "j",
        "Corrections": scan.values.corrections("MOLED scan"),
        "Quality": noise_figures.for_sidecar() | figures.for_sidecar(),
    }
    shape = orientation.apply(scan.images[0]).shape[-2:]
    made = {
        ending: ResultImage(make_image(orientation.undo(values).transpose(1, 2, 0), scan.header.geometry), common | own)
        for ending, (values, own) in zip(map_endings(card), _volumes(card, mapped, shape), strict=True)
    }
    return Result(made, judgement, partial(moled_picture, made, scan.images, scan.header, kspace, protocol, positions))
