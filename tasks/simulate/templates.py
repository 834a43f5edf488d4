"""Anatomy templates for the simulation, made from measured maps, a PDw with a T2w, a T2w alone, or a built-in head."""

from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import numpy as np
from scipy import ndimage

from infra.errors import InputError
from infra.storage import Location
from tasks.cohort.label_maps import read_labels
from tasks.cohort.pairing import Route
from tasks.cohort.scans import Scan
from tasks.cohort.sidecars import require_t2_weighting, stated_echo_times
from tasks.cohort.volumes import Volume, acquisition_order, foreground, read_magnitude, read_map
from tasks.quality import Figures, Limit
from tasks.synthesis.heads import head_slices
from tasks.synthesis.labelled_heads import paint_slices
from tasks.synthesis.tissue import T2_RANGE, TYPICAL_T2

CHANNELS = ("m0", "t2", "r2_prime", "fat", "brain")
"""A template's maps: proton density, T2 in seconds, R2' in 1/s, and masks of the scalp's fat and of the brain."""
SLICE_STEP_MM = 2
BRAIN_HEIGHT_MM = 130
STRIPPED_LITRES = 2.1
"""An image whose outline encloses less than this over a brain's height has lost its skull and scalp."""
SCALP_MM, SKULL_MM = 6, 6
MIN_BRAIN_AREA_MM2 = 1000
MIN_FLUID_CONTRAST = 3.0
"""Two echoes show fluid if their slowest decay is slower than the median one by this many 1/s."""
_RESCALE = "give both echoes as the scanner made them, before any rescaling, and check their echo times"


@dataclass(frozen=True)
class Source:
    """What one template is made from."""

    route: Route | Literal["built-in", "labels"]
    scans: tuple[Scan | None, ...] = ()
    """The scans, as `pairing.template_scans` gives them."""
    seed: int = 0
    """The seed of a built-in head."""
    echo_times: tuple[float, float] | None = None
    """The echo times in seconds of a PDw and a T2w that do not state their own."""
    label_map: Location | None = None


class TemplateFigures(Figures):
    """The decay between a PDw and a T2w. A factor f between their scales adds ln(f) / (TE2 - TE1) to every rate."""

    fluid_r2: Annotated[
        float | None,
        Limit("even fluid decays quickly, so the PDw is on a higher scale than the T2w", 2, 6, 9, _RESCALE),
    ] = None
    """The second percentile of the decay rate in 1/s, if the image shows fluid."""
    tissue_r2: Annotated[
        float | None,
        Limit("the PDw is hardly brighter than the T2w, so their scales differ", 12, 4, 1.7, _RESCALE),
    ] = None
    """The median decay rate in 1/s."""


class TemplateSlices(NamedTuple):
    """A finished template."""

    maps: np.ndarray
    """The shape is (slices, `CHANNELS`, x, y)."""
    spacing_mm: np.ndarray
    """The voxel sizes along x and y."""
    figures: TemplateFigures


class _TissueMaps(NamedTuple):
    m0: Volume
    t2: np.ndarray
    r2_prime: np.ndarray
    figures: TemplateFigures


def t2_from_two_echoes(early: np.ndarray, late: np.ndarray, interval: float) -> np.ndarray:
    """Return T2 = (TE2 - TE1) / ln(PDw / T2w) in seconds, limited to `T2_RANGE`. `interval` is TE2 - TE1."""
    return 1 / _decay_rate(early, late, interval).clip(1 / T2_RANGE[1], 1 / T2_RANGE[0])


def _decay_rate(early: np.ndarray, late: np.ndarray, interval: float) -> np.ndarray:
    return np.log(np.maximum(early, 1e-12) / np.maximum(late, 1e-12)) / interval


def _on_grid_of(volume: Volume, other: Volume, scan: Scan) -> np.ndarray:
    """Return the voxels of `other`, which was read from `scan`, in the axis order of `volume`."""
    if not (other := other.arranged_like(volume.affine)).shares_grid(volume):
        raise InputError(f"{scan.location} is not on the grid of the scan that it goes with")
    return other.voxels


