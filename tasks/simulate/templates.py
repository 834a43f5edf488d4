"""Template volumes for the simulation: from PDw with T2w, measured maps, T2w alone, or built-in anatomy."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import ndimage

from infra.errors import InputError
from tasks.cohort.pairing import Route
from tasks.cohort.scans import Scan
from tasks.cohort.volumes import Volume, acquisition_order, foreground, read_anatomy, read_slices
from tasks.quality import Figures
from tasks.synthesis.heads import make_head
from tasks.synthesis.tissue import T2_RANGE

CHANNELS = ("m0", "t2", "r2_prime", "fat", "brain")
SLICE_STEP_MM = 2
STRIPPED_LITRES = 2.1
SCALP_MM, SKULL_MM = 6, 6


@dataclass(frozen=True)
class Source:
    route: Route | Literal["built-in"]
    scans: tuple[Scan | None, ...] = ()
    seed: int = 0
    echo_times: tuple[float, float] | None = None


def t2_from_two_echoes(early: np.ndarray, late: np.ndarray, interval: float) -> np.ndarray:
    """T2 = (TE2 - TE1) / ln(PDw / T2w), capped where the signal does not fall."""
    rate = np.log(np.maximum(early, 1e-12) / np.maximum(late, 1e-12)) / interval
    return 1 / rate.clip(1 / T2_RANGE[1], 1 / T2_RANGE[0])


def _on_grid_of(volume: Volume, scan: Scan) -> np.ndarray:
    other = read_anatomy(scan.location)[0].arranged_like(volume.affine)
    if not other.shares_grid(volume):
        raise InputError(f"{scan.location} is not on the grid of the scan that it goes with")
    return other.voxels


def _echo_times(source: Source, scans: list[Scan]) -> tuple[float, float]:
    stated = [scan.metadata().get("EchoTime") for scan in scans]
    if source.echo_times and (None in stated or not any(scan.sidecars for scan in scans)):
        times = list(source.echo_times)
    elif None in stated:
        raise InputError(f"{scans[0].location}: no EchoTime in the sidecars; give --echo-times-ms")
    else:
        try:
            times = np.array(stated, float).ravel().tolist()
        except (TypeError, ValueError):
            times = []
    if len(times) != 2 or not 0 < times[0] < times[1] < 1:
        raise InputError(f"{scans[0].location}: echo times {times or stated} are not two rising times in seconds")
    return times[0], times[1]


def _from_two_echoes(source: Source) -> tuple[Volume, np.ndarray]:
    scans = [scan for scan in source.scans if scan]
    first, second = _echo_times(source, scans)
    if len(scans) == 1:
        both = read_anatomy(scans[0].location, fourth_axis=2)[0]
        early, later = (both.with_voxels(both.voxels[..., n]).rearranged(acquisition_order(both)) for n in (0, 1))
        late = later.voxels
    else:
        early = read_slices(scans[0].location)
        late = _on_grid_of(early, scans[1])
    t2 = t2_from_two_echoes(early.voxels, late, second - first)
    inside = foreground(early.voxels)
    if np.median(t2[inside]) > 0.9 * T2_RANGE[1]:
        raise InputError(f"{scans[0].location}: the PDw is not brighter than the T2w, so their scales differ")
    return early.with_voxels(early.voxels * inside * np.exp(first / t2.clip(0.03))), t2


def _seconds(scan: Scan, values: np.ndarray) -> np.ndarray:
    typical = float(np.median(values[values > 0]))
    if 10 < typical < 1000:  # No tissue has a T2 of ten seconds, so these are milliseconds.
        return values / 1000
    if not 0.005 < typical < 1:
        raise InputError(f"{scan.location}: a median of {typical:g} is neither seconds nor milliseconds")
    return values


def _from_maps(t2_map: Scan, density: Scan | None, t2star_map: Scan | None) -> tuple[Volume, np.ndarray, np.ndarray]:
    volume = read_slices(t2_map.location)
    t2 = _seconds(t2_map, volume.voxels).clip(*T2_RANGE)
    m0 = _on_grid_of(volume, density) if density else (t2 / T2_RANGE[1]) ** 0.2
    t2star = _seconds(t2star_map, _on_grid_of(volume, t2star_map)) if t2star_map else t2
    r2_prime = np.where(t2star > 0, 1 / t2star.clip(T2_RANGE[0], t2) - 1 / t2, 0)
    return volume.with_voxels(m0 * foreground(m0) * (volume.voxels > 0)), t2, r2_prime


def _from_t2w(scan: Scan) -> tuple[Volume, np.ndarray]:
    """A monotone mapping that puts the median tissue at 75 ms. Each sample then bends it at random."""
    volume = read_slices(scan.location)
    inside = foreground(volume.voxels)
    brightness = np.maximum(volume.voxels / np.median(volume.voxels[inside]), 1e-3)
    t2 = 0.075 * np.where(brightness < 1, brightness**0.7, brightness**1.8)
    return volume.with_voxels(inside * np.minimum(brightness, 3) ** 0.4), t2.clip(*T2_RANGE)


def _with_scalp(m0: Volume, t2: np.ndarray, r2_prime: np.ndarray) -> np.ndarray:
    """Mark brain and fat by depth under the surface, and give a stripped brain a scalp."""
    step = max(1, round(SLICE_STEP_MM / m0.spacing[0]))
    present = m0.voxels > 0
    outlines = np.array([ndimage.binary_fill_holes(ndimage.binary_closing(s, iterations=2)) for s in present[::step]])
    coverage = min(1, present.any((1, 2)).sum() * m0.spacing[0] / 130)
    stripped = outlines.sum() * step * m0.voxel_litres < STRIPPED_LITRES * coverage
    level = np.percentile(m0.voxels[present], 95)
    margin = [(0, 0), *((n, n) for n in np.ceil((SKULL_MM + SCALP_MM) * stripped / m0.spacing[1:]).astype(int))]
    maps = np.stack([np.pad(values[::step], margin) for values in (m0.voxels / level, t2, r2_prime, t2, t2)], 1)
    for (density, time, _, fat, brain), outline in zip(maps, np.pad(outlines, margin), strict=True):
        if stripped:
            distance = ndimage.distance_transform_edt(~outline, m0.spacing[1:])
            fat[:], brain[:] = (distance > SKULL_MM) & (distance < SKULL_MM + SCALP_MM), outline
            density[fat > 0], time[fat > 0] = 0.9, 0.07
        else:
            depth = ndimage.distance_transform_edt(outline, m0.spacing[1:])
            fat[:], brain[:] = outline & (depth < SCALP_MM), depth > SCALP_MM + SKULL_MM
    return maps


def build_template(source: Source) -> tuple[np.ndarray, np.ndarray]:
    """Slices of `CHANNELS`, shape (slices, channels, x, y), and the in-plane spacing in millimetres."""
    if source.route == "built-in":
        affine = np.array([[1, 0, 0, -96], [0, 1, 0, -130], [0, 0, SLICE_STEP_MM, -44], [0, 0, 0, 1.0]])
        head = make_head(source.seed, (192, 228, 54), affine)
        maps = np.stack([head.m0, head.t2, 1 / head.t2_prime, head.fat, head.brain]).transpose(3, 0, 1, 2)
        return maps, np.ones(2)
    first, *others = source.scans
    assert first is not None
    if source.route == "maps":
        m0, t2, r2_prime = _from_maps(first, *others)
    else:
        m0, t2 = _from_t2w(first) if source.route == "t2w" else _from_two_echoes(source)
        r2_prime = np.zeros_like(t2)
    return _with_scalp(m0, t2, r2_prime), m0.spacing[1:]


def make_template(source: Source) -> tuple[np.ndarray, np.ndarray, Figures]:
    """Return the slices that show enough of a head, cropped to it, with their spacing and their quality figures."""
    maps, spacing = build_template(source)
    area = maps[:, CHANNELS.index("brain")].sum((1, 2))
    if area.max() * spacing.prod() < 1000:
        first = next(scan for scan in source.scans if scan)
        raise InputError(f"{first.location}: no slice shows enough of a head for a template")
    maps = maps[area > 0.25 * area.max()].astype(np.float32)
    maps[:, 1] = maps[:, 1].clip(*T2_RANGE)
    head = (maps[:, 0] > 0).any(0)
    return np.ascontiguousarray(maps[..., *ndimage.find_objects(head.astype(int))[0]]), spacing, Figures()
