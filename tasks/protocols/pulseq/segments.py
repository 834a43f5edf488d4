"""The parts of a shot as a scanner plays them: shaped pulses, ramp-sampled trains, and the gradients between them.

Durations are counted in ticks of the gradient raster, so that every block starts on it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pypulseq

from models.physics.protocol import Pulse, Train

TICK = 1e-5
ACCELERATION = 2
OVERSAMPLING = 2
ADC_RASTER = 1e-7
ADC_MULTIPLE = 20
"""With a multiple of this many samples, a readout of any dwell can be centred on the raster of one microsecond."""
TIME_BANDWIDTH = 4
EXCITATION_TICKS, REFOCUSING_TICKS = 200, 300
LOBE_TICKS = 100
"""A gradient lobe lasts this long, if that is enough and there is room."""
_HEADROOM = 0.999
"""The file's rounding must not take a gradient past its limit."""

Block = list[Any]


@dataclass(frozen=True)
class Segment:
    """Blocks that are played without a break, and the gradient moments (3,) that must stand before and after them."""

    name: str
    start: int
    ticks: int
    blocks: list[Block]
    k_before: np.ndarray
    k_after: np.ndarray

    @property
    def end(self) -> int:
        return self.start + self.ticks


def pause(ticks: int) -> list[Block]:
    return [[pypulseq.make_delay(ticks * TICK)]] if ticks > 0 else []


def labels(**values: int) -> Block:
    return [pypulseq.make_label(name, "SET", int(value)) for name, value in values.items()]


def least_ticks(fits: Callable[[int], object]) -> int:
    """Return the shortest duration for which something fits, given that it fits into any longer one too."""
    short, long = 0, 1
    while not fits(long):
        short, long = long, 2 * long
    while long - short > 1:
        middle = (short + long) // 2
        short, long = (short, middle) if fits(middle) else (middle, long)
    return long


