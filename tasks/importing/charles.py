"""`.Charles` files: headerless little-endian float32 images, (phase, readout, real and imaginary planes by train)."""

from contextlib import suppress

import numpy as np

from infra.errors import InputError
from models.kspace import fit_matrix, to_image, to_kspace
from models.mapping.orientation import EchoCheckError, check_echoes
from models.physics.protocol import Protocol
from tasks.importing.settings import ImportSettings

MAX_CHANNELS = 32


def read_charles(content: bytes, protocol: Protocol, settings: ImportSettings) -> np.ndarray:
    """Return the complex images of a `.Charles` file, with shape (1, trains, readout, phase).

    The file does not store its size, so each likely side is tried, and exactly one has to show the protocol's echoes.
    """
    trains = np.array(settings.train_indices(len(protocol.trains)))
    values, images_by_side, size_fits = np.frombuffer(content[: len(content) // 4 * 4], "<f4"), {}, False
    for side in [settings.side] if settings.side else [max(protocol.matrix) * factor for factor in (1, 2, 4)]:
        channels, rest = divmod(len(content), 4 * side**2)
        if rest or not 2 * trains.max() + 2 <= channels <= MAX_CHANNELS:
            continue
        planes, size_fits = values.reshape(side, side, channels).T, True
        if not np.isfinite(planes).all() or np.abs(planes).max() > 1e20:
            raise InputError("its values are not little-endian float32 numbers")
        images = to_image(fit_matrix(to_kspace(planes[2 * trains] + 1j * planes[2 * trains + 1]), protocol.matrix))[
            None
        ]
        with suppress(EchoCheckError):
            check_echoes(images, protocol)
            images_by_side[side] = images
    if len(images_by_side) == 1:
        return next(iter(images_by_side.values()))
    cause = f"show the echoes of {protocol.name}" if size_fits else "fit its size; it may be truncated"
    raise InputError(f"{len(images_by_side) or 'no'} channel layouts {cause}. Give --side and --trains")