def _echo_times(scans: list[Scan], given: tuple[float, float] | None) -> tuple[float, float]:
    stated = [stated_echo_times(scan) for scan in scans]
    if all(stated):
        times = [time for each in stated for time in each]
    elif given:
        times = list(given)
    else:
        raise InputError(f"{scans[0].location}: no EchoTime is known for it; give --echo-times-ms")
    if len(times) != 2 or not 0 < times[0] < times[1] < 1:
        raise InputError(f"{scans[0].location}: echo times {times} are not two rising times in seconds")
    return times[0], times[1]


def _from_two_echoes(scans: list[Scan], given_times: tuple[float, float] | None) -> _TissueMaps:
    first, second = _echo_times(scans, given_times)
    if len(scans) == 1:
        images = [read_magnitude(scans[0].location, fourth_axis=2)]
        both = images[0].volume
        early, later = (both.with_voxels(both.voxels[..., n]).rearranged(acquisition_order(both)) for n in (0, 1))
    else:
        images = [read_magnitude(scan.location) for scan in scans]
        early, later = images[0].in_slices(), images[1].volume
    late, inside = _on_grid_of(early, later, scans[-1]), foreground(early.voxels)
    fluid, tissue = np.percentile(_decay_rate(early.voxels[inside], late[inside], second - first), [2, 50])
    figures = TemplateFigures(
        fluid_r2=fluid if tissue - fluid > MIN_FLUID_CONTRAST else None,
        tissue_r2=tissue,
        doubts=[doubt for image in images for doubt in image.doubts],
    )
    t2 = t2_from_two_echoes(early.voxels, late, second - first)
    m0 = early.with_voxels(early.voxels * inside * np.exp(first / t2.clip(0.03)))
    return _TissueMaps(m0, t2, np.zeros_like(t2), figures)


def _in_seconds(scan: Scan, times: np.ndarray) -> np.ndarray:
    typical = float(np.median(times[times > 0]))
    if 10 < typical < 1000:  # No tissue has a T2 of ten seconds, so these are milliseconds.
        return times / 1000
    if not 0.005 < typical < 1:
        raise InputError(f"{scan.location}: a median of {typical:g} is neither seconds nor milliseconds")
    return times


def _from_maps(t2_map: Scan, density: Scan | None, t2star_map: Scan | None) -> _TissueMaps:
    """Take the maps as measured. Without a density image, the density rises gently with T2."""
    volume, header = read_map(t2_map.location)
    volume = volume.rearranged(acquisition_order(volume, slice_axis=header.slice_axis))
    t2star = t2 = _in_seconds(t2_map, volume.voxels).clip(*T2_RANGE)
    m0 = _on_grid_of(volume, read_magnitude(density.location).volume, density) if density else (t2 / T2_RANGE[1]) ** 0.2
    if t2star_map:
        t2star = _in_seconds(t2star_map, _on_grid_of(volume, read_map(t2star_map.location)[0], t2star_map))
    r2_prime = np.where(t2star > 0, 1 / t2star.clip(T2_RANGE[0], t2) - 1 / t2, 0)
    return _TissueMaps(volume.with_voxels(m0 * foreground(m0) * (volume.voxels > 0)), t2, r2_prime, TemplateFigures())


def _from_t2w(scan: Scan) -> _TissueMaps:
    """Make T2 rise with brightness, and put the median tissue at `TYPICAL_T2`. Each sample then bends this curve."""
    require_t2_weighting(scan)
    image = read_magnitude(scan.location)
    volume = image.in_slices()
    inside = foreground(volume.voxels)
    brightness = np.maximum(volume.voxels / np.median(volume.voxels[inside]), 1e-3)
    t2 = (TYPICAL_T2 * np.where(brightness < 1, brightness**0.7, brightness**1.8)).clip(*T2_RANGE)
    m0 = volume.with_voxels(inside * np.minimum(brightness, 3) ** 0.4)
    return _TissueMaps(m0, t2, np.zeros_like(t2), TemplateFigures(doubts=image.doubts))


