"""Reading a MOLED scan as complex images, whichever of the BIDS forms it is stored in."""

from dataclasses import dataclass

import numpy as np

from infra.errors import InputError
from infra.nifti import Header, read_image
from tasks.cohort.scans import Scan
from tasks.cohort.voxel_values import ValueFigures, negative_share, remove_spikes, undo_overflow

MIN_SHARE_OF_JUMPS = 0.002
"""A wrapped phase jumps by over half of its range between at least this share of neighbouring voxels."""


@dataclass(frozen=True)
class MoledImages:
    images: np.ndarray
    """The complex images, with shape (slices, trains, i, j)."""
    header: Header
    values: ValueFigures
    """What was found and corrected in the magnitudes."""


def _range_without_outliers(values: np.ndarray) -> float:
    low, high = np.percentile(values, [0.05, 99.95])
    margin = 0.05 * (high - low)
    return float(np.ptp(values[(values >= low - margin) & (values <= high + margin)]))


def _in_radians(phase: np.ndarray, scan: Scan) -> np.ndarray:
    """Overlapping echoes take a wrapped phase through its whole range, which gives its unit away.

    The sidecar's `Units` is believed only for a phase that does not wrap, since converters copy it unchecked.
    """
    span, are_integers = _range_without_outliers(phase), bool((phase == phase.round()).all())
    if abs(span / (2 * np.pi) - 1) < 0.02:
        return phase
    if span < 0.9:
        raise InputError(f"{scan.location}: the phase is nearly constant, so this is magnitude data")
    if np.mean(np.abs(np.diff(phase, axis=1)) > span / 2) >= MIN_SHARE_OF_JUMPS:
        return phase * np.float32(2 * np.pi / (span + are_integers))
    if scan.metadata().get("Units") != "rad":
        raise InputError(
            f"{scan.location}: the phase spans {span:.4g} and does not wrap, so its unit is unknown; "
            'store it in radians, with "Units": "rad" in its sidecar'
        )
    return phase


def _without_spikes(images: np.ndarray) -> tuple[np.ndarray, int]:
    """Give the isolated bright voxels of (i, j, slices, trains) images the magnitude of their neighbours."""
    before = np.abs(images)
    after = before.copy()
    spikes = sum(remove_spikes(train) for train in np.moveaxis(after, -1, 0))
    return images * np.divide(after, before, out=np.ones_like(after), where=after != before), spikes


def read_moled(parts: dict[str, Scan]) -> MoledImages:
    """Read a scan from its files by `part`, undoing integer overflow and removing isolated spikes."""
    first, *others = parts.values()
    images, header = read_image(first.location)
    overflowed, negative = 0, 0.0
    if "mag" in parts and not header.is_complex:
        overflowed, negative = undo_overflow(images, header), negative_share(images)
    for other in others:
        second, its_header = read_image(other.location)
        if second.shape != images.shape or not np.allclose(header.affine, its_header.affine, atol=1e-3):
            raise InputError(f"{other.location} is not on the grid of {first.location.name}")
        images = images * np.exp(1j * _in_radians(second, other)) if "phase" in parts else images + 1j * second
    if not images.any():
        raise InputError(f"{first.location}: the image is empty")
    if not np.iscomplexobj(images) or not images.imag.any():
        raise InputError(f"{first.location}: magnitude only; MOLED needs the phase too")
    images, spikes = _without_spikes(images.reshape(*header.shape[:3], -1))
    values = ValueFigures(
        overflowed_voxels=overflowed, spikes=spikes, negative_share=negative, sform_ignored=header.sform_ignored
    )
    return MoledImages(images.transpose(2, 3, 0, 1).astype(np.complex64), header, values)
