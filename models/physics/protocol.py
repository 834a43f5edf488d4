"""A MOLED sequence: instantaneous pulses, gradient moments and Cartesian EPI trains.

Times are in seconds, angles in radians and gradient moments in cycles per metre.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np

MAX_SAMPLES = 2**22


class UnsupportedSequenceError(ValueError):
    """The sequence lies outside the signal model."""


@dataclass(frozen=True)
class Pulse:
    time: float
    flip: float
    phase: float = 0.0
    refocusing: bool = False


@dataclass(frozen=True)
class Gradient:
    time: float
    read: float = 0.0
    phase: float = 0.0
    slice: float = 0.0


@dataclass(frozen=True)
class Train:
    """Evenly spaced lines. It holds the gradients from its first sample to its last."""

    start: float
    """Time of the first sample."""
    line_time: float
    dwell: float
    samples: int
    blip: float
    read_step: float
    directions: tuple[int, ...]
    """For each line, 1 where k rises along it and -1 where it falls."""
    read_starts: tuple[float, ...]
    """Readout k of each line's first sample, from the train's first sample."""
    receiver_phases: tuple[float, ...]

    @property
    def lines(self) -> int:
        return len(self.directions)

    @property
    def end(self) -> float:
        return self.start + (self.lines - 1) * self.line_time + (self.samples - 1) * self.dwell

    def times(self) -> np.ndarray:
        """Shape (lines, samples), in acquisition order."""
        return self.start + np.arange(self.lines)[:, None] * self.line_time + np.arange(self.samples) * self.dwell

    def trajectory(self) -> np.ndarray:
        """k from the first sample, shape (lines, samples, 2), in acquisition order."""
        along = np.outer(self.directions, np.arange(self.samples) * self.read_step)
        read = np.array(self.read_starts)[:, None] + along
        return np.stack([read, np.broadcast_to(np.arange(self.lines)[:, None] * self.blip, read.shape)], -1)

    def in_k_order(self, acquired: np.ndarray) -> np.ndarray:
        """From (lines, samples) as acquired to [readout, phase] with k rising along both."""
        lines = np.where(np.array(self.directions)[:, None] > 0, acquired, acquired[:, ::-1])
        return (lines if self.blip >= 0 else lines[::-1]).T


@dataclass(frozen=True)
class Protocol:
    name: str
    field_of_view: tuple[float, float]
    slice_thickness: float
    pulses: tuple[Pulse, ...]
    gradients: tuple[Gradient, ...]
    trains: tuple[Train, ...]

    def __post_init__(self) -> None:
        if not self.pulses or not self.trains:
            raise UnsupportedSequenceError("a sequence needs a pulse and a readout")
        if sum(train.lines * train.samples for train in self.trains) > MAX_SAMPLES:
            raise UnsupportedSequenceError(f"more than the limit of {MAX_SAMPLES:,} samples")
        if any((train.samples - 1) * train.dwell >= train.line_time for train in self.trains):
            raise UnsupportedSequenceError("a line's readout overlaps the next line")
        events = [(pulse.time, pulse.time, "pulse") for pulse in self.pulses]
        events += [(train.start, train.end, "train") for train in self.trains]
        for (start, end, first), (following, _, second) in pairwise(sorted(events)):
            if following <= end:
                raise UnsupportedSequenceError(
                    f"the {second} at {following * 1e3:.2f} ms overlaps the {first} at {start * 1e3:.2f} ms"
                )
        if min(events)[2] != "pulse":
            raise UnsupportedSequenceError("a readout comes before the first pulse")
        for times in ([pulse.time for pulse in self.pulses], [train.start for train in self.trains]):
            if times != sorted(times):
                raise UnsupportedSequenceError("pulses and trains must be listed in order of time")

    @property
    def matrix(self) -> tuple[int, int]:
        """The image grid: the trains' samples and lines, padded to a multiple of 8."""
        samples = max(train.samples for train in self.trains)
        lines = max(train.lines for train in self.trains)
        return -(-samples // 8) * 8, -(-lines // 8) * 8

    @property
    def spacing_mm(self) -> tuple[float, float]:
        return 1e3 * self.field_of_view[0] / self.matrix[0], 1e3 * self.field_of_view[1] / self.matrix[1]

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`."""

        def frozen(fields: dict[str, Any]) -> dict[str, Any]:
            return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}

        kinds = {"pulses": Pulse, "gradients": Gradient, "trains": Train}
        events = {name: [kind(**frozen(each)) for each in stored[name]] for name, kind in kinds.items()}
        return cls(**frozen(stored | events))
