"""Scoring a mapping bundle against an exam's own multi-echo spin-echo (MESE) and gradient-echo (MEGRE) scans."""

import io
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from matplotlib.figure import Figure
from scipy import ndimage

from infra.errors import InputError
from infra.nifti import read_header, read_image
from models.mapping.agreement import Agreement, agreement, align, block_medians, fit_decay, sampled
from models.metrics import TISSUE_LIMIT
from models.physics.echoes import MAP_NAMES
from tasks.cohort.scans import Scan
from tasks.cohort.sidecars import stated_echo_times
from tasks.cohort.volumes import Volume, foreground, read_magnitude
from tasks.methods.bundle import Bundle
from tasks.methods.mapping.card import MappingCard
from tasks.methods.mapping.reference_scans import ReferencedScan
from tasks.methods.mapping.result import MAP_SUFFIXES, map_scan
from tasks.methods.method import Scores
from tasks.quality import Figures, Limit

SCALP_MM = 12
"""Structures thinner than this, such as the scalp, are not compared."""
MIN_BLOCKS = 3


class ReferenceFigures(Figures):
    """The alignment of a multi-echo reference scan with a map."""

    reference_moved_mm: Annotated[float, Limit("the reference lay far from where its header puts it", sound=1, doubt=8)]
    """This is the mean distance by which the alignment moved the reference."""


@dataclass(frozen=True)
class _Comparison:
    name: str
    estimates: np.ndarray
    references: np.ndarray
    """Both are medians of 4x4 blocks, in seconds."""
    figures: Agreement


def _fitted(echoes: tuple[Scan, ...]) -> Volume:
    """Return the relaxation time in seconds of a multi-echo scan, with zero in the background."""
    times, volumes = [], []
    for scan in echoes:
        count = (read_header(scan.location).shape[3:] or (None,))[0]
        if len(stated := stated_echo_times(scan)) != (count or 1):
            raise InputError(f"{scan.location}: its sidecar must give an EchoTime for each of its volumes")
        times += stated
        volumes.append(read_magnitude(scan.location, count).volume)
        if not volumes[0].shares_grid(volumes[-1]):
            raise InputError(f"{scan.location} is not on the grid of the scan's other echoes")
    if len(set(times)) < 2:
        raise InputError(f"{echoes[0].location}: a reference needs at least two echo times")
    magnitudes = np.concatenate([each.voxels.reshape(*each.voxels.shape[:3], -1) for each in volumes], -1)
    rates = fit_decay(magnitudes, np.array(times))
    return volumes[0].with_voxels(foreground(magnitudes[..., np.argmin(times)]) / rates.clip(0.5))


def _thick_parts(mask: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    radius = np.ceil(SCALP_MM / 2 / spacing[:2]).astype(int)
    x, y = np.ogrid[-1 : 1 : 1j * (2 * radius[0] + 1), -1 : 1 : 1j * (2 * radius[1] + 1)]
    return ndimage.binary_opening(mask, (np.hypot(x, y) <= 1)[..., None])


def _on_grid_of(estimate: Volume, voxels: np.ndarray, to_voxels: np.ndarray, order: int) -> np.ndarray:
    points = np.indices(estimate.voxels.shape).reshape(3, -1)
    return sampled(voxels, to_voxels, points, order).reshape(estimate.voxels.shape)


def _aligned(estimate: Volume, reference: Volume, scan: Scan) -> tuple[np.ndarray, float]:
    """Return the reference's times on the map's grid, and the distance in millimetres by which it was moved."""
    to_reference = np.linalg.solve(reference.affine, estimate.affine)
    fixed, moving = (
        np.minimum(each.voxels, TISSUE_LIMIT) * _thick_parts(each.voxels > 0, each.spacing)
        for each in (estimate, reference)
    )
    if not (fixed * _on_grid_of(estimate, moving, to_reference, 0)).any():
        raise InputError(f"{scan.location} does not overlap the MOLED scan, going by their headers")
    to_reference, moved_mm = align(fixed, estimate.spacing, moving, to_reference)
    inside = moving > 0
    rates, share = (
        _on_grid_of(estimate, each, to_reference, 1) for each in (inside / reference.voxels.clip(1e-3), 1.0 * inside)
    )
    return (share > 0.9) * share / np.maximum(rates, 1e-6), moved_mm


def _regions(estimate: Volume, labels: Scan | None) -> dict[str, np.ndarray]:
    regions = {"all tissue": np.ones(estimate.voxels.shape, bool)}
    if labels:
        voxels, header = read_image(labels.location)
        numbers = _on_grid_of(estimate, voxels, np.linalg.solve(header.affine, estimate.affine), 0).round().astype(int)
        regions |= {f"label {number}": numbers == number for number in np.unique(numbers[numbers > 0])}
    return regions


def _bland_altman_plot(comparisons: list[_Comparison]) -> bytes:
    figure = Figure((5 * len(comparisons), 3.6), layout="constrained")
    for axes, each in zip(figure.subplots(1, len(comparisons), squeeze=False)[0], comparisons, strict=True):
        axes.plot(
            500 * (each.estimates + each.references), 100 * (each.estimates / each.references - 1), ".", alpha=0.5
        )
        for value, style in (
            (each.figures.bias, "-"),
            (each.figures.lower_limit, "--"),
            (each.figures.upper_limit, "--"),
        ):
            axes.axhline(100 * value, color="black", linestyle=style, linewidth=1)
        axes.set_title(f"{MAP_NAMES[each.name]}: bias {each.figures.bias:+.1%}, r {each.figures.r:.2f}")
        axes.set(xlabel="Mean of map and reference in a 4x4 block (ms)", ylabel="Map against reference (%)")
    figure.savefig(content := io.BytesIO(), format="jpeg", dpi=110)
    return content.getvalue()


def score_against_references(bundle: Bundle[MappingCard], job: ReferencedScan) -> Scores:
    """Map a scan as `infer` does. Return a row for each map and region, and a Bland-Altman plot."""
    result = map_scan(bundle, job.scan)
    rows, comparisons, judgement = [], [], result.judgement
    for name, echoes in job.references.items():
        image = result.images[f"desc-recon_{MAP_SUFFIXES[name]}"].image
        estimate = Volume(np.asarray(image.dataobj), read_header(next(iter(job.scan.parts.values())).location).affine)
        reference, moved_mm = _aligned(estimate, _fitted(echoes), echoes[0])
        judgement += ReferenceFigures(reference_moved_mm=moved_mm).judge(echoes[0].location)
        for region, mask in _regions(estimate, job.labels).items():
            blocks = block_medians(
                np.stack([estimate.voxels, reference]), mask & (reference > 0) & (estimate.voxels > 0)
            )
            blocks = blocks[:, blocks[1] < TISSUE_LIMIT]
            if blocks.shape[1] >= MIN_BLOCKS:
                figures = agreement(*blocks)
                rows.append({"scan": job.name, "map": name, "region": region} | figures._asdict())
                comparisons += [_Comparison(name, blocks[0], blocks[1], figures)] * (region == "all tissue")
            elif region == "all tissue":
                raise InputError(f"{echoes[0].location} shares too little tissue with the MOLED scan to compare them")
    return Scores(rows, _bland_altman_plot(comparisons), judgement)