@dataclass(frozen=True)
class Gradients:
    """Makes trapezoids within a scanner's limits."""

    system: Any

    def shape(self, area: float, ticks: int, margin: float = 0.0) -> tuple[float, int] | None:
        """Return the amplitude and the ramp of the lowest trapezoid that has an area, or None if there is none.

        The area leaves out a margin of so many ticks at each end.
        """
        ramps = np.arange(1, ticks // 2 + 1)
        widths = np.where(ramps > margin, ticks - ramps - margin**2 / ramps, ticks - 2 * margin) * TICK
        limits = _HEADROOM * np.minimum(self.system.max_grad, self.system.max_slew * ramps * TICK)
        fitting = np.flatnonzero(abs(area) < limits * widths)
        return (float(area / widths[fitting[0]]), int(ramps[fitting[0]])) if len(fitting) else None

    def trapezoid(self, axis: str, amplitude: float, ramp: int, ticks: int, delay: int = 0) -> Any:
        times = {"rise_time": ramp * TICK, "flat_time": (ticks - 2 * ramp) * TICK, "delay": delay * TICK}
        return pypulseq.make_trapezoid(axis, amplitude=amplitude, system=self.system, **times)

    def ticks_for(self, moment: np.ndarray) -> int:
        """Return the shortest time in which a moment can be played on the three axes."""
        largest = float(np.abs(moment).max())
        return least_ticks(lambda ticks: self.shape(largest, ticks)) if largest > 1e-3 else 0

    def lobes(self, moment: np.ndarray, ticks: int, delay: int = 0) -> Block:
        """Return the trapezoids that play a moment in so many ticks, which must be enough."""
        shapes = {axis: self.shape(area, ticks) for axis, area in zip("xyz", moment, strict=True) if abs(area) > 1e-3}
        return [self.trapezoid(axis, *shape, ticks, delay) for axis, shape in shapes.items() if shape]

    def bridge(self, earlier: Segment, later: Segment, centre: float) -> list[Block]:
        """Return the blocks between two segments, with the gradients as near to the tick `centre` as they can be."""
        moment, room = later.k_before - earlier.k_after, later.start - earlier.end
        if not (shortest := self.ticks_for(moment)):
            return pause(room)
        ticks = max(shortest, min(LOBE_TICKS, room))
        delay = int(np.clip(round(centre - ticks / 2) - earlier.end, 0, room - ticks))
        return [self.lobes(moment, ticks, delay) + pause(room)[0]]


def pulse_segment(
    gradients: Gradients, name: str, pulse: Pulse, k: np.ndarray, thickness: float, position: float
) -> Segment:
    """Return a Hamming-windowed sinc pulse for the slice at `position`. `k` holds the moments at its centre."""
    system = gradients.system
    least = 2 * math.ceil(TIME_BANDWIDTH / thickness / (_HEADROOM * system.max_grad) / TICK / 2)
    ticks = max(least, REFOCUSING_TICKS if pulse.refocusing else EXCITATION_TICKS)
    amplitude = TIME_BANDWIDTH / (ticks * TICK) / thickness
    ramp = math.ceil(max(amplitude / (_HEADROOM * system.max_slew), system.rf_dead_time) / TICK)
    rf = pypulseq.make_sinc_pulse(
        pulse.flip,
        apodization=0.46,
        delay=ramp * TICK,
        duration=ticks * TICK,
        freq_offset=amplitude * position,
        # The frequency offset turns the phase until the pulse's centre.
        phase_offset=(pulse.phase - np.pi * amplitude * position * ticks * TICK) % (2 * np.pi),
        system=system,
        time_bw_product=TIME_BANDWIDTH,
        use="refocusing" if pulse.refocusing else "excitation",
    )
    select = gradients.trapezoid("z", amplitude, ramp, ticks + 2 * ramp)
    half = np.array([0, 0, select.area / 2])
    start = round(pulse.time / TICK) - ticks // 2 - ramp
    return Segment(name, start, ticks + 2 * ramp, [[rf, select]], k - half, k + half)


@dataclass(frozen=True)
class EpiReadout:
    """The readout that acquires every `ACCELERATION`-th line of a train, with a blip at the end of its last ramp."""

    gradients: Gradients
    train: Train
    ticks: int
    """The echo spacing."""

    @cached_property
    def _blip_ticks(self) -> int:
        return self.gradients.ticks_for(np.array([ACCELERATION * self.train.blip]))

    @property
    def _length(self) -> float:
        return self.train.samples * self.train.read_step

    @cached_property
    def _sampling(self) -> tuple[int, float]:
        """The number of samples and their dwell, for about `OVERSAMPLING` on the plateau."""
        window = (self.ticks - 2 * self._blip_ticks) * TICK
        amplitude, _ = self.gradients.shape(self._length, self.ticks, self._blip_ticks) or (0, 0)
        samples = ADC_MULTIPLE * math.ceil(OVERSAMPLING * window * amplitude / self.train.read_step / ADC_MULTIPLE)
        return samples, math.floor(window / max(samples, 1) / ADC_RASTER + 1e-6) * ADC_RASTER

    @cached_property
    def shape(self) -> tuple[float, int] | None:
        """The amplitude and ramp of its gradient, or None if the echo spacing is too short."""
        samples, dwell = self._sampling
        return self.gradients.shape(self._length, self.ticks, (self.ticks - samples * dwell / TICK) / 2)

    def needed_ticks(self) -> int:
        return least_ticks(lambda ticks: replace(self, ticks=ticks).shape)

    def segment(self, name: str, start: int, lines: int, blip: float, k: np.ndarray, marks: Block) -> Segment:
        """Return lines of alternating direction, whose first has the moments `k` at its sample N // 2.

        `marks` are the labels of the first line. Later lines add their blip to its line number.
        """
        assert self.shape
        (amplitude, ramp), (samples, dwell), sign = self.shape, self._sampling, self.train.directions[0]
        delay = round((self.ticks * TICK - samples * dwell) / 2, 6)
        adc = pypulseq.make_adc(samples, delay=delay, dwell=dwell, system=self.gradients.system)
        reads = [self.gradients.trapezoid("x", side * amplitude, ramp, self.ticks) for side in (sign, -sign)]
        blips = self.gradients.lobes(np.array([0, blip, 0]), self._blip_ticks, self.ticks - self._blip_ticks)
        advance = [pypulseq.make_label("LIN", "INC", round(blip / abs(self.train.blip)))] if blip else []
        blocks = [
            [reads[line % 2], adc, *labels(REV=reads[line % 2].amplitude < 0), *(advance if line else marks)]
            + (blips if line < lines - 1 else [])
            for line in range(lines)
        ]
        # Sample N // 2 of an even number lies half a step past the middle of the lobe.
        before = k - [amplitude * dwell / 2 + reads[0].area / 2, 0, 0]
        after = before + np.array([lines % 2 * reads[0].area, (lines - 1) * blip, 0])
        return Segment(name, start, lines * self.ticks, blocks, before, after)
