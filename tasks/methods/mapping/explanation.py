"""Whether a protocol and the maps explain a scan, and which protocol would if they do not."""

from dataclasses import dataclass

import numpy as np
import torch

from models.mapping.echo_model import EchoFit, fit_echo_model
from models.mapping.features import has_signal
from models.mapping.orientation import EchoCheckError, check_echoes, oriented_kspace
from models.mapping.separation import fit_echoes
from models.mapping.slices import MappedSlices
from models.physics.echoes import stays_distorted, varying_decays
from models.physics.protocol import Protocol
from tasks.protocols.loading import load_protocol
from tasks.protocols.names import BUILT_IN_PROTOCOLS

SUSPECT_MISFIT = 0.15
"""Above this misfit, the built-in protocols are tried on the scan."""
CLEARLY_BETTER = 0.55
"""Another protocol fits if it leaves less than this share of the misfit."""


@dataclass(frozen=True)
class Explanation:
    misfits: list[float | None]
    """The misfit of each slice, as `EchoFit` defines it."""
    misfit: float | None
    """That of the median voxel of the scan, so that a few slices at the skull base do not decide it."""
    field_variation_hz: float | None
    """The median over the slices. It is given where a spin-echo scan could pass for the protocol's single train."""


@torch.inference_mode()
def explain(kspace: np.ndarray, protocol: Protocol, names: list[str], mapped: MappedSlices) -> Explanation:
    """Simulate each slice's echoes again from its maps, and compare them with the measured ones."""
    fits: list[EchoFit] = []
    for number, maps in enumerate(torch.from_numpy(mapped.maps)):
        b0 = None if mapped.fields is None else torch.from_numpy(mapped.fields[number, 1])
        fits.append(
            fit_echo_model(
                torch.from_numpy(kspace[number]), protocol, dict(zip(names, maps, strict=True)), maps[0] > 0, b0
            )
        )
    misfits = [fit.misfit for fit in fits]
    if not (judged := [number for number, misfit in enumerate(misfits) if misfit is not None]):
        return Explanation(misfits, None, None)
    areas = np.count_nonzero(mapped.maps[judged, 0], (1, 2))
    typical = np.quantile(np.array(misfits)[judged].astype(float), 0.5, weights=areas, method="inverted_cdf")
    variation = None
    if len(protocol.trains) == 1 and not stays_distorted(protocol):
        variation = float(np.median([fits[number].field_variation_hz for number in judged]))
    return Explanation(misfits, float(typical), variation)


@torch.inference_mode()
def _misfit_without_network(images: np.ndarray, protocol: Protocol) -> float:
    try:
        scan = torch.from_numpy(oriented_kspace(images, check_echoes(images, protocol)[0], protocol))
    except EchoCheckError:
        return np.inf
    maps = dict(zip(varying_decays(protocol), fit_echoes(scan, protocol)[0], strict=True))
    misfit = fit_echo_model(scan[0], protocol, maps, has_signal(scan, protocol)[0, 0]).misfit
    return np.inf if misfit is None else misfit


def better_protocols(images: np.ndarray, protocol: Protocol, explanation: Explanation) -> list[str]:
    """Return the built-in protocols that explain a scan's typical slice clearly better than its own, the best first."""
    if explanation.misfit is None or explanation.misfit < SUSPECT_MISFIT:
        return []
    typical = images[explanation.misfits.index(explanation.misfit)][None]
    others = [each for each in map(load_protocol, BUILT_IN_PROTOCOLS) if len(each.trains) == len(protocol.trains)]
    misfits = {each.name: _misfit_without_network(typical, each) for each in others}
    limit = CLEARLY_BETTER * min(explanation.misfit, _misfit_without_network(typical, protocol))
    return sorted((name for name in misfits if misfits[name] < limit), key=misfits.__getitem__)
