"""Faults in a magnitude image's values: integer overflow, isolated spikes, and values that are not magnitudes."""

from itertools import product
from typing import Annotated

import numpy as np
import scipy  # It loads scipy.ndimage on first use, which `quickmri check` never makes.

from infra.nifti import Header
from tasks.quality import Figures, Limit

SPIKE_FLOOR = 1.5
"""A spike is at least this many times the image's bright level."""
SPIKE_OVER_NEIGHBOURS = 2.5
"""A spike of one or two voxels is this many times its second brightest neighbour. Real vessels reach 1.7."""
CLUSTER_OVER_NEIGHBOURS = 4.0
"""A spike of up to eight voxels is this many times its surroundings and the bright level. Real vessels reach 2.3."""
_NEIGHBOURS = np.array([offset for offset in product((-1, 0, 1), repeat=3) if any(offset)])


class ValueFigures(Figures):
    """What the reader found in the values of one magnitude image."""

    overflowed_voxels: int = 0
    """The number of voxels that had overflowed a signed integer, and were restored."""
    spikes: int = 0
    """The number of isolated bright voxels that were replaced by the median of their neighbours."""
    negative_share: Annotated[
        float,
        Limit(
            "much of the image is negative, as after z-scoring or another shift of its intensities",
            sound=0,
            doubt=0.05,
            failure=0.15,
            advice="give the magnitude image as it was before any intensity normalisation",
        ),
    ] = 0.0
    """The share of the voxels with signal that are clearly negative. Interpolation leaves under 0.001."""
    sform_ignored: bool = False
    """Whether the header's sform was broken, so that its qform was used."""

    def corrections(self, image: str) -> list[str]:
        """Say in words, for a result's sidecar, what was corrected in the image with this name."""
        made = {
            f"restored {self.overflowed_voxels} voxels that had overflowed a signed integer": self.overflowed_voxels,
            f"replaced {self.spikes} isolated bright voxels by the median of their neighbours": self.spikes,
            "used the qform, because the sform is broken": self.sform_ignored,
        }
        return [f"{image}: {correction}" for correction, count in made.items() if count]


def _sample(voxels: np.ndarray) -> np.ndarray:
    return voxels.ravel(order="K")[::7]


def _bright_level(voxels: np.ndarray) -> float:
    """Return the brightness of the brightest tissue, which a few voxels cannot move."""
    positive = (sample := _sample(voxels))[sample > 0]
    return float(np.percentile(positive, 99.5)) if positive.size else np.inf


def undo_overflow(voxels: np.ndarray, header: Header) -> int:
    """Restore, in place, magnitudes that turned negative when they were stored as signed integers.

    Unsigned values above 32,767 read as 65,536 too low in an int16 file. They show as very negative voxels beside very
    bright ones, which no signed image has. The function returns the number of voxels that it restored.
    """
    period = header.overflow_period
    if np.iscomplexobj(voxels) or voxels.min() > -period / 8 or np.ptp(voxels) > period:
        return 0
    negative = voxels < 0
    if not header.holds_integers and (voxels[negative] % 1).any():  # Whole numbers may have been integers before.
        return 0
    brightest_beside = scipy.ndimage.maximum_filter(voxels, (3, 3, 3, *[1] * (voxels.ndim - 3)))
    rim = (voxels < -period / 8) & (brightest_beside >= 0)
    if not rim.any() or np.median(brightest_beside[rim] - voxels[rim]) < 0.6 * period:
        return 0
    # Interpolation leaves slightly negative patches in the dark, and those have not overflowed.
    patches = scipy.ndimage.label(negative)[0]
    overflowed = np.isin(patches, patches[negative & (brightest_beside - voxels > period / 4)])
    voxels[overflowed] += period
    return int(overflowed.sum())


def remove_spikes(voxels: np.ndarray) -> int:
    """Replace, in place, the isolated bright voxels of a 3D image by their neighbours' median, and count them."""
    level = _bright_level(voxels)
    if voxels.max() <= SPIKE_FLOOR * level:
        return 0
    places = np.argwhere(voxels > SPIKE_FLOOR * level)
    around = places[:, None] + _NEIGHBOURS
    within = around.clip(0, np.array(voxels.shape) - 1)
    neighbours = np.where((around == within).all(-1), voxels[tuple(within.T)].T, np.nan)
    values, ranked = voxels[tuple(places.T)], -np.sort(-neighbours)
    is_spike = values / SPIKE_OVER_NEIGHBOURS > ranked[:, 1]
    is_spike |= values / CLUSTER_OVER_NEIGHBOURS > np.fmax(ranked[:, 7], level)
    # The end of a bright vessel also has one bright neighbour only, but that neighbour is no spike.
    marked = np.zeros(voxels.shape, bool)
    marked[tuple(places[is_spike].T)] = True
    is_spike &= ~((neighbours > values[:, None] / SPIKE_OVER_NEIGHBOURS) & ~marked[tuple(within.T)].T).any(1)
    voxels[tuple(places[is_spike].T)] = np.nanmedian(neighbours[is_spike], axis=1)
    return int(is_spike.sum())


def negative_share(voxels: np.ndarray) -> float:
    """Return the share of the voxels with signal that are clearly negative."""
    sample = _sample(voxels)
    sample = sample[sample > sample.min()]  # Some scanners pad the field of view with one negative value.
    signal = sample[np.abs(sample) > 0.1 * _bright_level(sample)]
    return float(np.mean(signal < 0)) if signal.size else 0.0
