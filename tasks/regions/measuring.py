"""The regions of one scan's maps, and their values."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from infra.errors import InputError
from infra.nifti import Header, make_image, read_image
from infra.storage import Location
from infra.tables import table_bytes
from models.regions.alignment import place_map
from models.regions.images import Image, transformed
from models.regions.labels import labels_at, majority
from models.regions.tissues import GREY_MATTER, WHITE_MATTER, classify
from models.regions.warping import Warp, register
from tasks.cohort.volumes import Volume
from tasks.derivatives import ResultImage, derivative_product
from tasks.pictures.regions import regions_picture
from tasks.pictures.skin import under_the_skin
from tasks.regions.jobs import REGIONS, RegionFigures, RegionJob
from tasks.regions.sources import Labels, icbm_brain, read_atlas, read_brain, read_labels
from tasks.runner.items import Item, Product
from tasks.synthesis.heads import icbm_template

FLUID_SECONDS = {"T2map": 0.25, "T2starmap": 0.15}
"""A voxel with a longer time than this is mostly fluid. Grey matter and lesions stay well below it."""
SCALP_AND_SKULL_MM = 14
MIN_TISSUE_SHARE = 0.25
"""A region with a smaller share of usable voxels, such as a ventricle, gets no row."""
_TISSUES = {GREY_MATTER: "grey matter", WHITE_MATTER: "white matter"}
"""Fluid has the label zero, which is no region."""


@dataclass(frozen=True)
class _Maps:
    values: dict[str, np.ndarray]
    """The maps by their suffixes. The first is a relaxation time."""
    half_widths: dict[str, np.ndarray]
    usable: np.ndarray
    header: Header
    sidecars: dict[str, dict[str, Any]]

    @property
    def grid(self) -> Volume:
        return Volume(next(iter(self.values.values())), self.header.affine)

    @property
    def phase_axis(self) -> int | None:
        """The axis along which the maps are distorted, if they are."""
        sidecar = next(iter(self.sidecars.values()))
        if sidecar.get("Geometry") == "undistorted":
            return None
        if stated := sidecar.get("PhaseEncodingDirection"):
            return "ijk".index(stated[0])
        return 0 if sidecar.get("Quality", {}).get("orientation", {}).get("transposed") else 1


@dataclass(frozen=True)
class _Regions:
    labels: np.ndarray
    names: Mapping[int, str]
    source: str
    figures: RegionFigures
    t1: np.ndarray | None = None
    """The aligned T1w's brain on the maps' grid."""


def _read_maps(job: RegionJob) -> _Maps:
    images = {suffix: read_image(job.results[f"desc-recon_{suffix}.nii.gz"]) for suffix in job.suffixes}
    values = {suffix: voxels for suffix, (voxels, _) in images.items()}
    usable = np.all(
        [(values[each] > 0) & (values[each] < limit) for each, limit in FLUID_SECONDS.items() if each in values], 0
    )
    for valid in (file for ending, file in job.results.items() if ending.endswith("desc-valid_mask.nii.gz")):
        usable &= read_image(valid)[0] > 0
    widths = {
        each: read_image(file)[0] for each in values if (file := job.results.get(f"desc-uncertainty_{each}.nii.gz"))
    }
    sidecars = {suffix: job.results[f"desc-recon_{suffix}.json"].read_json() for suffix in values}
    return _Maps(values, widths, usable, images[job.suffixes[0]][1], sidecars)


def _warp(brain: Image, template: Image) -> Warp:
    return register(Image(brain.values[:1], brain.affine), Image(template.values[:1], template.affine))


def _tissue_classes(brain: Image, to_icbm: Warp) -> Labels:
    mask, (grey, affine) = brain.values[1] > 0, icbm_template("gm")
    points = to_icbm(transformed(brain.affine, torch.nonzero(mask).float()))
    priors = Image.of(affine, grey, icbm_template("wm")[0]).at(points).numpy()
    classes = np.zeros(mask.shape, np.uint8)
    classes[mask.numpy()] = classify(brain.smoothed(0.6).values[0][mask].numpy(), *priors)
    return Labels(Volume(classes, brain.affine), _TISSUES)


def _through_t1(job: RegionJob, source: Location, maps: _Maps, own: Labels | None) -> _Regions:
    if not maps.header.oriented:
        raise InputError("its maps have no orientation, so a T1w cannot be aligned; give a dseg on the maps' grid")
    brain = read_brain(source)
    placement = place_map(maps.grid.voxels, maps.header.affine, brain, maps.phase_axis)
    if job.atlas:
        drawn, template = read_atlas(job.atlas, job.template, job.atlas_state)
        kind, warp = "atlas", _warp(brain, template)
    elif own:
        kind, warp, drawn = "own dseg", None, own
    else:
        kind, warp = "tissue classes", _warp(brain, icbm_brain())
        drawn = _tissue_classes(brain, warp)

    def label_of(points: torch.Tensor) -> np.ndarray:
        return labels_at(drawn.volume.voxels, drawn.volume.affine, warp(points) if warp and job.atlas else points)

    labels = majority(label_of, placement.points, maps.header.affine)
    aligned, inside = brain.at(placement.points).numpy()
    figures = RegionFigures(
        map_agreement=placement.agreement,
        map_motion_mm=placement.motion_mm,
        map_distortion_mm=None if maps.phase_axis is None else placement.distortion_mm,
        template_agreement=warp.agreement if warp else None,
        labels_outside_brain=float(np.mean(inside[labels > 0] < 0.5)) if job.atlas and labels.any() else None,
    )
    return _Regions(labels, drawn.names, kind, figures, aligned)


def _find_regions(job: RegionJob, maps: _Maps) -> _Regions:
    own = read_labels(job.own) if job.own else None
    if own and (arranged := own.volume.viewed_like(maps.header.affine)).shares_grid(maps.grid):
        return _Regions(arranged.voxels, own.names, "own dseg", RegionFigures())
    if job.t1:
        return _through_t1(job, job.t1, maps, own)
    if job.own:
        raise InputError(f"{job.own.image} is not on the grid of the maps, and there is no T1w to align it by")
    brain = under_the_skin(maps.grid.with_voxels(maps.grid.voxels > 0), 2, SCALP_AND_SKULL_MM)
    doubt = "there is neither a T1w nor a dseg, so its only region is all tissue well under the skin"
    return _Regions(brain.astype(np.uint8), {1: "brain"}, "the maps' outline", RegionFigures(doubts=[doubt]))


def _rows(maps: _Maps, regions: _Regions) -> list[dict[str, Any]]:
    rows = []
    order = np.argsort(regions.labels, axis=None, kind="stable")
    labels, starts = np.unique(regions.labels.ravel()[order], return_index=True)
    for label, voxels in zip(labels.tolist(), np.split(order, starts[1:]), strict=True):
        kept = voxels[maps.usable.ravel()[voxels]]
        if not label or len(kept) < MIN_TISSUE_SHARE * len(voxels):
            continue
        for suffix, values in maps.values.items():
            lower, median, upper = np.percentile(values.flat[kept], [25, 50, 75]).tolist()
            widths = maps.half_widths.get(suffix)
            rows.append(
                {
                    "map": suffix,
                    "region": regions.names.get(label, str(label)),
                    "voxels": len(kept),
                    "median": median,
                    "spread": upper - lower,
                    "uncertainty": "" if widths is None else float(np.median(widths.flat[kept])),
                    "unit": maps.sidecars[suffix].get("Units", ""),
                    "label": label,
                    "left_out": len(voxels) - len(kept),
                    "source": regions.source,
                }
            )
    return rows


def _described(job: RegionJob, maps: _Maps, regions: _Regions) -> str:
    template = "its own template" if job.template else "the ICBM152 2009 template"
    source = {
        "atlas": f"an atlas, after a non-linear registration of the T1w's brain to {template}",
        "own dseg": "the user's own segmentation",
        "tissue classes": "the tissue classes of the T1w, with the registered ICBM152 2009 maps as priors",
    }.get(regions.source, regions.source)
    distortion = ", with a smooth distortion along phase encoding" * (maps.phase_axis is not None)
    aligned = f" The T1w was aligned rigidly to the maps{distortion}." * (regions.t1 is not None)
    return f"Regions came from {source}.{aligned} Regional medians leave out fluid and invalid voxels."


def measure(link: str, item: Item[RegionJob]) -> Product:
    maps = _read_maps(item.job)
    regions = _find_regions(item.job, maps)
    judgement = regions.figures.judge(item.name)
    if not (rows := _rows(maps, regions)):
        raise InputError(f"no region ({regions.source}) holds usable voxels of its maps; do they lie in one space?")
    metadata = {
        "Description": f"The regions that were measured, from: {regions.source}.",
        "Quality": regions.figures.for_sidecar(),
    }
    image = ResultImage(make_image(regions.labels.astype(np.int32), maps.header.geometry), metadata)
    picture = regions_picture(
        item.job.suffixes[0], maps.grid, regions.labels * maps.usable, regions.t1, maps.header.oriented
    )
    product = derivative_product(item, link, {REGIONS: image}, judgement, (REGIONS, picture))
    table = [
        {"index": label, "name": regions.names.get(label, str(label))}
        for label in np.unique(regions.labels).tolist()
        if label
    ]
    files = dict(product.files) | {item.outputs[-1]: table_bytes(("index", "name"), table)}
    facts = {"rows": rows, "maps": item.job.maps_state}
    return replace(product, files=files, facts=facts, description=_described(item.job, maps, regions))
