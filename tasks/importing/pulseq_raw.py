"""A raw MOLED scan in an ISMRMRD file, read by the Pulseq file that it was acquired with.

Converted Pulseq scans often have no counters or flags, so each readout is known only by its place in the file.
"""

from dataclasses import dataclass, replace

import numpy as np

from infra.errors import InputError
from infra.mrd import Flag, Measurement, open_mrd
from infra.storage import Location
from models.mapping.orientation import EchoCheckError, check_echoes
from models.mapping.raw import (
    MIN_CALIBRATION_LINES,
    aligned,
    combined_image,
    grappa,
    navigator_phase,
    neighbour_phase,
    regridded,
)
from models.physics.protocol import Protocol, UnsupportedSequenceError
from tasks.importing.filing import NewScan
from tasks.importing.moled import moled_scan
from tasks.importing.settings import ImportSettings
from tasks.protocols.loading import read_protocol
from tasks.protocols.pulseq.layout import Readouts, ShotLayout, SliceLayout, slice_layouts
from tasks.protocols.pulseq.reading import Reading
from tasks.protocols.pulseq.shots import SLICE_TOLERANCE


def _acquisition_numbers(measurement: Measurement, reading: Reading) -> np.ndarray:
    """Return the acquisition that holds each readout of the sequence. Both may start with noise scans of their own."""
    blocks = reading.blocks
    leading = int(np.searchsorted(blocks.with_readout, blocks.with_pulse[0]))
    expected, heads = blocks.samples[blocks.with_readout[leading:]], measurement.heads
    numbers = np.flatnonzero(~measurement.flagged(Flag.NOISE | Flag.COIL_CORRECTION))
    sizes = heads["number_of_samples"][numbers]
    surplus = len(numbers) - len(expected)
    where, advice = measurement.location, "give the .seq file that this scan was acquired with"
    if surplus < 0 or (sizes[:surplus] == expected[0]).sum() > leading:
        raise InputError(
            f"{where}: it has {len(numbers)} readouts, and the sequence has {len(expected)}; the scan was cut short "
            f"or repeated, or else {advice}"
        )
    if len(wrong := np.flatnonzero(sizes[surplus:] != expected)):
        found, wanted = sizes[surplus + wrong[0]], expected[wrong[0]]
        raise InputError(
            f"{where}: readout {wrong[0] + 1} has {found} samples, and the sequence's has {wanted}; {advice}"
        )
    if np.ptp(heads["active_channels"][numbers[surplus:]]):
        raise InputError(f"{where}: its readouts differ in their number of coils")
    return np.pad(numbers[surplus:], (leading, 0))


