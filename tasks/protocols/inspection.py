"""A protocol in words and tables."""

from collections.abc import Mapping

import numpy as np

from models.physics.echoes import MAP_NAMES, echoes, stays_distorted, varying_decays
from models.physics.precision import (
    DEFAULT_REGION,
    MAX_ENCODED_BOUND,
    TYPICAL_T2,
    Region,
    encoded_maps,
    relative_bounds,
    t2star_of,
)
from models.physics.protocol import Protocol
from tasks.protocols.loading import LoadedProtocol

TISSUE_T2 = np.array([0.03, 0.05, 0.08, 0.12, 0.2, 0.3])
"""The table of bounds has a column for each of these values of T2, in seconds."""


def percent(bound: float) -> str:
    """Write a relative bound as a percentage. Past 1000% its size says nothing more."""
    return f"{100 * bound:.{2 if bound < 0.1 else 1}f}%" if bound < 10 else ">1000%"


def _on_maps(protocol: Protocol) -> list[str]:
    """Say which maps a protocol encodes, and how well it measures each decay that varies between its echoes."""
    maps = " and ".join(MAP_NAMES[name] for name in encoded_maps(protocol)) or "no map"
    bounds = relative_bounds(protocol, np.array([TYPICAL_T2]))
    figures = ", ".join(f"{MAP_NAMES[name]} {percent(bounds[name][0])}" for name in varying_decays(protocol))
    region = f"{1e3 * DEFAULT_REGION.side:g} mm square with a T2 of {1e3 * TYPICAL_T2:g} ms"
    return [
        f"Encodes {maps}, in {'distorted' if stays_distorted(protocol) else 'undistorted'} geometry",
        *[f"Best precision in a {region}: {figures} (the limit is {MAX_ENCODED_BOUND:.0%})"] * bool(figures),
    ]


def _on_pulseq(loaded: LoadedProtocol) -> list[str]:
    if not loaded.pulseq:
        return []
    from tasks.protocols.pulseq.notes import notes_on

    notes = notes_on(loaded.pulseq)
    return ["", "How the file was read:", *(f"- {note}" for note in notes)] if notes else []


def describe(loaded: LoadedProtocol) -> list[str]:
    """Return the lines that `quickmri protocol` prints: the pulses, the trains and the echoes that they give."""
    protocol = loaded.protocol
    width, height = (size * 1e3 for size in protocol.field_of_view)
    lines = [
        f"{protocol.name}: {width:g} x {height:g} mm, slice {protocol.slice_thickness * 1e3:g} mm",
        *_on_maps(protocol),
        *_on_pulseq(loaded),
        "",
    ]
    for number, pulse in enumerate(protocol.pulses, 1):
        angles = f"flip {np.degrees(pulse.flip):.0f}, phase {round(np.degrees(pulse.phase)) % 360} degrees"
        lines.append(f"Pulse {number} at {pulse.time * 1e3:.2f} ms: {angles}" + ", refocusing" * pulse.refocusing)
    for number, train in enumerate(protocol.trains, 1):
        size = f"{train.lines} lines of {train.samples} samples, {train.line_time * 1e3:.4g} ms each"
        lines.append(
            f"Train {number} at {(train.start + train.end) * 500:.2f} ms: {size}"
            + ", reversed blips" * (train.blip < 0)
        )
    lines += ["", "Train  Pulse  Kind       Readout   Phase  TE (ms)  From spin echo (ms)  Amplitude"]
    for echo in sorted(echoes(protocol), key=lambda echo: (not echo.main, echo.train)):
        if echo.main or echo.amplitude > 0.005:
            kind, (read, phase) = "main" if echo.main else "secondary", echo.position
            lines.append(
                f"{echo.train + 1:5}  {echo.pulse + 1:5}  {kind:9}  {read:7.1f} {phase:7.1f}  "
                f"{echo.echo_time * 1e3:7.1f}  {echo.dephasing_time * 1e3:19.1f}  {echo.amplitude:9.3f}"
            )
    return lines


def compare(protocols: Mapping[str, Protocol], region: Region) -> list[str]:
    """Return a table of each map's Cramer-Rao bound over the range of tissues, with the best protocol first."""
    lines = [
        "Best possible precision (Cramer-Rao bound): the standard deviation of an estimate over the true value,",
        f"in a uniform square of {1e3 * region.side:g} mm at a noise of {region.noise:g} of M0. "
        "The other map, M0, phase, B0 and B1 are unknown.",
    ]
    bounds = {label: relative_bounds(protocol, TISSUE_T2, region) for label, protocol in protocols.items()}
    width = max(len("T2* (ms)"), *map(len, protocols))
    for name, times in (("t2", TISSUE_T2), ("t2star", t2star_of(TISSUE_T2))):
        title = f"{MAP_NAMES[name]} (ms)"
        lines += ["", f"{title:{width}}" + "".join(f"{1e3 * time:9.0f}" for time in times) + "  Encoded"]
        for label, bound in sorted(bounds.items(), key=lambda each: float(np.median(each[1][name]))):
            cells = "".join(f"{percent(value):>9}" for value in bound[name])
            lines.append(f"{label:{width}}{cells}  {'yes' if name in encoded_maps(protocols[label]) else 'no'}")
    return lines
