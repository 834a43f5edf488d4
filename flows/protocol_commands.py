"""The commands that look at a MOLED protocol, and that need neither a cohort nor a model."""

import io
from typing import Annotated

from cyclopts import Parameter
from pydantic import TypeAdapter

from infra.errors import InputError
from infra.ownership import store_named_file
from infra.storage import locate
from tasks.protocols.names import ProtocolSource, is_pulseq
from tasks.protocols.settings import RegionSettings, ScannerSettings

_REGION, _SCANNER = RegionSettings.model_construct(), ScannerSettings.model_construct()


def _source(protocol: str) -> str:
    return TypeAdapter(ProtocolSource).validate_python(protocol)


def protocol(
    protocol: str,
    /,
    *,
    plot: Annotated[str | None, Parameter(help="Draw the echoes, or the comparison, to this PNG file.")] = None,
    compare: Annotated[
        list[str] | None,
        Parameter(consume_multiple=True, negative=(), help="Compare its best possible precision with these protocols."),
    ] = None,
    write_pulseq: Annotated[str | None, Parameter(help="Write it for a scanner, to this .seq file.")] = None,
    region: Annotated[RegionSettings, Parameter(name="*", group="With --compare")] = _REGION,
    scanner: Annotated[ScannerSettings, Parameter(name="*", group="With --write-pulseq")] = _SCANNER,
) -> None:
    """Print a MOLED protocol's pulses, trains and echoes, compare it with others, or write it for a scanner.

    Example: quickmri protocol my-moled.seq --compare se-moled mqmoled --plot precision.png
    """
    from models.physics.precision import Region
    from tasks.protocols import inspection
    from tasks.protocols.loading import load_protocol, read_protocol

    if write_pulseq and not is_pulseq(write_pulseq):
        raise InputError(f"--write-pulseq {write_pulseq}: the name must end in .seq")
    if scanner.model_fields_set and not write_pulseq:
        raise InputError(f"--{min(scanner.model_fields_set).replace('_', '-')} applies only with --write-pulseq")
    loaded = read_protocol(_source(protocol))
    compared = {protocol: loaded.protocol} | {other: load_protocol(_source(other)) for other in compare or ()}
    square = Region(region.region_mm / 1e3, region.noise)
    shows_bounds = bool(compare or region.model_fields_set)
    print("\n".join(inspection.compare(compared, square) if shows_bounds else inspection.describe(loaded)))
    if write_pulseq:
        from tasks.protocols.exporting import export_pulseq

        text, summary = export_pulseq(loaded.protocol, scanner)
        store_named_file(locate(write_pulseq), text.encode())
        print(f"\nWrote {write_pulseq}. {summary}")
    if plot:
        from tasks.protocols.plots import plot_bounds, plot_echoes

        store_named_file(locate(plot), plot_bounds(compared, square) if shows_bounds else plot_echoes(loaded.protocol))


def signal(
    protocol: str, phantom: str, out: str, /, *, exact: Annotated[bool, Parameter(help="Prune nothing.")] = False
) -> None:
    """Simulate a protocol's raw signal on a phantom's maps (m0, t1, t2; optionally t2_prime, b0, b1).

    Example: quickmri signal mine.seq phantom.npz signal.npy --exact
    """
    import numpy as np

    from tasks.protocols.signals import read_phantom, signal_of

    simulated = signal_of(_source(protocol), read_phantom(locate(phantom)), exact)
    np.save(content := io.BytesIO(), simulated)
    store_named_file(locate(out), content.getvalue())
    print(f"Wrote a signal of shape {simulated.shape} to {out}")
