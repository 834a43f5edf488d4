"""Sentences that say what each part of a Pulseq file was taken for."""

import numpy as np

from tasks.protocols.pulseq.reading import Reading
from tasks.protocols.pulseq.readouts import FOV_TOLERANCE
from tasks.protocols.pulseq.shots import slice_positions


def _on_shots_and_pulses(reading: Reading) -> dict[str, object]:
    blocks, slices = reading.content.blocks, len(slice_positions(reading.imaging))
    dummies = sum(not shot.samples for shot in reading.shots)
    others = len(reading.shots) - dummies - len(reading.imaging)
    return {
        f"It has {slices} slice(s) and {len(reading.imaging) // slices} repetition(s). The shot in blocks "
        f"{blocks.numbers[0]} to {blocks.numbers[-1]} stands for all.": len(reading.shots) > 1,
        f"Left out {dummies} dummy shot(s), which acquire nothing.": dummies,
        f"Left out {others} shot(s) of another design, taken for calibration.": others,
        "Left out the fat saturation; the simulation's `fat` setting gives what it leaves of fat.": any(
            event.use == "saturation" for event in reading.events
        ),
        "The pulses state no use, so those over 120 degrees are taken to refocus.": not all(
            event.use_is_stated for event in reading.content.events
        ),
        "The FOV definition is read as millimetres.": blocks.lengths("FOV", np.inf) != blocks.stated_fov,
        "It has no FOV definition, so the field of view is the one that it samples for.": not blocks.stated_fov,
    }


def _on_readouts(reading: Reading) -> dict[str, object]:
    content, (width, height) = reading.content, reading.protocol.field_of_view
    line, train = content.widest[0], max(reading.protocol.trains, key=lambda train: train.lines)
    navigators, calibration = len(content.single_lines), sum(map(len, content.calibration_trains))
    return {
        f"Left out {navigators} readout(s) without a blip, taken for navigators.": navigators,
        f"Left out {calibration} closely spaced lines, taken for calibration.": calibration,
        f"The ramp-sampled readout is regridded to {train.samples} samples.": not line.is_even,
        f"The readout is oversampled {1 / (line.step * width):.3g}-fold, and is cropped to {train.samples} samples.": (
            line.step * width < 1 - FOV_TOLERANCE
        ),
        f"On its plateau the readout is sampled for only {1e3 / line.step:.0f} mm, so a wider head folds over.": (
            line.step * width > 1 + FOV_TOLERANCE
        ),
        f"{reading.acceleration}-fold acceleration: the skipped lines are taken as filled, as by GRAPPA.": (
            reading.acceleration > 1
        ),
        f"Its {train.lines} lines give a coarser voxel than its readout, as with partial Fourier. Maps have that "
        "voxel, and echo positions count from the middle line.": train.lines / height < 0.95 * train.samples / width,
    }


def notes_on(reading: Reading) -> list[str]:
    """Say how the file differs from its protocol, and so what the reconstruction of a scan has to do."""
    if not reading.imaging:
        return ["It has no EPI train, so each readout is listed as a train of its own."]
    return [note for note, applies in (_on_shots_and_pulses(reading) | _on_readouts(reading)).items() if applies]
