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
    """An RF pulse that acts at one instant. `refocusing` marks one that is meant to invert the echoes."""

    time: float
    flip: float
    phase: float = 0.0
    refocusing: bool = False


@dataclass(frozen=True)
class Gradient:
    """A gradient lobe that acts at one instant, given by its moments along readout, phase and slice."""

    time: float
    read: float = 0.0
    phase: float = 0.0
    slice: float = 0.0


@dataclass(frozen=True)
class Readout:
    """A run of samples along any path through k-space."""

    times: np.ndarray
    k: np.ndarray
    """The gradient moments in cycles per metre that have been played up to each sample, with shape (samples, 3)."""
    receiver_phase: float


@dataclass(frozen=True)
class Train:
    """An EPI echo train of evenly spaced lines. It includes the gradients from its first sample to its last."""

    start: float
    """The time of the first sample."""
    line_time: float
    """The time from one line to the next."""
    dwell: float
    """The time from one sample to the next."""
    samples: int
    blip: float
    """The signed change of k_phase from one line to the next."""
    read_step: float
    """The distance in k_read between neighbouring samples."""
    directions: tuple[int, ...]
    """For each line, 1 where k rises along it and -1 where it falls."""
    read_starts: tuple[float, ...]
    """The k_read of each line's first sample, relative to the train's first sample."""
    receiver_phases: tuple[float, ...]
    """The phase that the receiver subtracts from each line."""

    @property
    def lines(self) -> int:
        return len(self.directions)

    @property
    def end(self) -> float:
        """The time of the last sample."""
        return self.start + (self.lines - 1) * self.line_time + (self.samples - 1) * self.dwell

    def times(self) -> np.ndarray:
        """Return the time of each sample, with shape (lines, samples), in the order of acquisition."""
        return self.start + np.arange(self.lines)[:, None] * self.line_time + np.arange(self.samples) * self.dwell

    def trajectory(self) -> np.ndarray:
        """Return (k_read, k_phase) relative to the first sample, with shape (lines, samples, 2), as acquired."""
        along = np.outer(self.directions, np.arange(self.samples) * self.read_step)
        read = np.array(self.read_starts)[:, None] + along
        return np.stack([read, np.broadcast_to(np.arange(self.lines)[:, None] * self.blip, read.shape)], -1)

    def in_k_order(self, acquired: np.ndarray) -> np.ndarray:
        """Rearrange (lines, samples) as acquired into [readout, phase], with k rising along both axes."""
        lines = np.where(np.array(self.directions)[:, None] > 0, acquired, acquired[:, ::-1])
        return (lines if self.blip >= 0 else lines[::-1]).T


@dataclass(frozen=True)
class Protocol:
    """One shot of one slice.

    Stored sets and bundles are matched by a digest of these fields, so a change to them makes those stale.
    """

    name: str
    field_of_view: tuple[float, float]
    """The extent along readout and phase in metres, which is also the unit of the slice thickness."""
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
        """The image grid (readout, phase): the most samples and lines of any train, padded to a multiple of 8."""
        samples = max(train.samples for train in self.trains)
        lines = max(train.lines for train in self.trains)
        return -(-samples // 8) * 8, -(-lines // 8) * 8

    @property
    def spacing_mm(self) -> tuple[float, float]:
        """The size of a voxel of `matrix` in millimetres."""
        return 1e3 * self.field_of_view[0] / self.matrix[0], 1e3 * self.field_of_view[1] / self.matrix[1]

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Rebuild a protocol from what `dataclasses.asdict` made of it."""

        def frozen(fields: dict[str, Any]) -> dict[str, Any]:
            return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}

        kinds = {"pulses": Pulse, "gradients": Gradient, "trains": Train}
        events = {name: [kind(**frozen(each)) for each in stored[name]] for name, kind in kinds.items()}
        return cls(**frozen(stored | events))
