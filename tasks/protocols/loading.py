"""PROTOCOL as users name it: built in, a YAML file or a Pulseq file."""

from pathlib import PurePath

from infra.errors import InputError
from infra.storage import locate
from infra.tables import read_text
from infra.yaml_files import read_yaml
from models.physics.echoes import echoes
from models.physics.protocol import Protocol, UnsupportedSequenceError
from tasks.protocols.described import ProtocolFile, build_protocol
from tasks.protocols.names import BUILT_IN_PROTOCOLS
from tasks.settings import validated


def load_protocol(source: str) -> Protocol:
    location = locate(BUILT_IN_PROTOCOLS.get(source, source))
    name = PurePath(location.name)
    try:
        if name.suffix.lower() == ".seq":
            from tasks.protocols.pulseq import read_pulseq

            protocol = read_pulseq(read_text(location), name.stem)
        else:
            protocol = build_protocol(validated(ProtocolFile, read_yaml(location), location), name.stem)
        echoes(protocol)  # Expanding the pathways shows whether there are too many.
    except UnsupportedSequenceError as error:
        raise InputError(f"{location}: {error}") from None
    return protocol
