"""Writing a protocol for a scanner, and checking what was written."""

import numpy as np

from infra.errors import InputError
from models.physics.protocol import Protocol, UnsupportedSequenceError
from tasks.protocols.comparison import ECHO_TIME_TOLERANCE, echo_time_error
from tasks.protocols.pulseq.reading import read_pulseq
from tasks.protocols.pulseq.writing import write_pulseq
from tasks.protocols.settings import ScannerSettings


def export_pulseq(protocol: Protocol, settings: ScannerSettings) -> tuple[str, str]:
    """Return the text of a protocol's Pulseq file, and a sentence on what it plays. The file is read back for that."""
    try:
        text = write_pulseq(protocol, settings)
        reading = read_pulseq(text, protocol.name)
    except UnsupportedSequenceError as error:
        raise InputError(f"{protocol.name} cannot be written: {error}") from None
    if (error_s := echo_time_error(protocol, reading.protocol)) > ECHO_TIME_TOLERANCE:
        cause = (
            "a main echo would leave its train" if np.isinf(error_s) else f"an echo would be {1e3 * error_s:.2f} ms off"
        )
        raise InputError(f"{protocol.name} cannot be written: on the gradient raster, {cause}")
    return text, (
        f"It plays {settings.slices} slice(s) in {reading.blocks.edges[-1]:.1f} s, with echo times within "
        f"{1e3 * error_s:.3f} ms of the protocol's. No scanner has run such a file: check its SAR and nerve "
        "stimulation there first."
    )
