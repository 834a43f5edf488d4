"""The signal that a protocol gives on a user's own phantom."""

import io
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from infra.errors import InputError
from infra.storage import Location, locate
from models.physics.protocol import Protocol, UnsupportedSequenceError
from models.physics.signal import Phantom, simulate
from tasks.protocols.loading import load_protocol
from tasks.protocols.names import is_pulseq
from tasks.protocols.pulseq.text import read_pulseq_text

MAX_SIDE = 4096
_REQUIRED, _OPTIONAL = ("m0", "t1", "t2"), ("t2_prime", "b0", "b1")


def checked_phantom(given: Mapping[str, Any], origin: object) -> Phantom:
    """Make a phantom from 2D maps or numbers under the names of its fields. Errors name their `origin`."""
    if missing := [name for name in _REQUIRED if name not in given]:
        raise InputError(f"{origin}: holds no {', '.join(missing)}")
    try:
        names = [name for name in (*_REQUIRED, *_OPTIONAL) if name in given]
        maps = {name: np.asarray(given[name]).astype(np.float32, casting="same_kind") for name in names}
    except (ValueError, TypeError):
        raise InputError(f"{origin}: its maps must hold real numbers") from None
    for name, values in maps.items():
        if maps["m0"].ndim != 2 or values.shape not in (maps["m0"].shape, ()):
            raise InputError(f"{origin}: {name} has shape {values.shape}; all maps must share one 2D shape")
        used = np.broadcast_to(values, maps["m0"].shape)[maps["m0"] != 0]
        if not (used > 0 if name.startswith("t") else np.isfinite(used)).all():
            raise InputError(
                f"{origin}: {name} must be {'positive' if name.startswith('t') else 'finite'} where m0 is not zero"
            )
    return Phantom(**maps)


def read_phantom(location: Location) -> Phantom:
    """Read a phantom from an `.npz` file."""
    content = location.read()
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if any(entry.file_size > 8 * MAX_SIDE**2 + 1024 for entry in archive.infolist()):
                raise InputError(f"{location}: a map is larger than the limit of {MAX_SIDE} x {MAX_SIDE}")
        return checked_phantom(np.load(io.BytesIO(content)), location)
    except zipfile.BadZipFile:
        raise InputError(f"{location}: not an .npz file of real-valued maps") from None


def signal_of(protocol: str | Protocol, phantom: Phantom, exact: bool = False) -> np.ndarray:
    """Return the signal of an ideal scanner as (readouts, samples), or flat if the readouts differ in length.

    A Pulseq file gives every readout that it acquires, in order.
    """
    try:
        if isinstance(protocol, str) and is_pulseq(protocol):
            from tasks.protocols.pulseq.playing import raw_signal

            lines = raw_signal(read_pulseq_text(locate(protocol)), phantom, exact)
        else:
            shot = load_protocol(protocol) if isinstance(protocol, str) else protocol
            lines = [line for train in simulate(shot, phantom, exact=exact) for line in train]
    except UnsupportedSequenceError as error:
        raise InputError(f"{getattr(protocol, 'name', protocol)}: {error}") from None
    return np.stack(lines) if len(set(map(len, lines))) == 1 else np.concatenate(lines)
