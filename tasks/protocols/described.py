"""A protocol as a physicist describes it, and the gradients that follow from that description."""

from itertools import pairwise
from math import radians
from typing import Annotated

import numpy as np
from pydantic import Field, PositiveFloat

from models.physics.protocol import Gradient, Protocol, Pulse, Train, UnsupportedSequenceError
from tasks.settings import Settings

CRUSHER_MATRICES = 2.3
"""A crusher moves k by this many widths of the sampled k-space, along both in-plane axes."""
CRUSHER_DELAY = 2.3e-3
"""A crusher lies this many seconds from its refocusing pulse, where there is room."""
CRUSHER_SLICE_CYCLES = 8
"""A crusher winds this many cycles of phase across the slice."""

Size = Annotated[int, Field(ge=8, le=1024)]
Flip = Annotated[float, Field(gt=0, le=180)]


class Excitation(Settings):
    """An excitation pulse. Its time is that of its centre."""

    time_ms: float
    flip_deg: Flip
    echo: tuple[float, float]
    """Where its echo forms in the first train, in (readout, phase) samples from the centre of k-space."""
    phase_deg: float = 0
    shift_ms: float | None = None
    """The time of its echo-shifting gradient, which matters only with motion. Default: midway to the next event."""


class Refocusing(Settings):
    """A refocusing pulse. It is given a crusher on each side."""

    time_ms: float
    flip_deg: Flip = 180
    phase_deg: float = 90


class EchoTrain(Settings):
    """An EPI train over the whole matrix, with lines of alternating direction."""

    centre_ms: float
    line_ms: PositiveFloat
    """The time per k-space line, which is the echo spacing divided by the acceleration factor."""
    readout_ms: PositiveFloat | None = None
    """How long a line is sampled for. Default: 0.7 of `line_ms`."""
    reversed_blips: bool = False


class ProtocolFile(Settings):
    """The content of a protocol's YAML file."""

    name: str | None = None
    fov_mm: Annotated[float, Field(ge=10, le=1000)] | tuple[PositiveFloat, PositiveFloat]
    slice_mm: Annotated[float, Field(ge=0.1, le=100)]
    matrix: tuple[Size, Size]
    """The numbers of readout samples and of lines."""
    pulses: Annotated[list[Excitation], Field(min_length=1, max_length=64)]
    refocusing: Annotated[list[Refocusing], Field(max_length=64)] = []
    trains: Annotated[list[EchoTrain], Field(min_length=1, max_length=64)]


def _train(described: EchoTrain, matrix: tuple[int, int], step: np.ndarray) -> Train:
    samples, lines = matrix
    line_time = described.line_ms / 1e3
    dwell = (described.readout_ms or 0.7 * described.line_ms) / 1e3 / samples
    return Train(
        start=described.centre_ms / 1e3 - ((lines - 1) * line_time + (samples - 1) * dwell) / 2,
        line_time=line_time,
        dwell=dwell,
        samples=samples,
        blip=float(-step[1] if described.reversed_blips else step[1]),
        read_step=float(step[0]),
        directions=tuple(-1 if line % 2 else 1 for line in range(lines)),
        read_starts=tuple(float(line % 2 * (samples - 1) * step[0]) for line in range(lines)),
        receiver_phases=(0.0,) * lines,
    )


def _first_sample(train: Train) -> np.ndarray:
    """Return (k_read, k_phase) of a train's first sample, relative to the centre of its k-space."""
    line = 0 if train.blip > 0 else train.lines - 1
    return np.array([-(train.samples // 2) * train.read_step, (line - train.lines // 2) * abs(train.blip)])


def build_protocol(described: ProtocolFile, default_name: str) -> Protocol:
    """Work out the gradients that put each echo where the description asks for it, and return the whole protocol."""
    extent = np.broadcast_to(described.fov_mm, 2) / 1e3
    step, thickness = 1 / extent, described.slice_mm / 1e3
    trains = [_train(each, described.matrix, step) for each in described.trains]
    excitations = [Pulse(p.time_ms / 1e3, radians(p.flip_deg), radians(p.phase_deg)) for p in described.pulses]
    refocusings = [
        Pulse(p.time_ms / 1e3, radians(p.flip_deg), radians(p.phase_deg), True) for p in described.refocusing
    ]
    times = [pulse.time for pulse in excitations]
    if times != sorted(times) or times[-1] >= trains[0].start:
        raise UnsupportedSequenceError(
            f"excitation pulses must come in order, before the first train starts at {trains[0].start * 1e3:.2f} ms; "
            "a later one overlaps or follows it"
        )
    events = np.array([*(p.time for p in excitations + refocusings), *(t for e in trains for t in (e.start, e.end))])

    def time_to_next_event(time: float, side: int) -> float:
        """Return the time to the nearest pulse or end of a train, looking back (side -1) or ahead (side 1)."""
        distances = side * (events - time)
        return float(distances[distances > 0].min(initial=1.0))

    def lobe(time: float, moment: np.ndarray, through_slice: float = 0.0) -> Gradient:
        return Gradient(time, float(moment[0]), float(moment[1]), through_slice)

    gradients = []
    # A shift acts on the echoes of its own and all earlier pulses, so it plays the difference to the next echo's k.
    k_at_first_sample = [_first_sample(trains[0]) - np.array(pulse.echo) * step for pulse in described.pulses]
    for pulse, time, own, later in zip(
        described.pulses, times, k_at_first_sample, [*k_at_first_sample[1:], 0], strict=True
    ):
        centre = time + time_to_next_event(time, 1) / 2 if pulse.shift_ms is None else pulse.shift_ms / 1e3
        if not time < centre < time + time_to_next_event(time, 1):
            raise UnsupportedSequenceError(f"the shift at {pulse.shift_ms} ms is not between its pulse and the next")
        sign = (-1) ** sum(time < refocusing.time < trains[0].start for refocusing in refocusings)
        gradients.append(lobe(centre, sign * (own - later)))
    crusher = CRUSHER_MATRICES * np.array(described.matrix) * step
    for refocusing in refocusings:
        for side in (-1, 1):
            delay = min(CRUSHER_DELAY, time_to_next_event(refocusing.time, side) / 2)
            gradients.append(lobe(refocusing.time + side * delay, crusher, CRUSHER_SLICE_CYCLES / thickness))
    for earlier, train in pairwise(trains):  # Return to the centre of k-space, and go on to the next train's start.
        rewind = -_first_sample(earlier) - earlier.trajectory()[-1, -1]
        gradients.append(lobe(earlier.end + time_to_next_event(earlier.end, 1) / 4, rewind))
        gradients.append(lobe(train.start - time_to_next_event(train.start, -1) / 4, _first_sample(train)))
    return Protocol(
        name=described.name or default_name,
        field_of_view=(float(extent[0]), float(extent[1])),
        slice_thickness=thickness,
        pulses=tuple(sorted(excitations + refocusings, key=lambda pulse: pulse.time)),
        gradients=tuple(sorted(gradients, key=lambda gradient: gradient.time)),
        trains=tuple(trains),
    )
