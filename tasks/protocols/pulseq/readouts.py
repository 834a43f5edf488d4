"""The readouts of a Pulseq file, grouped into echo trains and put on the Cartesian grid of their field of view."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from models.physics.protocol import MAX_SAMPLES, Readout, Train, UnsupportedSequenceError
from tasks.protocols.pulseq.blocks import Blocks

TOLERANCE = 0.01
"""A sample may lie this many k-space steps from the Cartesian train that stands for it."""
FOV_TOLERANCE = 0.02
"""The step of a train may differ by this share from the one that the field of view asks for."""
MIN_TRAIN_LINES = 4
MAX_ACCELERATION = 8


@dataclass(frozen=True)
class Line(Readout):
    """One readout of a file."""

    index: int
    """The index of its block."""

    @property
    def length(self) -> float:
        """The distance in k_read from its first sample to its last."""
        return float(np.ptp(self.k[:, 0]))

    @property
    def mean_step(self) -> float:
        return self.length / max(1, len(self.times) - 1)

    @property
    def direction(self) -> int:
        return 1 if self.k[-1, 0] > self.k[0, 0] else -1

    @property
    def centre(self) -> np.ndarray:
        return self.k[len(self.k) // 2]

    @property
    def is_even(self) -> bool:
        """Whether its samples are evenly spaced on a straight line, so that none lies on a ramp or a blip."""
        straight = np.linspace(self.k[0], [self.k[-1, 0], *self.k[0, 1:]], len(self.k))
        return bool(np.abs(self.k - straight).max() <= TOLERANCE * self.mean_step)

    @property
    def step(self) -> float:
        """The distance in k_read between samples on the gradient's plateau."""
        return self.mean_step if self.is_even else float(np.abs(np.diff(self.k[:, 0])).max())

    def time_at(self, k_read: float) -> float:
        return float(np.interp(k_read, self.k[:: self.direction, 0], self.times[:: self.direction]))


class PlacedTrain(NamedTuple):
    """A train with the gradient moments (3,) that have been played at its first sample and at its last."""

    train: Train
    end: float
    k_first: np.ndarray
    k_last: np.ndarray


