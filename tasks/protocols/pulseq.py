"""A protocol from a Pulseq file. x is the readout axis, y the phase axis and z the slice axis."""

import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pypulseq

from models.physics.protocol import MAX_SAMPLES, Gradient, Protocol, Pulse, Train, UnsupportedSequenceError

MAX_BLOCKS = 20_000
TOLERANCE = 0.01
"""How far, in k-space steps, a sample may lie from the Cartesian train that stands for it."""
DEFAULT_THICKNESS = 4e-3

Moments = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class _Line:
    times: np.ndarray
    k: np.ndarray
    phase: float


def _parse(text: str) -> Any:
    sequence = pypulseq.Sequence()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = Path(folder, "protocol.seq")
        # pypulseq's reader needs the final blank line, and searches for it without end otherwise.
        path.write_text(text.replace("\r\n", "\n") + "\n\n")
        try:
            sequence.read(str(path))
        except Exception as error:
            raise UnsupportedSequenceError(f"not a readable Pulseq file ({error})") from None
    if not 0 < len(sequence.block_events) <= MAX_BLOCKS:
        raise UnsupportedSequenceError(
            f"{len(sequence.block_events)} blocks; one shot of 1 to {MAX_BLOCKS:,} is needed"
        )
    return sequence


def _moments(sequence: Any) -> Moments:
    integrals: list[Any] = [
        axis.antiderivative() if axis is not None else np.zeros_like for axis in sequence.get_gradients()
    ]
    ends = [axis.x[[0, -1]] if hasattr(axis, "x") else (0, 0) for axis in integrals]
    return lambda times: np.stack([axis(np.clip(times, *end)) for axis, end in zip(integrals, ends, strict=True)], -1)


def _refuse_offsets(event: Any, kind: str, time: float) -> None:
    if event.freq_offset or event.freq_ppm or event.phase_ppm or np.any(getattr(event, "phase_modulation", 0)):
        raise UnsupportedSequenceError(
            f"the {kind} at {time * 1e3:.2f} ms is off resonance; give the central slice, without fat saturation"
        )


def _pulse(rf: Any, start: float, moments: Moments) -> Pulse:
    begin = start + rf.delay
    _refuse_offsets(rf, "pulse", begin)
    in_plane = moments(begin + np.linspace(0, rf.shape_dur, 9))[:, :2]
    if np.ptp(in_plane, axis=0).max() > 0.05:
        raise UnsupportedSequenceError(f"the pulse at {begin * 1e3:.2f} ms overlaps an in-plane gradient")
    # Shapes on the raster hold the values at its centres; others hold corner points.
    area = rf.signal.mean() * rf.shape_dur if rf.t[0] > 0 else np.trapezoid(rf.signal, rf.t)
    flip = float(2 * np.pi * abs(area))
    refocusing = rf.use == "refocusing" or (rf.use == "undefined" and flip > np.radians(120))
    return Pulse(
        float(begin + pypulseq.calc_rf_center(rf)[0]), flip, float(np.angle(area) + rf.phase_offset), refocusing
    )


def _line(adc: Any, start: float, moments: Moments) -> _Line:
    _refuse_offsets(adc, "readout", start)
    times = start + adc.delay + (np.arange(int(adc.num_samples)) + 0.5) * adc.dwell
    k = moments(times)
    span = np.ptp(k, axis=0)
    step = span[0] / max(1, len(times) - 1)
    where = f"the readout at {times[0] * 1e3:.2f} ms"
    if not step or span[1:].max() > TOLERANCE * step:
        raise UnsupportedSequenceError(f"{where} is not a line along x: spiral, radial and oblique are not modelled")
    if np.abs(k[:, 0] - np.linspace(k[0, 0], k[-1, 0], len(k))).max() > TOLERANCE * step:
        raise UnsupportedSequenceError(f"{where} is unevenly spaced in k: ramp sampling is not modelled")
    return _Line(times, k, float(adc.phase_offset))


