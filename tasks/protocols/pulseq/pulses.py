"""The RF pulses of a Pulseq file: what each is for, and which slice it acts on."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pypulseq

from models.physics.protocol import Pulse
from tasks.protocols.pulseq.blocks import Blocks

MIN_REFOCUSING_FLIP = np.radians(120)
"""A pulse of no stated use is taken to refocus if it flips further than this."""
MAX_IN_PLANE_MOMENT = 0.05
"""A pulse may overlap this much in-plane gradient, in cycles per metre."""


@dataclass(frozen=True)
class RfEvent:
    """A pulse as the file plays it."""

    index: int
    """The index of its block."""
    pulse: Pulse
    """The instantaneous pulse that stands for it, as the centre of its own slice sees it."""
    use: str
    """Pulseq's name for its purpose, such as excitation, refocusing or saturation."""
    use_is_stated: bool
    slice_position: float | None
    """The distance in metres of its slice from the isocentre, or None if it selects no slice."""
    is_off_resonance: bool
    """Whether it has a frequency offset that no slice position explains."""


def _slice_gradient(block: Any) -> float:
    """Return the z gradient in Hz/m at the centre of a block's pulse."""
    if (gz := block.gz) is None:
        return 0.0
    time = block.rf.delay + block.rf.center - gz.delay
    if gz.type == "trap":
        return float(
            np.interp(time, np.cumsum([0, gz.rise_time, gz.flat_time, gz.fall_time]), [0, 1, 1, 0]) * gz.amplitude
        )
    return float(np.interp(time, gz.tt, gz.waveform, left=0, right=0))


def _rf_event(blocks: Blocks, index: int) -> RfEvent:
    block = blocks[index]
    rf, gradient = block.rf, _slice_gradient(block)
    # Shapes on the raster hold the values at its centres; others hold corner points.
    area = rf.signal.mean() * rf.shape_dur if rf.t[0] > 0 else np.trapezoid(rf.signal, rf.t)
    flip = float(2 * np.pi * abs(area))
    # A frequency offset turns the phase from the start of the pulse to its centre.
    phase = float(np.angle(area) + rf.phase_offset + 2 * np.pi * rf.freq_offset * rf.center)
    is_off_resonance = bool(rf.freq_ppm or rf.phase_ppm or (rf.freq_offset and not gradient))
    if is_off_resonance and not gradient and rf.use in ("undefined", "preparation", "other"):
        use = "saturation"
    elif rf.use == "undefined":
        use = "refocusing" if flip > MIN_REFOCUSING_FLIP else "excitation"
    else:
        use = rf.use
    pulse = Pulse(float(blocks.edges[index] + rf.delay + rf.center), flip, phase, use == "refocusing")
    position = float(rf.freq_offset / gradient) if gradient else None
    return RfEvent(index, pulse, use, rf.use != "undefined", position, is_off_resonance)


def rf_events(blocks: Blocks) -> list[RfEvent]:
    """Return every pulse of the blocks, in order."""
    return [_rf_event(blocks, int(index)) for index in blocks.with_pulse]


def require_hard_pulse(blocks: Blocks, event: RfEvent) -> None:
    """Refuse a pulse that does not act alike on the whole slice."""
    if event.is_off_resonance:
        raise blocks.refusal(event.index, "the pulse is off resonance, which is not modelled")
    rf = blocks[event.index].rf
    in_plane = blocks.moments(blocks.edges[event.index] + rf.delay + np.linspace(0, rf.shape_dur, 9))[:, :2]
    if np.ptp(in_plane, axis=0).max() > MAX_IN_PLANE_MOMENT:
        raise blocks.refusal(event.index, "the pulse overlaps an in-plane gradient")


def selected_thickness(blocks: Blocks, event: RfEvent) -> float:
    """Return the thickness in metres of a selective pulse's slice: its bandwidth at half height over its gradient."""
    block = blocks[event.index]
    block.rf.freq_offset = 0
    return round(float(np.ravel(pypulseq.calc_rf_bandwidth(block.rf))[0] / abs(_slice_gradient(block))), 4)
