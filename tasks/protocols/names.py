"""How users name a protocol: by a built-in name, or by the path of a YAML or Pulseq file."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from infra.storage import absolute

BUILT_IN_PROTOCOLS = {path.stem: str(path) for path in sorted(Path(__file__).with_name("built_in").glob("*.yaml"))}
"""The path of each built-in protocol by its name. Adding a file to `built_in/` adds a protocol."""


def is_pulseq(source: str) -> bool:
    return source.lower().endswith(".seq")


def _protocol_source(source: str) -> str:
    if source in BUILT_IN_PROTOCOLS:
        return source
    if is_pulseq(source) or source.lower().endswith((".yaml", ".yml")):
        return absolute(source)
    raise ValueError(f"unknown protocol {source!r}; give {', '.join(BUILT_IN_PROTOCOLS)}, or a .yaml or .seq file")


ProtocolSource = Annotated[str, AfterValidator(_protocol_source)]
"""The name of a built-in protocol, or the path or URL of a YAML or Pulseq file."""
