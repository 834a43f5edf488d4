"""Dividing a Pulseq file into shots. A shot is the pulses and echo trains that give one image of one slice."""

from dataclasses import dataclass
from itertools import groupby, pairwise

import numpy as np

from tasks.protocols.pulseq.blocks import Blocks
from tasks.protocols.pulseq.pulses import RfEvent

MIN_TRAIN_BLOCKS = 8
"""This many blocks with an x gradient between two pulses are an echo train, even if nothing is acquired."""
MIN_BLIPS = 4
"""This many readouts and as many blocks with a y gradient between two pulses are an echo train too."""
MIN_SINGLE_LINES = 8
"""This many excitations in a row with one readout each are a gradient-echo scan, which has a shot for each line."""
MAX_PAUSE = 0.5
"""An excitation more than this many seconds after the last pulse starts a new shot."""
SLICE_TOLERANCE = 2e-4
"""Slice positions are the same if they are within this many metres."""


@dataclass(frozen=True)
class Shot:
    events: tuple[RfEvent, ...]
    """Its pulses, without those that saturate."""
    stop: int
    """The index of the block after its last."""
    readouts: int
    samples: int

    @property
    def start(self) -> int:
        return self.events[0].index

    @property
    def excitations(self) -> list[RfEvent]:
        return [event for event in self.events if event.use == "excitation"]

    @property
    def slice_position(self) -> float:
        """The distance in metres of its slice from the isocentre."""
        return next((event.slice_position for event in self.excitations if event.slice_position is not None), 0.0)

    @property
    def design(self) -> tuple[int, ...]:
        """What the slices and repetitions of one image share: samples, flip angles in degrees, and times in 10 us."""
        pulses = [event.pulse for event in self.events]
        flips = [round(np.degrees(pulse.flip)) for pulse in pulses]
        return self.samples, *flips, *(round((pulse.time - pulses[0].time) * 1e5 + 0.01) for pulse in pulses)


def _between(indices: np.ndarray, earlier: RfEvent, later: RfEvent) -> np.ndarray:
    """Return those of the rising block indices that lie between two pulses."""
    return indices[slice(*np.searchsorted(indices, [earlier.index + 1, later.index]))]


def _end_of_train(blocks: Blocks, earlier: RfEvent, later: RfEvent) -> int | None:
    """Return the index of the block after the echo train between two pulses, or None if there is no train."""
    x, y, readouts = (
        _between(each, earlier, later) for each in (blocks.with_x_gradient, blocks.with_y_gradient, blocks.with_readout)
    )
    is_train = len(x) >= MIN_TRAIN_BLOCKS or min(len(x), len(y), len(readouts)) >= MIN_BLIPS
    return int(x[-1]) + 1 if is_train else None


def _gradient_echo_cuts(blocks: Blocks, events: list[RfEvent]) -> list[int]:
    """Return the index of the block after each line of a gradient-echo scan, such as one for calibration."""
    readouts = [_between(blocks.with_readout, *pair) for pair in pairwise(events)]
    runs = [list(run) for count, run in groupby(readouts, len) if count == 1]
    return [int(line[0]) + 1 for run in runs if len(run) >= MIN_SINGLE_LINES for line in run]


def _cuts(blocks: Blocks, events: list[RfEvent]) -> list[int]:
    """Return where shots may end: at the echo train before an excitation, or at a long pause between two."""
    cuts, train_end, excited = [], None, False
    for earlier, event in pairwise(events):
        excited |= earlier.use == "excitation"
        train_end = _end_of_train(blocks, earlier, event) or train_end
        if excited and event.use == "excitation":
            if train_end or event.pulse.time - earlier.pulse.time > MAX_PAUSE:
                cuts.append(train_end or event.index)
            train_end = None
    return sorted({*cuts, *_gradient_echo_cuts(blocks, events)})


def _continues(shot: Shot, first_part: Shot, part: Shot) -> bool:
    """Say whether further pulses and trains add to a shot's image, and are neither a repetition nor a calibration."""
    return (
        part.events[0].pulse.time - shot.events[-1].pulse.time < MAX_PAUSE
        and abs(part.slice_position - shot.slice_position) < SLICE_TOLERANCE
        and part.design != first_part.design
        and 0.7 * first_part.samples < part.samples < 1.4 * first_part.samples
    )


def split_shots(blocks: Blocks, events: list[RfEvent]) -> list[Shot]:
    """Return the shots of a file in order, including the dummy shots that acquire nothing."""

    def shot_of(own: tuple[RfEvent, ...], stop: int) -> Shot:
        samples = blocks.samples[own[0].index : stop]
        return Shot(own, stop, int(np.count_nonzero(samples)), int(samples.sum()))

    events = [event for event in events if event.use != "saturation"]
    indices = np.array([event.index for event in events])
    shots: list[Shot] = []
    first_parts: list[Shot] = []
    for start, stop in pairwise([0, *_cuts(blocks, events), len(blocks)] if events else []):
        if not (own := events[slice(*np.searchsorted(indices, [start, stop]))]):
            continue
        part = shot_of(tuple(own), stop)
        if shots and _continues(shots[-1], first_parts[-1], part):
            shots[-1] = shot_of(shots[-1].events + part.events, stop)
        else:
            shots.append(part)
            first_parts.append(part)
    return shots


def on_slice(shots: list[Shot], position: float) -> list[Shot]:
    """Return the shots of one slice, in the order in which they are played."""
    return [shot for shot in shots if abs(shot.slice_position - position) < SLICE_TOLERANCE]


def most_central(shots: list[Shot]) -> Shot:
    """Return the middle repetition of the slice that is nearest to the isocentre."""
    repetitions = on_slice(shots, min((shot.slice_position for shot in shots), key=abs))
    return repetitions[len(repetitions) // 2]


def slice_positions(shots: list[Shot]) -> np.ndarray:
    """Return the distinct slice positions of these shots, in rising order."""
    positions = np.sort([shot.slice_position for shot in shots])
    return positions[np.diff(positions, prepend=-np.inf) > SLICE_TOLERANCE]
