"""What one shot of a Pulseq file holds, and the protocol that follows from it."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from models.physics.protocol import Gradient, Protocol, UnsupportedSequenceError
from tasks.protocols.pulseq.blocks import Blocks
from tasks.protocols.pulseq.pulses import RfEvent, require_hard_pulse, rf_events, selected_thickness
from tasks.protocols.pulseq.readouts import (
    Line,
    PlacedTrain,
    blip_of,
    extent_of,
    group_lines,
    read_lines,
    train_as_played,
)
from tasks.protocols.pulseq.shots import SLICE_TOLERANCE

MAX_TRAINS = 256
DEFAULT_THICKNESS = 4e-3
MAX_THICKNESS = 0.02
"""A third FOV value larger than this many metres is that of a stack of slices."""


@dataclass(frozen=True)
class ShotContent:
    blocks: Blocks
    events: list[RfEvent]
    groups: list[list[Line]]
    """All the readouts in order: trains, and single lines."""

    @cached_property
    def widest(self) -> list[Line]:
        """The train that covers the most of k_phase."""
        return max(self.groups, key=lambda group: round(extent_of(group), 3))

    @property
    def blip(self) -> float:
        return abs(blip_of(self.widest))

    def _calibrates(self, train: list[Line]) -> bool:
        return abs(blip_of(train)) < 0.9 * self.blip and extent_of(train) < 0.9 * extent_of(self.widest)

    @cached_property
    def trains(self) -> list[list[Line]]:
        """The trains that give images."""
        return [group for group in self.groups if len(group) > 1 and not self._calibrates(group)]

    @property
    def calibration_trains(self) -> list[list[Line]]:
        """The trains that cover less of k_phase than the widest one does, and more densely."""
        return [group for group in self.groups if len(group) > 1 and self._calibrates(group)]

    @property
    def single_lines(self) -> list[Line]:
        return [group[0] for group in self.groups if len(group) == 1]

    @property
    def field_of_view(self) -> tuple[float, float]:
        """The stated width and height in metres, or else the ones that the widest train is sampled for."""
        step = next(line.step for group in (self.widest, *self.groups) for line in group if line.length)
        stated = self.blocks.stated_fov
        width, height = [*stated, *[1 / step, 1 / (self.blip or step)][len(stated) :]][:2]
        return width, height

    def slice_thickness(self, positions: np.ndarray) -> float:
        """Return the thickness in metres. The FOV definition gives it, unless that spans the whole stack of slices."""
        stated = self.blocks.stated_fov[2:3]
        if stated and stated[0] <= min(MAX_THICKNESS, np.diff(positions).min(initial=1) + SLICE_TOLERANCE):
            return stated[0]
        if thickness := self.blocks.lengths("SliceThickness", 0.1):
            return thickness[0]
        selective = [event for event in self.events if event.use == "excitation" and event.slice_position is not None]
        if selective and (stated or len(positions) > 1):
            return selected_thickness(self.blocks, selective[0])
        return stated[0] if stated else DEFAULT_THICKNESS

    def protocol(self, name: str, events: list[RfEvent], trains: list[PlacedTrain], positions: np.ndarray) -> Protocol:
        """Return the protocol that has these of the shot's pulses and trains, in a file with these slice positions."""
        for event in events:
            require_hard_pulse(self.blocks, event)
        return Protocol(
            name=name,
            field_of_view=self.field_of_view,
            slice_thickness=self.slice_thickness(positions),
            pulses=tuple(event.pulse for event in events),
            gradients=_gradients(self.blocks, events, trains),
            trains=tuple(placed.train for placed in trains),
        )

    def as_played(self, name: str) -> Protocol:
        """Return the protocol that has every pulse and every sample of the shot."""
        return self.protocol(
            name, self.events, [train_as_played(self.blocks, each) for each in self.groups], np.zeros(1)
        )


def read_content(blocks: Blocks) -> ShotContent:
    """Read the pulses and readouts of some blocks."""
    events = rf_events(blocks)
    groups = group_lines(read_lines(blocks), np.array([event.pulse.time for event in events]))
    if not events or not any(line.length for group in groups for line in group):
        raise UnsupportedSequenceError("a sequence needs a pulse and a readout")
    return ShotContent(blocks, events, groups)


def _gradients(blocks: Blocks, events: list[RfEvent], trains: list[PlacedTrain]) -> tuple[Gradient, ...]:
    """Turn each block's gradients outside the trains into one moment, which is split at the centre of a pulse.

    Around a readout that is left out, such as a navigator, all gradients from one event to the next become one.
    """
    bounds = [time for placed in trains for time in (placed.train.start, placed.end)]
    marks = np.sort([*(event.pulse.time for event in events), *bounds])
    with_readout = np.searchsorted(marks, blocks.edges[blocks.with_readout + 1])
    left_out = np.intersect1d(with_readout, np.searchsorted(marks, blocks.edges[blocks.with_readout]))
    times = np.union1d(marks, blocks.edges[~np.isin(np.searchsorted(marks, blocks.edges), left_out)])
    k = blocks.moments(times)
    k[np.searchsorted(times, bounds)] = [moment for placed in trains for moment in (placed.k_first, placed.k_last)]
    return tuple(
        Gradient(float(begin + end) / 2, *map(float, moment))
        for (begin, end), moment in zip(pairwise(times), np.diff(k, axis=0), strict=True)
        if np.searchsorted(bounds, (begin + end) / 2) % 2 == 0 and np.abs(moment).max() > 1e-6
    )
