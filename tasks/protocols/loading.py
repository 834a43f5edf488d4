"""Loading a protocol from a built-in name, a YAML file or a Pulseq file."""

from pathlib import PurePath
from typing import TYPE_CHECKING, NamedTuple

from infra.errors import InputError
from infra.storage import locate
from infra.yaml_files import read_yaml
from models.physics.echoes import echoes
from models.physics.protocol import Protocol, UnsupportedSequenceError
from tasks.protocols.described import ProtocolFile, build_protocol
from tasks.protocols.names import BUILT_IN_PROTOCOLS, is_pulseq
from tasks.protocols.pulseq.text import read_pulseq_text
from tasks.settings import validated

if TYPE_CHECKING:
    from tasks.protocols.pulseq.reading import Reading


class LoadedProtocol(NamedTuple):
    protocol: Protocol
    pulseq: "Reading | None"
    """All that its Pulseq file holds, if it comes from one."""


def read_protocol(source: str) -> LoadedProtocol:
    """Read the protocol that `source` names, and refuse one that lies outside the signal model."""
    location = locate(BUILT_IN_PROTOCOLS.get(source, source))
    name, reading = PurePath(location.name), None
    try:
        if is_pulseq(source):
            from tasks.protocols.pulseq.reading import read_pulseq  # Importing pypulseq takes about a second.

            reading = read_pulseq(read_pulseq_text(location), name.stem)
            protocol = reading.protocol
        else:
            protocol = build_protocol(validated(ProtocolFile, read_yaml(location), location), name.stem)
        echoes(protocol)  # Expanding the pathways shows whether there are too many.
    except UnsupportedSequenceError as error:
        raise InputError(f"{location}: {error}") from None
    return LoadedProtocol(protocol, reading)


def load_protocol(source: str) -> Protocol:
    """Return the protocol that `source` names. Of a Pulseq file, that is the shot which a reconstructed scan shows."""
    return read_protocol(source).protocol
