"""Reading a MOLED scan, and making sure that it is of the bundle's protocol."""

import numpy as np

from infra.errors import InputError
from infra.nifti import Header, read_image
from models.physics.echoes import main_echoes
from models.physics.protocol import Protocol
from tasks.cohort.scans import Scan
from tasks.protocols.comparison import echo_times, same_timing, times_agree
from tasks.protocols.loading import load_protocol
from tasks.protocols.names import BUILT_IN_PROTOCOLS


def _radians(phase: np.ndarray, scan: Scan) -> np.ndarray:
    """Overlapping echoes take a wrapped phase through its whole range, which gives the unit away."""
    span, whole = float(np.ptp(phase)), bool((phase == phase.round()).all())
    if abs(span / (2 * np.pi) - 1) < 0.02 or (scan.metadata().get("Units") == "rad" and not whole):
        return phase
    if span < 1:
        raise InputError(f"{scan.location}: the phase is nearly constant, so this is magnitude data")
    return phase * np.float32(2 * np.pi / (span + whole))


def read_moled(parts: dict[str, Scan], protocol: Protocol) -> tuple[np.ndarray, Header]:
    """Complex images of shape (slices, trains, i, j)."""
    first, *others = parts.values()
    images, header = read_image(first.location)
    for other in others:
        second, other_header = read_image(other.location)
        if second.shape != images.shape or not np.allclose(header.affine, other_header.affine, atol=1e-3):
            raise InputError(f"{other.location} is not on the grid of {first.location.name}")
        images = images * np.exp(1j * _radians(second, other)) if "phase" in parts else images + 1j * second
    if not images.any():
        raise InputError(f"{first.location}: the image is empty")
    if not np.iscomplexobj(images) or not images.imag.any():
        raise InputError(f"{first.location}: magnitude only; MOLED needs the phase too")
    trains = header.shape[3:] or (1,)
    if trains != (len(protocol.trains),):
        raise InputError(
            f"{first.location}: shape {header.shape}, but the fourth axis counts echo trains and {protocol.name} "
            f"has {len(protocol.trains)}; store repeated shots as runs"
        )
    if (np.sort(header.shape[:2]) < 0.95 * np.sort(protocol.matrix)).any():
        raise InputError(
            f"{first.location}: {header.shape[:2]} voxels per slice, and {protocol.name} has {protocol.matrix}"
        )
    return images.reshape(*header.shape[:3], -1).transpose(2, 3, 0, 1).astype(np.complex64), header


def require_protocol(parts: dict[str, Scan], protocol: Protocol, vouched: bool) -> None:
    """Protocols can look alike in k-space, so something has to state this one. `vouched` is --protocol."""
    scan = next(iter(parts.values()))
    stated = vouched
    for metadata in (part.metadata() for part in parts.values()):
        if (name := metadata.get("MOLEDProtocol")) is not None:
            name, stated = str(name).strip().lower(), True
            if not (
                same_timing(load_protocol(name), protocol)
                if name in BUILT_IN_PROTOCOLS
                else name == protocol.name.lower()
            ):
                raise InputError(f"{scan.location}: its protocol is {name!r}, and the model is for {protocol.name!r}")
        if (times := metadata.get("MOLEDEchoTimes")) is not None:
            stated, expected = True, echo_times(protocol)
            first_train = expected[: sum(echo.train == 0 for echo in main_echoes(protocol))]
            try:
                given = np.sort(np.array(times, float).ravel())
            except (TypeError, ValueError):
                given = np.empty(0)
            if not (times_agree(given, np.sort(expected)) or times_agree(given, first_train)):
                raise InputError(
                    f"{scan.location}: its MOLEDEchoTimes are {times}, "
                    f"and the model is for {expected.round(4).tolist()} s"
                )
    if not stated:
        raise InputError(f"{scan.location}: its sidecar has neither MOLEDProtocol nor MOLEDEchoTimes; give --protocol")