def _with_scalp(tissue: _TissueMaps) -> TemplateSlices:
    """Mark brain and fat by their depth under the surface, and give a stripped brain a scalp."""
    m0, spacing = tissue.m0, tissue.m0.spacing[1:]
    step = max(1, round(SLICE_STEP_MM / m0.spacing[0]))
    present = m0.voxels > 0
    outlines = np.array([ndimage.binary_fill_holes(ndimage.binary_closing(s, iterations=2)) for s in present[::step]])
    coverage = min(1, present.any((1, 2)).sum() * m0.spacing[0] / BRAIN_HEIGHT_MM)
    stripped = outlines.sum() * step * m0.voxel_litres < STRIPPED_LITRES * coverage
    margin = [(0, 0), *((n, n) for n in np.ceil((SKULL_MM + SCALP_MM) * stripped / spacing).astype(int))]
    no_mask = np.zeros_like(tissue.t2)
    channels = (m0.voxels / np.percentile(m0.voxels[present], 95), tissue.t2, tissue.r2_prime, no_mask, no_mask)
    maps = np.stack([np.pad(values[::step], margin) for values in channels], 1)
    for (density, t2, _, fat, brain), outline in zip(maps, np.pad(outlines, margin), strict=True):
        if stripped:
            distance = ndimage.distance_transform_edt(~outline, spacing)
            fat[:], brain[:] = (distance > SKULL_MM) & (distance < SKULL_MM + SCALP_MM), outline
            density[fat > 0], t2[fat > 0] = 0.9, 0.07
        else:
            depth = ndimage.distance_transform_edt(outline, spacing)
            fat[:], brain[:] = outline & (depth < SCALP_MM), depth > SCALP_MM + SKULL_MM
    return TemplateSlices(maps, spacing, tissue.figures)


def _built_in(seed: int) -> TemplateSlices:
    maps = head_slices(seed, lowest_mm=-44, step_mm=SLICE_STEP_MM, count=54)
    return TemplateSlices(maps, np.ones(2), TemplateFigures())


def _from_scans(source: Source) -> TemplateSlices:
    scans = [scan for scan in source.scans if scan]
    if source.route == "maps":
        tissue = _from_maps(scans[0], *source.scans[1:])
    else:
        tissue = _from_t2w(scans[0]) if source.route == "t2w" else _from_two_echoes(scans, source.echo_times)
    tissue.figures.judge(scans[0].location)
    template = _with_scalp(tissue)
    if _brain_voxels(template.maps).max() * template.spacing_mm.prod() < MIN_BRAIN_AREA_MM2:
        raise InputError(f"{scans[0].location}: no slice shows enough of a head for a template")
    return template


def _brain_voxels(maps: np.ndarray) -> np.ndarray:
    return maps[:, CHANNELS.index("brain")].sum((1, 2))


def make_template(source: Source) -> TemplateSlices:
    """Make a template: the slices with at least a quarter of the largest area of brain, cropped to the head."""
    if source.label_map:
        labels = read_labels(source.label_map)
        maps = paint_slices(labels, int(np.count_nonzero(labels)), SLICE_STEP_MM)  # The seed follows from the content.
        spacing, figures = np.ones(2), TemplateFigures()
    else:
        maps, spacing, figures = _built_in(source.seed) if source.route == "built-in" else _from_scans(source)
    area = _brain_voxels(maps)
    maps = maps[area > 0.25 * area.max()].astype(np.float32)
    maps[:, 1] = maps[:, 1].clip(*T2_RANGE)
    head = (maps[:, 0] > 0).any(0)
    return TemplateSlices(np.ascontiguousarray(maps[..., *ndimage.find_objects(head.astype(int))[0]]), spacing, figures)
