"""From a protocol to a Pulseq file for a scanner.

The file makes two passes over the slices. The first has a calibration shot for each, and the second the imaging shots.
Every shot starts with a fat saturation, has three navigators after its first pulse, and ends with a spoiler.
"""

import math
import tempfile
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
import pypulseq

from models.physics.encoding import Encoding
from models.physics.protocol import Protocol, Pulse, UnsupportedSequenceError
from tasks.protocols.pulseq.blocks import NAME_DEFINITION
from tasks.protocols.pulseq.segments import (
    ACCELERATION,
    TICK,
    Block,
    EpiReadout,
    Gradients,
    Segment,
    labels,
    pause,
    pulse_segment,
)
from tasks.protocols.pulseq.text import MAX_BLOCKS
from tasks.protocols.settings import ScannerSettings

CALIBRATION_LINES = 32
NAVIGATORS = 3
MIN_LINES = 8
FAT_PPM = -3.45
FAT_FLIP = np.radians(110)
FAT_TIME_BANDWIDTH = 3.4
SPOILER_CYCLES = 20
"""The spoiler after a shot winds this many cycles across the slice. That of the fat saturation winds 0.7 as many."""


@dataclass(frozen=True)
class _Writer:
    protocol: Protocol
    settings: ScannerSettings

    @cached_property
    def gradients(self) -> Gradients:
        limits = {"max_grad": self.settings.max_gradient_mt_m, "max_slew": self.settings.max_slew_t_m_s}
        dead_times = {"rf_dead_time": 1e-4, "rf_ringdown_time": 3e-5, "adc_dead_time": 1e-5}
        return Gradients(pypulseq.Opts(**limits, grad_unit="mT/m", slew_unit="T/m/s", **dead_times))

    @cached_property
    def readouts(self) -> list[EpiReadout]:
        trains = self.protocol.trains
        return [EpiReadout(self.gradients, train, round(ACCELERATION * train.line_time / TICK)) for train in trains]

    @cached_property
    def encoding(self) -> Encoding:
        return Encoding(self.protocol)

    def _k(self, time: float) -> np.ndarray:
        return self.encoding.at(np.array(time))[:3]

    def _pulse(self, number: int, pulse: Pulse, position: float) -> Segment:
        name, thickness = f"pulse {number + 1}", self.protocol.slice_thickness
        return pulse_segment(self.gradients, name, pulse, self._k(pulse.time), thickness, position)

    def _train(self, number: int) -> Segment:
        train, readout = self.protocol.trains[number], self.readouts[number]
        lines = math.ceil(train.lines / ACCELERATION)
        # The raster rounds the echo spacing, so the middle of the train is put on time, and not its start.
        middle = train.start + ((train.samples - 1) * train.dwell + (lines - 1) * ACCELERATION * train.line_time) / 2
        centre = train.samples // 2 if train.directions[0] > 0 else train.samples - 1 - train.samples // 2
        k = self._k(train.start) + np.append(train.trajectory()[0, centre], 0)
        marks = labels(LIN=0 if train.blip > 0 else train.lines - 1, ECO=number, NAV=False)
        start = round(middle / TICK - lines * readout.ticks / 2)
        return readout.segment(f"train {number + 1}", start, lines, ACCELERATION * train.blip, k, marks)

    def _soon_after(self, earlier: Segment, later: Segment) -> Segment:
        return replace(later, start=earlier.end + self.gradients.ticks_for(later.k_before - earlier.k_after))

    def _navigators(self, pulse: Segment) -> Segment:
        marks = labels(LIN=self.protocol.trains[0].lines // 2, ECO=0, NAV=True)
        k = (pulse.k_before + pulse.k_after) / 2
        return self._soon_after(pulse, self.readouts[0].segment("the navigators", 0, NAVIGATORS, 0, k, marks))

    def shortfall(self, earlier: Segment, later: Segment) -> int:
        """Return by how many ticks two segments are too close for the gradients between them."""
        return earlier.end + self.gradients.ticks_for(later.k_before - earlier.k_after) - later.start

    def imaging_shot(self, position: float) -> list[Segment]:
        """Return the protocol's pulses and trains. It has navigators only if they fit after its first pulse."""
        pulses = [self._pulse(number, pulse, position) for number, pulse in enumerate(self.protocol.pulses)]
        trains = [self._train(number) for number in range(len(self.protocol.trains))]
        first, *rest = sorted(pulses + trains, key=lambda segment: segment.start + segment.end)
        navigators = self._navigators(first)
        return [first, navigators, *rest] if self.shortfall(navigators, rest[0]) <= 0 else [first, *rest]

    def calibration_shot(self, position: float) -> list[Segment]:
        """Return one excitation, navigators, and a train of all the central lines for each direction of the blips.

        B0 moves the image along with the blips, and GRAPPA needs calibration lines that are moved the same way.
        """
        train = self.protocol.trains[0]
        lines, step = min(CALIBRATION_LINES, train.lines * 3 // 4), abs(train.blip)
        pulse = self._pulse(0, self.protocol.pulses[0], position)
        segments = [pulse, self._navigators(pulse)]
        for sign in sorted({int(np.sign(each.blip)) for each in self.protocol.trains}, reverse=True):
            first = (lines - 1) * (sign < 0) - lines // 2
            k = self._k(self.protocol.pulses[0].time) + np.array([0, first * step, 0])
            marks = labels(LIN=train.lines // 2 + first, ECO=len(segments) - 2, NAV=False)
            calibration = self.readouts[0].segment("the calibration", 0, lines, sign * step, k, marks)
            segments.append(self._soon_after(segments[-1], calibration))
        return segments

    def _lobe_centre(self, earlier: Segment, later: Segment) -> float:
        """Return the tick around which the protocol plays its in-plane gradients between two segments."""
        lobes = [each for each in self.protocol.gradients if earlier.end < each.time / TICK < later.start]
        weights = [math.hypot(each.read, each.phase) + 1e-9 for each in lobes]
        return float(np.average([each.time / TICK for each in lobes], weights=weights)) if lobes else earlier.end

    def _spoiler(self, share: float) -> Block:
        moment = np.array([0, 0, share * SPOILER_CYCLES / self.protocol.slice_thickness])
        return self.gradients.lobes(moment, 2 * self.gradients.ticks_for(moment))

    @cached_property
    def _fat_saturation(self) -> list[Block]:
        system = self.gradients.system
        shift = FAT_PPM * 1e-6 * self.settings.field_t * system.gamma
        rf = pypulseq.make_gauss_pulse(
            FAT_FLIP,
            bandwidth=abs(shift),
            delay=system.rf_dead_time,
            duration=round(FAT_TIME_BANDWIDTH / abs(shift) / TICK) * TICK,
            freq_offset=shift,
            system=system,
            use="saturation",
        )
        return [[rf], self._spoiler(0.7)]

    def blocks(self, segments: list[Segment], marks: Block) -> list[Block]:
        """Return the blocks of a whole shot, from its fat saturation to its spoiler."""
        blocks = [self._fat_saturation[0] + marks, self._fat_saturation[1], *segments[0].blocks]
        for earlier, later in pairwise(segments):
            blocks += self.gradients.bridge(earlier, later, self._lobe_centre(earlier, later)) + later.blocks
        return [*blocks, self._spoiler(1)]


def _ms(ticks: float) -> str:
    return f"{1e3 * ticks * TICK:.3g} ms"


def _refuse(misses: list[str], settings: ScannerSettings) -> None:
    if misses:
        limits = f"{settings.max_gradient_mt_m:g} mT/m and {settings.max_slew_t_m_s:g} T/m/s"
        raise UnsupportedSequenceError(f"its timings cannot be met with {limits}: {'; '.join(misses)}")


def _require_playable(writer: _Writer) -> None:
    """Refuse a protocol whose timings the gradients cannot meet, and name each such timing."""
    protocol = writer.protocol
    if any(train.lines < MIN_LINES or not train.blip for train in protocol.trains):
        raise UnsupportedSequenceError(f"only EPI trains of at least {MIN_LINES} lines can be written")
    if protocol.pulses[0].refocusing:
        raise UnsupportedSequenceError("only a shot that starts with an excitation can be written")
    needs = {number: (each.needed_ticks(), each.ticks) for number, each in enumerate(writer.readouts) if not each.shape}
    slow_lines = [
        f"train {number + 1} needs {_ms(needed / ACCELERATION)} a line, which is "
        f"{_ms((needed - given) / ACCELERATION)} more than it has"
        for number, (needed, given) in needs.items()
    ]
    _refuse(slow_lines, writer.settings)
    short_gaps = [
        f"{later.name} comes {_ms(ticks)} too soon after {earlier.name}"
        for earlier, later in pairwise(writer.imaging_shot(0))
        if (ticks := writer.shortfall(earlier, later)) > 0
    ]
    _refuse(short_gaps, writer.settings)


def write_pulseq(protocol: Protocol, settings: ScannerSettings) -> str:
    """Return the text of a Pulseq 1.5 file that plays a protocol on a stack of slices."""
    writer = _Writer(protocol, settings)
    _require_playable(writer)
    spacing = protocol.slice_thickness * (1 + settings.slice_gap)
    positions = (np.arange(settings.slices) - (settings.slices - 1) / 2) * spacing
    order = [*range(0, settings.slices, 2), *range(1, settings.slices, 2)]
    shots = [
        writer.blocks(shot(float(positions[number])), labels(SLC=number, REF=is_calibration))
        for shot, is_calibration in ((writer.calibration_shot, True), (writer.imaging_shot, False))
        for number in order
    ]
    if sum(len(shot) + 1 for shot in shots) > MAX_BLOCKS:
        raise UnsupportedSequenceError(f"it would pass the limit of {MAX_BLOCKS:,} blocks; write fewer --slices")
    lengths = [sum(round(pypulseq.calc_duration(*block) / TICK) for block in shot) for shot in shots]
    slot = math.floor(settings.repetition_s / settings.slices / TICK)
    if max(lengths) > slot:
        needed = max(lengths) * settings.slices * TICK
        raise UnsupportedSequenceError(
            f"{settings.slices} slices need a repetition time of {needed:.3f} s, which is "
            f"{needed - settings.repetition_s:.3f} s more than --repetition-s"
        )
    sequence = pypulseq.Sequence(writer.gradients.system)
    for shot, length in zip(shots, lengths, strict=True):
        for block in shot + pause(slot - length):
            sequence.add_block(*block)
    definitions = {
        "FOV": [*protocol.field_of_view, float(np.ptp(positions)) + protocol.slice_thickness],
        "Name": "moled",
        NAME_DEFINITION: " ".join(protocol.name.split()),
        "SliceThickness": protocol.slice_thickness,
        "SliceGap": spacing - protocol.slice_thickness,
        "SlicePositions": positions.tolist(),
    }
    for name, value in definitions.items():
        sequence.set_definition(name, value)
    with tempfile.TemporaryDirectory() as folder:
        sequence.write(str(path := Path(folder, "protocol.seq")), check_timing=False)
        return path.read_text()