def _continues(lines: list[_Line], line: _Line, pulses: list[Pulse]) -> bool:
    """Whether a line keeps a train's length, pace and blip, with no pulse in between."""
    first, last = lines[0], lines[-1]
    if len(line.times) != len(first.times) or any(last.times[0] < p.time < line.times[0] for p in pulses):
        return False
    share = len(lines) / max(1, len(lines) - 1)
    expected = line if len(lines) == 1 else last
    scale = 1 if len(lines) == 1 else share
    times = first.times + (expected.times[0] - first.times[0]) * scale
    k_phase = first.k[0, 1] + (expected.k[0, 1] - first.k[0, 1]) * scale
    errors = line.k[0, 1] - k_phase, line.k[0, 2] - first.k[0, 2], np.ptp(line.k[:, 0]) - np.ptp(first.k[:, 0])
    step = abs(first.k[1, 0] - first.k[0, 0])
    return bool(np.abs(line.times - times).max() < 1e-7 and np.abs(errors).max() < TOLERANCE * step / 10)


def _train(lines: list[_Line]) -> Train:
    first, last, steps = lines[0], lines[-1], len(lines) - 1
    dwell = float(first.times[1] - first.times[0])
    return Train(
        start=float(first.times[0]),
        line_time=float(last.times[0] - first.times[0]) / steps if steps else dwell * len(first.times),
        dwell=dwell,
        samples=len(first.times),
        blip=float(last.k[0, 1] - first.k[0, 1]) / max(1, steps),
        read_step=float(np.ptp(first.k[:, 0])) / (len(first.times) - 1),
        directions=tuple(1 if line.k[-1, 0] > line.k[0, 0] else -1 for line in lines),
        read_starts=tuple(float(line.k[0, 0] - first.k[0, 0]) for line in lines),
        receiver_phases=tuple(line.phase for line in lines),
    )


def read_pulseq(text: str, name: str) -> Protocol:
    sequence = _parse(text)
    moments = _moments(sequence)
    edges = np.cumsum([0, *(sequence.block_durations[block] for block in sequence.block_events)])
    pulses: list[Pulse] = []
    groups: list[list[_Line]] = []
    samples = 0
    for number, start in zip(sequence.block_events, edges, strict=False):
        block = sequence.get_block(number)
        if block.rf is not None:
            pulses.append(_pulse(block.rf, start, moments))
        if block.adc is not None:
            if (samples := samples + block.adc.num_samples) > MAX_SAMPLES:
                raise UnsupportedSequenceError(f"more than the limit of {MAX_SAMPLES:,} samples")
            line = _line(block.adc, start, moments)
            if groups and _continues(groups[-1], line, pulses):
                groups[-1].append(line)
            else:
                groups.append([line])
    trains = [_train(lines) for lines in groups]
    if not pulses or not trains:
        raise UnsupportedSequenceError("a sequence needs a pulse and a readout")

    # Outside the trains, each block's gradients become one moment, split at the centre of a pulse.
    bounds = [time for lines in groups for time in (lines[0].times[0], lines[-1].times[-1])]
    gradients = []
    for begin, end in pairwise(np.unique([*edges, *(pulse.time for pulse in pulses), *bounds])):
        moment = np.diff(moments(np.array([begin, end])), axis=0)[0]
        if np.searchsorted(bounds, (begin + end) / 2) % 2 == 0 and np.abs(moment).max() > 1e-6:
            gradients.append(Gradient(float(begin + end) / 2, *map(float, moment)))

    longest = max(trains, key=lambda train: train.lines)
    sampled = [1 / longest.read_step, 1 / (abs(longest.blip) or longest.read_step), DEFAULT_THICKNESS]
    stated = np.atleast_1d(sequence.definitions.get("FOV", [])).astype(float).tolist()
    width, height, thickness = [*stated, *sampled[len(stated) :]][:3]
    return Protocol(name, (width, height), thickness, tuple(pulses), tuple(gradients), tuple(trains))
