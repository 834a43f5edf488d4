"""`quickmri protocol` and `quickmri signal`: looking at a sequence, and simulating it on a given phantom."""

import io
import zipfile

import numpy as np

from infra.errors import InputError
from infra.ownership import store_named_file
from infra.storage import Location
from models.physics.echoes import MAP_NAMES, echoes, stays_distorted
from models.physics.precision import encoded_maps
from models.physics.protocol import Protocol, UnsupportedSequenceError

MAX_SIDE = 4096
_REQUIRED, _OPTIONAL = ("m0", "t1", "t2"), ("t2_prime", "b0", "b1")


def describe(protocol: Protocol) -> list[str]:
    """Return the lines that `quickmri protocol` prints: the pulses, the trains and the echoes that they give."""
    width, height = (size * 1e3 for size in protocol.field_of_view)
    maps = " and ".join(MAP_NAMES[name] for name in encoded_maps(protocol)) or "no map"
    lines = [
        f"{protocol.name}: {width:g} x {height:g} mm, slice {protocol.slice_thickness * 1e3:g} mm",
        f"Encodes {maps}, in {'distorted' if stays_distorted(protocol) else 'undistorted'} geometry",
        "",
    ]
    for number, pulse in enumerate(protocol.pulses, 1):
        angles = f"flip {np.degrees(pulse.flip):.0f}, phase {np.degrees(pulse.phase):.0f} degrees"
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


def plot(protocol: Protocol, location: Location) -> None:
    """Write a PNG picture of the protocol's timeline, and of where its echoes lie in k-space."""
    from matplotlib.figure import Figure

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
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    store_named_file(location, picture.getvalue())


def read_phantom(location: Location) -> dict[str, np.ndarray]:
    """Read the 2D maps of a phantom from an `.npz` file, under the names of the fields of `Phantom`."""
    try:
        with zipfile.ZipFile(content := io.BytesIO(location.read())) as archive:
            if max(entry.file_size for entry in archive.infolist()) > 8 * MAX_SIDE**2 + 1024:
                raise InputError(f"{location}: a map is larger than the limit of {MAX_SIDE} x {MAX_SIDE}")
        stored = np.load(io.BytesIO(content.getvalue()))
        maps = {
            name: stored[name].astype(np.float32, casting="same_kind")
            for name in (*_REQUIRED, *_OPTIONAL)
            if name in stored
        }
    except (zipfile.BadZipFile, ValueError, TypeError):
        raise InputError(f"{location}: not an .npz file of real-valued maps") from None
    if missing := [name for name in _REQUIRED if name not in maps]:
        raise InputError(f"{location}: holds no {', '.join(missing)}")
    for name, values in maps.items():
        if maps["m0"].ndim != 2 or values.shape not in (maps["m0"].shape, ()):
            raise InputError(f"{location}: {name} has shape {values.shape}; all maps must share one 2D shape")
        used = np.broadcast_to(values, maps["m0"].shape)[maps["m0"] != 0]
        if not (used > 0 if name.startswith("t") else np.isfinite(used)).all():
            raise InputError(
                f"{location}: {name} must be {'positive' if name.startswith('t') else 'finite'} where m0 is not zero"
            )
    return maps


def write_signal(protocol: Protocol, phantom: Location, out: Location, exact: bool) -> tuple[int, ...]:
    """Simulate one ideal shot, write its signal as `.npy`, and return the signal's shape.

    The shape is (lines of all trains, samples), in the order of acquisition. It is flat if lines differ in length.
    """
    from models.physics.signal import Phantom, simulate

    try:
        trains = simulate(protocol, Phantom(**read_phantom(phantom)), exact=exact)
    except UnsupportedSequenceError as error:
        raise InputError(f"{phantom}: {error}") from None
    even = len({train.shape[1] for train in trains}) == 1
    signal, content = np.concatenate(trains, axis=0 if even else None), io.BytesIO()
    np.save(content, signal)
    store_named_file(out, content.getvalue())
    return tuple(signal.shape)