def read_lines(blocks: Blocks) -> list[Line]:
    """Return every readout of the blocks, and refuse one that moves through k-space other than along x."""
    if blocks.samples.sum() > MAX_SAMPLES:
        raise UnsupportedSequenceError(f"more than the limit of {MAX_SAMPLES:,} samples")
    lines = []
    for index in map(int, blocks.with_readout):
        adc = blocks[index].adc
        if adc.freq_offset or adc.freq_ppm or adc.phase_ppm or np.any(adc.phase_modulation):
            raise blocks.refusal(index, "the readout is off resonance; write the file with a centred field of view")
        times = blocks.edges[index] + adc.delay + (np.arange(int(adc.num_samples)) + 0.5) * adc.dwell
        line = Line(times, blocks.moments(times), float(adc.phase_offset), index)
        middle = line.k[len(times) // 4 : len(times) - len(times) // 4]  # Blips may reach into the ramps.
        turns_back = (line.direction * np.diff(line.k[:, 0]) < -1e-9).any()
        if turns_back or np.ptp(middle[:, 1:], axis=0).max() > TOLERANCE * line.mean_step + 1e-9:
            raise blocks.refusal(
                index, "the readout is not a line along x: spiral, radial and oblique are not modelled"
            )
        lines.append(line)
    return lines


def _extends(train: list[Line], line: Line, pulse_times: np.ndarray) -> bool:
    """Say whether a line keeps a train's length, pace and blip, with no pulse in between."""
    first, last = train[0], train[-1]
    if len(line.times) != len(first.times) or np.ptp(np.searchsorted(pulse_times, [last.times[0], line.times[0]])):
        return False
    # The second line sets the pace and the blip, and each later one is predicted from all before it.
    known, scale = (line, 1) if len(train) == 1 else (last, len(train) / (len(train) - 1))
    times = first.times + (known.times[0] - first.times[0]) * scale
    k_phase = first.centre[1] + (known.centre[1] - first.centre[1]) * scale
    errors = line.centre[1] - k_phase, line.centre[2] - first.centre[2], line.length - first.length
    tolerance = TOLERANCE * first.mean_step
    is_blipped = abs(line.centre[1] - last.centre[1]) > tolerance
    return bool(is_blipped and np.abs(line.times - times).max() < 1e-7 and np.abs(errors).max() < tolerance)


def group_lines(lines: list[Line], pulse_times: np.ndarray) -> list[list[Line]]:
    """Group lines of equal length, pace and blip into trains. Any other line, such as a navigator, stays alone."""
    groups, start = [], 0
    while start < len(lines):
        group = [lines[start]]
        while start + len(group) < len(lines) and _extends(group, lines[start + len(group)], pulse_times):
            group.append(lines[start + len(group)])
        groups.append(group if len(group) >= MIN_TRAIN_LINES else group[:1])
        start += len(groups[-1])
    return groups


def blip_of(lines: list[Line]) -> float:
    """Return the signed change of k_phase from one line of a train to the next."""
    sample = 0 if lines[0].is_even else len(lines[0].k) // 2
    return float(lines[-1].k[sample, 1] - lines[0].k[sample, 1]) / max(1, len(lines) - 1)


def extent_of(lines: list[Line]) -> float:
    """Return the width in k_phase that a train covers."""
    return abs(blip_of(lines)) * len(lines)


def train_as_played(blocks: Blocks, lines: list[Line]) -> PlacedTrain:
    """Return the train that has exactly these lines' samples."""
    for line in lines:
        if not line.length:
            raise blocks.refusal(line.index, "the readout has no gradient, which is not modelled")
        if not line.is_even:
            raise blocks.refusal(line.index, "the readout is unevenly spaced in k: ramp sampling is not modelled")
    first, last, steps = lines[0], lines[-1], len(lines) - 1
    dwell = float(first.times[1] - first.times[0])
    train = Train(
        start=float(first.times[0]),
        line_time=float(last.times[0] - first.times[0]) / steps if steps else dwell * len(first.times),
        dwell=dwell,
        samples=len(first.times),
        blip=blip_of(lines),
        read_step=first.mean_step,
        directions=tuple(line.direction for line in lines),
        read_starts=tuple(float(line.k[0, 0] - first.k[0, 0]) for line in lines),
        receiver_phases=tuple(line.receiver_phase for line in lines),
    )
    return PlacedTrain(train, float(last.times[-1]), first.k[0], last.k[-1])


def acceleration_of(blocks: Blocks, lines: list[Line], height: float) -> int:
    """Return how many lines of the field of view's k-space each blip of a train advances by."""
    factor = abs(blip_of(lines)) * height
    if not 1 <= round(factor) <= MAX_ACCELERATION or abs(factor / round(factor) - 1) > FOV_TOLERANCE:
        raise blocks.refusal(
            lines[0].index,
            f"the train's lines are spaced for a field of view of {1e3 * height / factor:.4g} mm, which is neither "
            f"the stated {1e3 * height:.4g} mm nor a whole fraction of it; correct the FOV definition",
        )
    return round(factor)


def is_on_grid(line: Line, width: float) -> bool:
    """Say whether a line's samples are the ones that a field of view of this width needs."""
    return line.is_even and abs(line.step * width - 1) <= FOV_TOLERANCE


def train_as_reconstructed(blocks: Blocks, lines: list[Line], width: float, acceleration: int) -> PlacedTrain:
    """Return the Cartesian train that regridding, removing the oversampling and filling skipped lines leave.

    Each acquired line keeps the time of its centre, and the filled lines follow it at even intervals.
    """
    first = lines[0]
    if acceleration == 1 and all(is_on_grid(line, width) for line in lines):
        return train_as_played(blocks, lines)
    if first.mean_step * width > 1.1:
        raise blocks.refusal(
            first.index,
            f"the readout is sampled for a field of view of {1e3 / first.mean_step:.4g} mm, and the stated one is "
            f"{1e3 * width:.4g} mm; correct the FOV definition",
        )
    middles = np.array([line.k[[0, -1], 0].mean() for line in lines])
    if np.ptp(middles) * width > 1:
        raise blocks.refusal(
            first.index, "the train's lines cover different parts of k_read, as lopsided ramp sampling does"
        )
    acquired = len(first.times)
    step = first.step if is_on_grid(first, width) else 1 / width
    samples = acquired if is_on_grid(first, width) else 2 * round((first.length / step + 0.25) / 2)
    if samples < 2:
        raise blocks.refusal(first.index, "the readout spans less than two samples of the stated field of view")
    # Cropping the field of view keeps the centre of k-space, which is sample N // 2, where it was.
    lowest = middles.mean() + (acquired // 2 - (acquired - 1) / 2) * first.step - samples // 2 * step
    dwell = float(first.times[1] - first.times[0]) * step / first.step / acceleration
    filled = np.arange(len(lines) * acceleration)
    directions = [lines[line if acceleration == 1 else line % 2].direction for line in filled]
    starts = [lowest + (direction < 0) * (samples - 1) * step for direction in directions]
    train = Train(
        start=first.time_at(middles.mean()) - (samples - 1) / 2 * dwell,
        line_time=float(lines[-1].times[0] - first.times[0]) / (len(lines) - 1) / acceleration,
        dwell=dwell,
        samples=samples,
        blip=blip_of(lines) / acceleration,
        read_step=step,
        directions=tuple(directions),
        read_starts=tuple(float(start - starts[0]) for start in starts),
        receiver_phases=tuple(lines[line // acceleration].receiver_phase for line in filled),
    )
    k_first = np.array([starts[0], *first.centre[1:]])
    return PlacedTrain(train, train.end, k_first, k_first + np.append(train.trajectory()[-1, -1], 0))
