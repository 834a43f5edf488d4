"""The calls that describe a MOLED protocol and simulate its signal."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from quickmri._errors import public_call

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True)
class ProtocolSummary:
    """A MOLED protocol. Printing it gives what `quickmri protocol` prints."""

    name: str
    source: str
    """The built-in name, or the location of the file."""
    matrix: tuple[int, int]
    """The number of samples and of lines."""
    field_of_view_mm: tuple[float, ...]
    echo_times: list[float]
    """The echo times of the main echoes in seconds, by train."""
    description: str = field(repr=False)

    def __str__(self) -> str:
        return self.description


def _source(given: str | os.PathLike[str] | ProtocolSummary) -> str:
    from pydantic import TypeAdapter

    from tasks.protocols.names import ProtocolSource

    name = given.source if isinstance(given, ProtocolSummary) else os.fspath(given)
    return TypeAdapter(ProtocolSource).validate_python(name)


def protocol(source: str | os.PathLike[str]) -> ProtocolSummary:
    """Read a built-in protocol by its name, or a YAML or Pulseq file by its path."""
    with public_call():
        from tasks.protocols.comparison import echo_times
        from tasks.protocols.inspection import describe
        from tasks.protocols.loading import read_protocol

        loaded = read_protocol(source := _source(source))
        read, text = loaded.protocol, "\n".join(describe(loaded))
        field_of_view = tuple(1e3 * size for size in read.field_of_view)
        return ProtocolSummary(read.name, source, read.matrix, field_of_view, echo_times(read).tolist(), text)


def signal(
    protocol: str | os.PathLike[str] | ProtocolSummary,
    phantom: str | os.PathLike[str] | Mapping[str, Any],
    *,
    exact: bool = False,
) -> np.ndarray:
    """Return the complex signal of one ideal shot as (lines, samples), as `quickmri signal` writes it.

    `phantom` is an `.npz` file or a mapping of 2D arrays over the field of view: `m0`, `t1` and `t2` in seconds, and
    optionally `t2_prime` in seconds, `b0` in hertz and `b1`. With `exact`, no weak coherence pathway is left out.
    """
    with public_call():
        from infra.storage import locate
        from tasks.protocols.signals import checked_phantom, read_phantom, signal_of

        is_file = isinstance(phantom, str | os.PathLike)
        maps = read_phantom(locate(phantom)) if is_file else checked_phantom(phantom, "the phantom")  # type: ignore[arg-type]
        return signal_of(_source(protocol), maps, exact)
