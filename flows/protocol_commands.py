"""The commands that look at a MOLED protocol, and that need neither a cohort nor a model."""

from typing import Annotated

from cyclopts import Parameter
from pydantic import TypeAdapter

from infra.storage import locate
from tasks.protocols.names import ProtocolSource


def protocol(
    protocol: str, /, *, plot: Annotated[str | None, Parameter(help="Also draw it to this PNG file.")] = None
) -> None:
    """Print a MOLED protocol's pulses, trains, echo times and echo positions.

    Example: quickmri protocol se-moled --plot se-moled.png
    """
    from tasks.protocols import inspection
    from tasks.protocols.loading import load_protocol

    loaded = load_protocol(TypeAdapter(ProtocolSource).validate_python(protocol))
    print("\n".join(inspection.describe(loaded)))
    if plot:
        inspection.plot(loaded, locate(plot))


def signal(
    protocol: str, phantom: str, out: str, /, *, exact: Annotated[bool, Parameter(help="Prune nothing.")] = False
) -> None:
    """Simulate one shot on a phantom's maps (m0, t1, t2; optionally t2_prime, b0, b1).

    Example: quickmri signal mine.seq phantom.npz signal.npy --exact
    """
    from tasks.protocols.inspection import write_signal
    from tasks.protocols.loading import load_protocol

    loaded = load_protocol(TypeAdapter(ProtocolSource).validate_python(protocol))
    print(f"Wrote a signal of shape {write_signal(loaded, locate(phantom), locate(out), exact)} to {out}")
