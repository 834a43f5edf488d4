"""The echo check: whether a scan shows a protocol's echoes, and how it was flipped or conjugated on its way here."""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import torch
from scipy import ndimage

from models.kspace import fit_matrix, to_kspace
from models.mapping.separation import WINDOW, echo_distance, locate_echoes
from models.physics.echoes import main_echoes
from models.physics.protocol import Protocol

MIN_SHARE_IN_ECHOES = 0.5
MIN_PEAK = 5
"""Each echo's peak power must be this many times the median power of k-space."""
MIN_DECAY = 1.3
"""The first echo must be this much stronger than the last. Without relaxation, four 30-degree pulses give 0.8, and
their conjugate gives 1.25."""


class EchoCheckError(ValueError):
    """The scan's k-space does not show the protocol's echoes."""


class EchoOrderError(EchoCheckError):
    """The echoes are there, but they do not decay as the protocol's do."""


@dataclass(frozen=True)
class Orientation:
    """How stored images have to be turned to show a protocol's echoes.

    A half turn and a conjugation move the echoes alike, and a model trained on both signs of B0 takes either.
    """

    transposed: bool
    mirrored: bool
    conjugated: bool

    def apply(self, images: np.ndarray) -> np.ndarray:
        images = images.swapaxes(-2, -1) if self.transposed else images
        images = images[..., ::-1, :] if self.mirrored else images
        return images.conj() if self.conjugated else images

    def undo(self, maps: np.ndarray) -> np.ndarray:
        maps = maps[..., ::-1, :] if self.mirrored else maps
        return maps.swapaxes(-2, -1) if self.transposed else maps


@dataclass(frozen=True)
class _Found:
    positions: np.ndarray
    peaks: np.ndarray
    energies: np.ndarray
    """Each echo's share of all the energy."""
    distinct: bool
    """Whether each is a peak of its own, and not the slope of something beside it."""

    @property
    def score(self) -> float:
        return float(np.exp(np.log(self.peaks + 1e-12).mean()))


def _find(power: np.ndarray, protocol: Protocol) -> _Found:
    positions, heights = (each[0].numpy() for each in locate_echoes(torch.from_numpy(power)[None], protocol))
    read, phase = np.ix_(*(np.arange(size) - size // 2 for size in protocol.matrix))
    windows = [np.hypot(read - x, phase - y) <= 1.1 * WINDOW * echo_distance(protocol) for x, y in positions]
    placed = list(zip((echo.train for echo in main_echoes(protocol)), windows, strict=True))
    energies = np.array([power[train][window].sum() for train, window in placed]) / power.sum()
    smooth = ndimage.gaussian_filter(power, (0, 1.2, 1.2))
    distinct = all(
        smooth[train][window].max() < 2 * height for (train, window), height in zip(placed, heights, strict=True)
    )
    return _Found(positions, heights / max(np.median(power), 1e-12 * power.max()), energies, distinct)


def _decay(energies: np.ndarray, protocol: Protocol) -> float:
    """Return the amplitude of a train's least decayed echo over that of its most decayed one.

    The train with the greatest ratio counts, since T2 shows in some and T2' in others.
    """
    main, ratios = main_echoes(protocol), []
    order = sorted(range(len(main)), key=lambda n: main[n].echo_time + abs(main[n].dephasing_time))
    for train in {echo.train for echo in main}:
        own = energies[[n for n in order if main[n].train == train]]
        ratios.append(float(np.sqrt(own[0] / own[-1])))
    return max(ratios)


def oriented_kspace(images: np.ndarray, orientation: Orientation, protocol: Protocol) -> np.ndarray:
    return fit_matrix(to_kspace(orientation.apply(images)), protocol.matrix)


def check_echoes(images: np.ndarray, protocol: Protocol) -> tuple[Orientation, np.ndarray]:
    """Return the orientation in which complex (slices, trains, i, j) images show the echoes, and their positions."""
    if not images.any():
        raise EchoCheckError("the image is empty")
    images = images[:: len(images) // 8 + 1] / np.abs(images).max()
    found = {}
    for flags in product((False, True), repeat=3):
        power = np.square(np.abs(oriented_kspace(images, Orientation(*flags), protocol))).sum(0)
        found[Orientation(*flags)] = _find(power, protocol)
    best = max(found, key=lambda orientation: found[orientation].score)
    seen = found[best]
    if not seen.distinct or seen.energies.sum() < MIN_SHARE_IN_ECHOES or seen.peaks.min() < MIN_PEAK:
        raise EchoCheckError(
            f"its k-space does not show the {len(seen.peaks)} echoes of {protocol.name} as distinct peaks"
        )
    twin = replace(best, conjugated=not best.conjugated)
    if found[twin].score > 0.3 * seen.score:
        # The pattern is nearly point-symmetric, so only the order of the energies shows a conjugation.
        decays = {each: _decay(found[each].energies, protocol) for each in (best, twin)}
        best = max(decays, key=lambda each: decays[each])
        if decays[best] < MIN_DECAY:
            raise EchoOrderError(
                f"its echoes lie where those of {protocol.name} do, but the first and the last are too alike in "
                "energy to tell their order in time"
            )
    return best, found[best].positions
