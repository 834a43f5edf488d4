"""The raw signal of a whole Pulseq file: every readout of every shot, sample by sample."""

from dataclasses import replace

import numpy as np

from models.physics.playback import PlayedPulse, play
from models.physics.protocol import UnsupportedSequenceError
from models.physics.signal import Phantom, simulate
from tasks.protocols.pulseq.blocks import Blocks, parse_blocks
from tasks.protocols.pulseq.content import MAX_TRAINS, read_content
from tasks.protocols.pulseq.pulses import require_hard_pulse, rf_events
from tasks.protocols.pulseq.readouts import read_lines
from tasks.protocols.pulseq.shots import SLICE_TOLERANCE, on_slice, slice_positions, split_shots


def play_file(blocks: Blocks, phantom: Phantom, gradient_delay: float = 0.0) -> list[np.ndarray]:
    """Return the signal of each readout of a file, from a scanner whose readout gradient lags by so many seconds.

    Every slice holds the same phantom, which is all water: saturation pulses and other slices' pulses pass it by.
    """
    all_events = rf_events(blocks)
    if not (all_shots := split_shots(blocks, all_events)):
        raise UnsupportedSequenceError("a sequence needs a pulse and a readout")
    largest, positions = max(all_shots, key=lambda shot: shot.samples), slice_positions(all_shots)
    content = read_content(blocks.between(largest.start, largest.stop))
    lines = [
        replace(line, k=np.column_stack([blocks.moments(line.times - gradient_delay)[:, 0], line.k[:, 1:]]))
        for line in read_lines(blocks)
    ]
    signals = {line.index: np.zeros(len(line.times), np.complex64) for line in lines}
    for position in positions:
        events = [
            event
            for event in all_events
            if event.use != "saturation"
            and (event.slice_position is None or abs(event.slice_position - position) < SLICE_TOLERANCE)
        ]
        for event in events:
            require_hard_pulse(blocks, event)
        pulses = [PlayedPulse(event.pulse, blocks.moments(np.array(event.pulse.time))) for event in events]
        shots = on_slice(all_shots, position)
        own = [line for line in lines if any(shot.start < line.index < shot.stop for shot in shots)]
        played = play(pulses, own, phantom, content.field_of_view, content.slice_thickness(positions))
        signals.update(zip((line.index for line in own), played, strict=True))
    return list(signals.values())


def raw_signal(text: str, phantom: Phantom, exact: bool) -> list[np.ndarray]:
    """Return the signal of each readout of a file. One shot of evenly sampled lines takes the fast simulator."""
    blocks = parse_blocks(text)
    content = read_content(blocks)
    is_even = all(line.is_even and line.length for group in content.groups for line in group)
    saturates = any(event.use == "saturation" for event in content.events)
    if saturates or not is_even or len(content.groups) > MAX_TRAINS or len(split_shots(blocks, content.events)) > 1:
        return play_file(blocks, phantom)
    return [line for train in simulate(content.as_played(""), phantom, exact=exact) for line in train]
