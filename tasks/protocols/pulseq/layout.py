"""Which readouts of a Pulseq file make up each slice, and where their samples lie in k-space.

A readout is known by its number among all of the file's readouts, which is its place in a raw file too.
"""

from dataclasses import dataclass

import numpy as np

from models.physics.protocol import UnsupportedSequenceError
from tasks.protocols.pulseq.content import ShotContent, read_content
from tasks.protocols.pulseq.reading import Reading
from tasks.protocols.pulseq.readouts import Line, blip_of, train_as_reconstructed
from tasks.protocols.pulseq.shots import Shot, on_slice, slice_positions

NAVIGATORS = 3


@dataclass(frozen=True)
class Readouts:
    """Readouts of equal length, in rising order of k_phase."""

    numbers: np.ndarray
    k_read: np.ndarray
    """Where each sample lies, in steps from sample N // 2 of the Cartesian line, with shape (readouts, samples)."""
    lines: np.ndarray
    """The index of each readout's line of k-space."""

    @property
    def is_rising(self) -> bool:
        """Whether k_phase rises with time."""
        return bool(self.numbers[-1] >= self.numbers[0])

    @property
    def directions(self) -> np.ndarray:
        """For each readout, 1 where k rises along it and -1 where it falls."""
        return np.sign(self.k_read[:, -1] - self.k_read[:, 0])


@dataclass(frozen=True)
class ShotLayout:
    trains: list[Readouts]
    navigators: Readouts | None
    """Three readouts of alternating direction without a blip, if the shot has them."""


@dataclass(frozen=True)
class SliceLayout:
    position: float
    """The distance in metres from the isocentre."""
    imaging: ShotLayout
    calibration: list[ShotLayout]
    """Together these give neighbouring lines, whose indices count from any origin that they share."""


@dataclass(frozen=True)
class _Shot:
    """One shot, read from its own blocks."""

    reading: Reading
    shot: Shot
    content: ShotContent

    def _readouts(self, lines: list[Line], centre: float, indices: np.ndarray) -> Readouts:
        numbers = np.searchsorted(self.reading.blocks.with_readout, [self.shot.start + line.index for line in lines])
        k_read = np.array([line.k[:, 0] - centre for line in lines]) * self.reading.protocol.field_of_view[0]
        order = np.argsort(indices, kind="stable")
        return Readouts(numbers[order], k_read[order], indices[order])

    def _navigators(self) -> Readouts | None:
        lines = [line for line in self.content.single_lines if line.length][:NAVIGATORS]
        directions = [line.direction for line in lines]
        if directions not in ([1, -1, 1], [-1, 1, -1]) or len({len(line.times) for line in lines}) > 1:
            return None
        return self._readouts(lines, float(lines[0].k[:, 0].mean()), np.zeros(NAVIGATORS, int))

    def imaging(self) -> ShotLayout:
        acceleration, width = self.reading.acceleration, self.reading.protocol.field_of_view[0]
        trains = []
        for lines in self.content.trains:
            train, _, k_first, _ = train_as_reconstructed(self.content.blocks, lines, width, acceleration)
            centre = k_first[0] + train.in_k_order(train.trajectory()[..., 0])[train.samples // 2].mean()
            acquired = np.arange(len(lines)) * acceleration
            trains.append(self._readouts(lines, centre, acquired if train.blip > 0 else train.lines - 1 - acquired))
        return ShotLayout(trains, self._navigators())

    def _calibration_lines(self, lines: list[Line]) -> Readouts:
        """Place lines by the gradients since the latest pulse, so that those of several shots fit together."""
        pulse = max(event.pulse.time for event in self.content.events if event.index < lines[0].index)
        origin = self.content.blocks.moments(np.array(pulse))
        steps = np.array([line.centre[1] - origin[1] for line in lines]) * self.reading.protocol.field_of_view[1]
        indices = np.floor(steps + 0.25).astype(int)  # Lines may lie at whole or at half steps.
        return self._readouts(lines, float(lines[0].k[:, 0].mean()), indices)

    def calibration(self, trains: list[list[Line]]) -> ShotLayout:
        return ShotLayout([self._calibration_lines(lines) for lines in trains], self._navigators())


def _read(reading: Reading, shot: Shot) -> _Shot:
    return _Shot(reading, shot, read_content(reading.blocks.between(shot.start, shot.stop)))


def _gradient_pattern(content: ShotContent) -> np.ndarray:
    """Return the in-plane moments from the first pulse to each later pulse and each train, and then the blips."""
    pulses = [event.pulse.time for event in content.events if event.use != "saturation"]
    moments = content.blocks.moments(np.array([*pulses, *(lines[0].times[0] for lines in content.trains)]))
    return np.append((moments - moments[0])[:, :2], [blip_of(lines) for lines in content.trains])


def _slice_layout(reading: Reading, position: float, repetition: int) -> SliceLayout:
    if len(shots := on_slice(reading.imaging, position)) <= repetition:
        raise UnsupportedSequenceError(f"the slice at {1e3 * position:.1f} mm has only {len(shots)} repetition(s)")
    own = _read(reading, shots[repetition])
    pattern, expected = _gradient_pattern(own.content), _gradient_pattern(reading.content)
    if pattern.shape != expected.shape or np.abs(pattern - expected).max() > 0.25 / max(reading.protocol.field_of_view):
        raise own.content.blocks.refusal(0, "this shot's gradients are not those of the protocol; see --repetition")
    calibration = [own.calibration(own.content.calibration_trains)] if own.content.calibration_trains else []
    if reading.acceleration > 1 and not calibration:
        design = reading.imaging[0].design
        for shot in on_slice(reading.shots, position):
            if shot.samples and shot.design != design:
                other = _read(reading, shot)
                calibration.append(other.calibration(other.content.trains or [other.content.widest]))
    return SliceLayout(position, own.imaging(), calibration)


def slice_layouts(reading: Reading, repetition: int) -> list[SliceLayout]:
    """Return the layout of each slice, by rising position. Repetitions count from zero."""
    if not reading.imaging:
        raise UnsupportedSequenceError("it has no EPI train")
    return [_slice_layout(reading, float(position), repetition) for position in slice_positions(reading.imaging)]
