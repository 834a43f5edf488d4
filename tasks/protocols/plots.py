"""Pictures of protocols, as PNG."""

import io
from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

from models.physics.echoes import MAP_NAMES, echoes
from models.physics.precision import Region, relative_bounds, t2star_of
from models.physics.protocol import Protocol
from tasks.protocols.inspection import TISSUE_T2


def _png(figure: Figure) -> bytes:
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    return picture.getvalue()


def plot_echoes(protocol: Protocol) -> bytes:
    """Draw the protocol's timeline, and where its echoes lie in k-space."""
    figure = Figure(figsize=(11, 4), layout="constrained")
    timeline, plane = figure.subplots(1, 2, width_ratios=(2, 1))
    timeline.stem([p.time * 1e3 for p in protocol.pulses], [np.degrees(p.flip) for p in protocol.pulses], basefmt=" ")
    for train in protocol.trains:
        timeline.axvspan(train.start * 1e3, train.end * 1e3, alpha=0.15)
    timeline.set(xlabel="Time (ms); trains are shaded", ylabel="Flip angle (degrees)", ylim=(0, None))
    timeline.set_title(protocol.name, parse_math=False)
    for echo in echoes(protocol):
        plane.scatter(*echo.position, s=400 * echo.amplitude, color="C0" if echo.main else "C1")
        if echo.main:
            formed = protocol.pulses[echo.pulse].time + echo.echo_time
            timeline.axvline(formed * 1e3, color="grey", linestyle=":")
            offset = (9, -11 * echo.train)
            plane.annotate(f"{echo.echo_time * 1e3:.0f} ms", echo.position, offset, textcoords="offset points")
    read, phase = (size / 2 for size in protocol.matrix)
    plane.set(xlim=(-read, read), ylim=(-phase, phase), xlabel="Readout", ylabel="Phase", title="Echoes", aspect=1)
    return _png(figure)


def plot_bounds(protocols: Mapping[str, Protocol], region: Region) -> bytes:
    """Draw each map's Cramer-Rao bound over the range of tissues, with a curve for each protocol."""
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    t2 = np.geomspace(TISSUE_T2[0], TISSUE_T2[-1], 40)
    bounds = [relative_bounds(protocol, t2, region) for protocol in protocols.values()]
    least = min(0.1, *(values.min() for bound in bounds for values in bound.values()))
    for panel, (name, times) in zip(figure.subplots(1, 2), (("t2", t2), ("t2star", t2star_of(t2))), strict=True):
        panel.set(yscale="log", ylim=(50 * least, 100), xlim=1e3 * times[[0, -1]])
        for source, bound in zip(protocols, bounds, strict=True):
            label = source.rpartition("/")[2].replace("$", r"\$") + " (over 100%)" * bool(bound[name].min() > 1)
            panel.plot(1e3 * times, 100 * bound[name].clip(0, 10), label=label)
        panel.set(xlabel=f"{MAP_NAMES[name]} (ms)", ylabel=f"Standard deviation of {MAP_NAMES[name]} (%)")
        panel.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        panel.grid(which="both", alpha=0.3)
        panel.legend(loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=2, frameon=False)
    figure.suptitle(
        f"Best possible precision in a {1e3 * region.side:g} mm square, at a noise of {region.noise:g} of M0"
    )
    return _png(figure)
