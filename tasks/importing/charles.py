"""`.Charles` files: headerless little-endian float32 images, (phase, readout, real and imaginary planes by train)."""

import numpy as np

from infra.errors import InputError
from models.kspace import fit_matrix, to_image, to_kspace
from models.mapping.orientation import EchoCheckError, EchoOrderError, check_echoes
from models.physics.protocol import Protocol
from tasks.importing.settings import ImportSettings
from tasks.protocols.loading import load_protocol
from tasks.protocols.names import BUILT_IN_PROTOCOLS

MAX_CHANNELS = 32


def _layouts(content: bytes, protocol: Protocol, trains: list[int], side: int | None) -> list[np.ndarray]:
    """Return the images that the file holds if it has each likely side, leaving out the sides that its size forbids."""
    values, layouts = np.frombuffer(content[: len(content) // 4 * 4], "<f4"), []
    real = 2 * np.array(trains)
    for size in [side] if side else [max(protocol.matrix) * factor for factor in (1, 2, 4)]:
        channels, rest = divmod(len(content), 4 * size**2)
        if rest or not real.max() + 2 <= channels <= MAX_CHANNELS:
            continue
        planes = values.reshape(size, size, channels).T
        if not np.isfinite(planes).all() or np.abs(planes).max() > 1e20:
            raise InputError("its values are not little-endian float32 numbers")
        layouts.append(to_image(fit_matrix(to_kspace(planes[real] + 1j * planes[real + 1]), protocol.matrix))[None])
    return layouts


def _objection(images: np.ndarray, protocol: Protocol) -> EchoCheckError | None:
    try:
        check_echoes(images, protocol)
    except EchoCheckError as error:
        return error
    return None


def _protocol_of_all_trains(content: bytes, side: int | None) -> str | None:
    """Return the built-in protocol with the most trains, and with several, whose echoes the file shows."""
    protocols = sorted(map(load_protocol, BUILT_IN_PROTOCOLS), key=lambda protocol: -len(protocol.trains))
    for protocol in (each for each in protocols if len(each.trains) > 1):
        layouts = _layouts(content, protocol, list(range(len(protocol.trains))), side)
        if any(_objection(images, protocol) is None for images in layouts):
            return protocol.name
    return None


def read_charles(content: bytes, protocol: Protocol, settings: ImportSettings) -> np.ndarray:
    """Return the complex images of a `.Charles` file, with shape (1, trains, readout, phase).

    The file does not store its size, so each likely side is tried, and exactly one has to show the protocol's echoes.
    """
    trains = settings.train_indices(len(protocol.trains))
    if not (layouts := _layouts(content, protocol, trains, settings.side)):
        raise InputError(
            f"no channel layout with {max(trains) + 1} echo train(s) fits its size, so it may be truncated. "
            "Give --side and --trains"
        )
    objections = [_objection(images, protocol) for images in layouts]
    if objections.count(None) == 1:
        return layouts[objections.index(None)]
    if None in objections:
        raise InputError(f"{objections.count(None)} channel layouts show the echoes of {protocol.name}. Give --side")
    # A layout whose echoes were found, but not their order, is the right one and tells the true cause.
    cause = next((each for each in objections if isinstance(each, EchoOrderError)), objections[0])
    advice = "Check --protocol and --trains, and give --side if the image has an unusual size"
    if whole := _protocol_of_all_trains(content, settings.side):
        advice = f"Its trains together show the echoes of {whole}: give --protocol {whole}, without --trains"
    raise InputError(f"{cause}. {advice}")
