"""From a Pulseq file to a protocol.

A file for a scanner holds more than the signal model needs: several slices, dummy and calibration shots, fat
saturation, navigators, oversampling, ramp sampling and skipped lines. A network sees the scan after its reconstruction
has dealt with all of these, so `read_pulseq` returns the one shot that gives that k-space directly.
"""

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

from models.physics.protocol import Protocol, UnsupportedSequenceError
from tasks.protocols.pulseq import readouts
from tasks.protocols.pulseq.blocks import Blocks, parse_blocks
from tasks.protocols.pulseq.content import MAX_TRAINS, ShotContent, read_content
from tasks.protocols.pulseq.pulses import RfEvent, rf_events
from tasks.protocols.pulseq.shots import SLICE_TOLERANCE, Shot, most_central, slice_positions, split_shots

MAX_DESIGNS = 8
"""At most this many different shots are compared to find the one that gives the image."""
MAX_SHOT_PULSES, MAX_SHOT_READOUTS = 128, 2048


@dataclass(frozen=True)
class Reading:
    """A Pulseq file, and what was made of it."""

    blocks: Blocks
    events: list[RfEvent]
    shots: list[Shot]
    imaging: list[Shot]
    """The shots that give images. There are none if the file has no EPI train."""
    content: ShotContent
    """The shot that the protocol models."""
    acceleration: int
    protocol: Protocol


def _imaging_shot(blocks: Blocks, shots: list[Shot]) -> tuple[list[Shot], ShotContent] | None:
    """Find the shots that give the images, and read the most central one. Return None if no shot has a train.

    They have the most excitations and then the finest resolution. A calibration shot that matches them in both has a
    smaller blip.
    """
    acquiring = [shot for shot in shots if shot.readouts >= readouts.MIN_TRAIN_LINES]
    most = max((len(shot.excitations) for shot in acquiring), default=0)
    designs = defaultdict(list)
    for shot in (shot for shot in acquiring if len(shot.excitations) == most):
        designs[shot.design].append(shot)
    if len(designs) > MAX_DESIGNS:
        raise UnsupportedSequenceError(f"it has {len(designs)} different shots; write one of them to a file of its own")
    candidates, is_whole = [], len(shots) == 1 and shots[0].readouts == len(blocks.with_readout)
    for alike in designs.values():
        shot = most_central(alike)
        content = read_content(blocks if is_whole else blocks.between(shot.start, shot.stop))
        candidates += [(alike, content)] if content.trains else []
    for measure in (lambda content: readouts.extent_of(content.widest), lambda content: content.blip):
        best = max((measure(content) for _, content in candidates), default=0)
        candidates = [(alike, content) for alike, content in candidates if measure(content) > 0.9 * best]
    if len(candidates) > 1:
        raise candidates[1][1].blocks.refusal(
            0,
            f"this shot's pulses or trains differ from those at block {candidates[0][1].blocks.numbers[0]}; "
            "write one of the two to a file of its own",
        )
    return candidates[0] if candidates else None


def _modelled_pulses(content: ShotContent) -> list[RfEvent]:
    """Return the shot's pulses without the saturation that prepares it, and refuse those of another slice."""
    end = content.trains[-1][-1].index
    events = [event for event in content.events if event.use != "saturation" and event.index < end]
    for event in content.events:
        if event.use == "saturation" and events and events[0].index < event.index < end:
            raise content.blocks.refusal(event.index, "a saturation pulse within a shot is not modelled")
    selective = [(event.index, event.slice_position) for event in events if event.slice_position is not None]
    for index, position in selective:
        if abs(position - selective[0][1]) > SLICE_TOLERANCE:
            raise content.blocks.refusal(index, "the pulse acts on another slice than the shot's first pulse")
    return events


def _require_regular_trains(content: ShotContent, events: list[RfEvent]) -> None:
    """Refuse lines that are neither a whole train nor navigators, such as calibration lines within a train."""
    for earlier, later in pairwise(content.groups):
        if any(earlier[-1].index < event.index < later[0].index for event in events):
            continue
        jump, blip = later[0].centre[1] - earlier[-1].centre[1], readouts.blip_of(earlier)
        are_scattered = len(earlier) == len(later) == 1 and abs(jump) > 0.1 * content.blip
        is_interrupted = min(jump * blip, blip * readouts.blip_of(later)) > 0.01 * content.blip**2
        if are_scattered or is_interrupted:
            raise content.blocks.refusal(
                later[0].index,
                "the lines change their spacing or their pace here; only evenly spaced trains and navigators are "
                "modelled, so calibration lines need a shot of their own",
            )


def _acceleration(content: ShotContent) -> int:
    width, height = content.field_of_view
    if len(content.blocks.stated_fov) < 2 and max(width / height, height / width) > 1.9:
        raise UnsupportedSequenceError(
            f"its trains are sampled for {1e3 * width:.4g} x {1e3 * height:.4g} mm, which may be oversampling or "
            "acceleration; add the FOV definition"
        )
    first, *others = (readouts.acceleration_of(content.blocks, lines, height) for lines in content.trains)
    for lines, factor in zip(content.trains[1:], others, strict=True):
        if factor != first:
            cause = f"this train takes one line in {factor}, and the first train one in {first}"
            raise content.blocks.refusal(lines[0].index, cause)
    return first


def read_pulseq(text: str, default_name: str) -> Reading:
    """Work out the protocol that a scan with this file has once it is reconstructed."""
    blocks = parse_blocks(text)
    name, all_events = blocks.stated_name or default_name, rf_events(blocks)
    shots = split_shots(blocks, all_events)
    for shot in shots:
        if len(shot.events) > MAX_SHOT_PULSES or shot.readouts > MAX_SHOT_READOUTS:
            limits = f"{MAX_SHOT_PULSES} pulses or {MAX_SHOT_READOUTS:,} readouts"
            raise blocks.refusal(shot.start, f"the shot that starts here has more than the limit of {limits}")
    if not (found := _imaging_shot(blocks, shots)):
        if len(shots) > 1:
            raise blocks.refusal(shots[1].start, "a second shot starts here, and no shot has an EPI train")
        if len(blocks.with_readout) > MAX_TRAINS:
            raise UnsupportedSequenceError(f"it has no EPI train, and more than the limit of {MAX_TRAINS} readouts")
        content = read_content(blocks)
        return Reading(blocks, all_events, shots, [], content, 1, content.as_played(name))
    imaging, content = found
    if len(content.trains) > MAX_TRAINS:
        raise content.blocks.refusal(0, f"the shot that starts here has more than the limit of {MAX_TRAINS} trains")
    events = _modelled_pulses(content)
    _require_regular_trains(content, events)
    acceleration, width = _acceleration(content), content.field_of_view[0]
    trains = [readouts.train_as_reconstructed(content.blocks, lines, width, acceleration) for lines in content.trains]
    protocol = content.protocol(name, events, trains, slice_positions(imaging))
    return Reading(blocks, all_events, shots, imaging, content, acceleration, protocol)
