"""`.Charles` files: headerless little-endian float32 images, (phase, readout, real and imaginary parts by train)."""

from contextlib import suppress

import numpy as np

from infra.errors import InputError
from models.kspace import fit_matrix, to_image, to_kspace
from models.mapping.orientation import EchoCheckError, check_echoes
from models.physics.protocol import Protocol
from tasks.importing.settings import ImportSettings

MAX_CHANNELS = 32


def read_charles(content: bytes, protocol: Protocol, settings: ImportSettings) -> np.ndarray:
    """Complex images (slices, trains, readout, phase). The size is not stored, so the echoes have to confirm it."""
    trains = np.array(settings.train_indices(len(protocol.trains)))
    values, found, fitting = np.frombuffer(content[: len(content) // 4 * 4], "<f4"), {}, False
    for side in [settings.side] if settings.side else [max(protocol.matrix) * factor for factor in (1, 2, 4)]:
        channels, rest = divmod(len(content), 4 * side**2)
        if rest or not 2 * trains.max() + 2 <= channels <= MAX_CHANNELS:
            continue
        parts, fitting = values.reshape(side, side, channels).T, True
        if not np.isfinite(parts).all() or np.abs(parts).max() > 1e20:
            raise InputError("its values are not little-endian float32 numbers")
        images = to_image(fit_matrix(to_kspace(parts[2 * trains] + 1j * parts[2 * trains + 1]), protocol.matrix))[None]
        with suppress(EchoCheckError):
            check_echoes(images, protocol)
            found[side] = images
    if len(found) == 1:
        return next(iter(found.values()))
    cause = f"show the echoes of {protocol.name}" if fitting else "fit its size; it may be truncated"
    raise InputError(f"{len(found) or 'no'} channel layouts {cause}. Give --side and --trains")