@dataclass(frozen=True)
class _RawScan:
    measurement: Measurement
    numbers: np.ndarray
    protocol: Protocol

    def _regridded(self, readouts: Readouts, samples: int) -> np.ndarray:
        acquired = np.stack(list(self.measurement.samples(self.numbers[readouts.numbers])), -1)
        return regridded(acquired, readouts.k_read, samples)

    def _ghost_phase(self, shot: ShotLayout, layout: SliceLayout, samples: int) -> np.ndarray:
        """Return the phase by which forward lines lead backward ones, as `shot` has it.

        Its own navigators measure it best. Otherwise another shot's do, or else the slice's most closely spaced train.
        """
        for each in (shot, layout.imaging, *layout.calibration):
            if each.navigators:
                return each.navigators.directions[0] * navigator_phase(self._regridded(each.navigators, samples))
        trains = [each.trains[0] for each in (layout.imaging, *layout.calibration)]
        if not (alternating := [each for each in trains if len(each.lines) > 1 and np.diff(each.directions).all()]):
            return np.zeros(samples)
        train = min(alternating, key=lambda each: each.lines[1] - each.lines[0])
        return train.directions[0] * neighbour_phase(self._regridded(train, samples))

    def _lines(self, readouts: Readouts, shot: ShotLayout, layout: SliceLayout, samples: int) -> np.ndarray:
        """Return readouts on the Cartesian grid and without their ghost, with shape (coils, samples, readouts)."""
        return aligned(
            self._regridded(readouts, samples), self._ghost_phase(shot, layout, samples), readouts.directions
        )

    def _calibration(self, layout: SliceLayout, is_rising: bool) -> np.ndarray:
        """Return the longest run of neighbouring calibration lines, with shape (coils, readout, lines).

        Of a shot's trains, the first whose blips have the wanted direction is taken, since B0 distorts it alike.
        """
        samples = min((round(np.ptp(shot.trains[0].k_read)) for shot in layout.calibration), default=0)
        lines: dict[int, np.ndarray] = {}
        for shot in layout.calibration:
            train = max(shot.trains, key=lambda each: each.is_rising == is_rising)
            values = np.moveaxis(self._lines(train, shot, layout, samples), -1, 0)
            lines.update(zip(train.lines.tolist(), values, strict=True))
        indices = np.array(sorted(lines))
        run = max(np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1), key=len)
        if len(run) < MIN_CALIBRATION_LINES:
            raise InputError(
                f"{self.measurement.location}: the scan skips lines, so GRAPPA needs {MIN_CALIBRATION_LINES} "
                f"neighbouring calibration lines; the slice at {1e3 * layout.position:.1f} mm has {len(run)}"
            )
        return np.stack([lines[index] for index in run], -1)

    def image(self, layout: SliceLayout, acceleration: int) -> np.ndarray:
        """Return one slice's complex images, with shape (trains, readout, phase)."""
        trains = []
        for train, readouts in zip(self.protocol.trains, layout.imaging.trains, strict=True):
            lines = self._lines(readouts, layout.imaging, layout, train.samples)
            if len(lines) < acceleration:
                raise InputError(f"{self.measurement.location}: {len(lines)} coil(s) cannot fill skipped lines")
            kspace = np.zeros((*lines.shape[:2], train.lines), complex)
            kspace[..., readouts.lines] = lines
            if acceleration > 1:
                kspace = grappa(kspace, readouts.lines, self._calibration(layout, readouts.is_rising))
            trains.append(kspace)
        return combined_image(trains, self.protocol.matrix)


def import_pulseq_raw(source: Location, settings: ImportSettings) -> NewScan:
    """Reconstruct a raw MOLED scan: regridding, ghost correction, GRAPPA and coil combination."""
    loaded = read_protocol(settings.protocol) if settings.protocol else None
    if loaded is None or loaded.pulseq is None:
        raise InputError(f"{source}: a raw MOLED scan needs the .seq file that it was acquired with as its --protocol")
    protocol, reading = loaded.protocol, loaded.pulseq
    if settings.trains:
        raise InputError(f"{source}: --trains does not apply, since the sequence says which trains there are")
    try:
        layouts = slice_layouts(reading, settings.repetition - 1)
    except UnsupportedSequenceError as error:
        raise InputError(f"{settings.protocol}: {error}") from None
    gaps = np.diff([layout.position for layout in layouts])
    if len(gaps) and np.ptp(gaps) > SLICE_TOLERANCE:
        raise InputError(f"{settings.protocol}: its slices are not evenly spaced, so they do not form one volume")
    with open_mrd(source) as measurement:
        scan = _RawScan(measurement, _acquisition_numbers(measurement, reading), protocol)
        images = np.stack([scan.image(layout, reading.acceleration) for layout in layouts])
    try:
        check_echoes(images, protocol)
    except EchoCheckError as error:
        raise InputError(f"{source}: {error}") from None
    known = {"trains": list(range(1, len(protocol.trains) + 1))}
    spacing = settings.slice_spacing_mm or (round(1e3 * gaps.mean(), 3) if len(gaps) else None)
    new = moled_scan(images, protocol, settings.model_copy(update=known | {"slice_spacing_mm": spacing}))
    repetitions = len(reading.imaging) // len(layouts)
    note = f"Repetition {settings.repetition} of {repetitions} was imported; --repetition with --run adds another."
    return replace(new, notes=[*new.notes, *[note] * (repetitions > 1)])
