"""A raw Cartesian scan, read a slice at a time so that memory does not grow with the number of slices."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from infra.errors import InputError, naming
from infra.mrd import Flag, Measurement, open_mrd
from infra.storage import Location
from models.kspace import to_image
from models.raw.slices import MIN_CALIBRATION_LINES, Lines, RawSlice, central_run
from tasks.raw_scans.geometry import size_to_hold, slice_axes, stack
from tasks.raw_scans.sorting import MAX_MATRIX, MIN_MATRIX, require_cartesian, sort_acquisitions

MAX_VOXELS_PER_SIDE = 640
"""The exact solve of one slice holds readout x phase² complex numbers, which is 2 GB at this size."""
CENTRE_TOLERANCE = 1 / 16
"""An image's own phase moves the peak of k-space by less than this share of the matrix."""
SHIFTED_ENERGY_RATIO = 10
"""A head is shifted by half the field of view if the edges hold this many times the energy of the middle."""
MAX_NOISE_READOUTS = 256


@dataclass(frozen=True)
class _Centre:
    """The sample and the line counter at which k = 0."""

    sample: int
    line: int


def _is_shifted(energy: np.ndarray) -> bool:
    """Say whether a profile across the field of view has its object at the edges."""
    middle = slice(len(energy) * 7 // 16, len(energy) * 9 // 16 + 1)
    return bool(np.fft.fftshift(energy)[middle].sum() > SHIFTED_ENERGY_RATIO * energy[middle].sum())


class CartesianScan:
    """An open 2D multi-slice scan. Slices are numbered in spatial order, and images are [slice, readout, phase]."""

    def __init__(self, measurement: Measurement) -> None:
        self._measurement, self.location = measurement, measurement.location
        self.sequence = measurement.header.sequence
        self.doubts: list[str] = []
        encoding, self._sorted = require_cartesian(measurement), sort_acquisitions(measurement)
        levels = list(self._sorted.image)
        probed = levels[len(levels) // 4 :: max(1, len(levels) // 3)]
        self.coils = int(measurement.heads["active_channels"][measurement.encoded[0]])
        stated_line = encoding.centre_line or round(encoding.encoded.matrix[1]) // 2
        self._centre = self._checked_centre([self._sorted.image[level] for level in probed], stated_line)
        self._reference_centre = self._centre
        if self._sorted.reference:
            self._reference_centre = self._peak([self._sorted.reference[level] for level in probed])[0]
        self._samples = np.arange(self._length(self._sorted.image[levels[0]])) - self._centre.sample
        lines = self._frequencies(np.concatenate(list(self._sorted.image.values())), self._centre)
        self.readout, self.phase = slice_axes(encoding, self._samples, lines)
        self._require_size()
        first = measurement.heads[[numbers[0] for numbers in self._sorted.image.values()]]
        with naming(self.location):
            order, self.geometry = stack(first, (self.readout, self.phase), encoding.recon.field_of_view_mm[2])
        self._levels = [levels[place] for place in order]
        self._require_lines()
        if encoding.slices and encoding.slices != len(levels):
            self.doubts.append(f"the header counts {encoding.slices} slices, and the file holds {len(levels)}")
        if size_to_hold(lines) > encoding.encoded.matrix[1] + 2:
            self.doubts.append(
                f"the lines need a matrix of {size_to_hold(lines)}, and the header states "
                f"{encoding.encoded.matrix[1]:g}; the voxel size follows from the lines"
            )
        self._alternates = (False, False)
        self._undo_half_shift()

    def __len__(self) -> int:
        return len(self._levels)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of the finished image, without oversampling."""
        return len(self), self.readout.kept, self.phase.kept

    def _length(self, numbers: np.ndarray) -> int:
        head = self._measurement.heads[numbers[0]]
        return int(head["number_of_samples"]) - int(head["discard_pre"]) - int(head["discard_post"])

    def _counters(self, numbers: np.ndarray) -> np.ndarray:
        return np.asarray(self._measurement.heads["idx"]["kspace_encode_step_1"][numbers], int)

    def _frequencies(self, numbers: np.ndarray, centre: _Centre) -> np.ndarray:
        return np.unique(self._counters(numbers)) - centre.line

    def _averaged(self, numbers: np.ndarray) -> np.ndarray:
        """Return one slice's lines in the order of their counters, with shape (coils, samples, lines)."""
        if (length := self._length(numbers)) < MIN_MATRIX:
            raise InputError(f"{self.location}: its header is impossible: readouts have {length} usable samples")
        _, places, counts = np.unique(self._counters(numbers), return_inverse=True, return_counts=True)
        total, heads = np.zeros((len(counts), self.coils, length), np.complex64), self._measurement.heads[numbers]
        for place, head, values in zip(places, heads, self._measurement.samples(numbers), strict=True):
            usable = values[:, head["discard_pre"] :][:, :length]
            total[place] += usable[:, ::-1] if int(head["flags"]) & Flag.REVERSE else usable
        total /= counts[:, None, None].astype(np.float32)
        return total.transpose(1, 2, 0)

    def _peak(self, slices: list[np.ndarray]) -> tuple[_Centre, int]:
        """Return where the strongest of these slices has most energy, and the span of its line counters."""
        energies = [np.square(np.abs(self._averaged(numbers))).sum(0, dtype=float) for numbers in slices]
        energy, numbers = max(zip(energies, slices, strict=True), key=lambda pair: pair[0].sum())
        if not energy.any():
            raise InputError(f"{self.location}: its samples are all zero")
        counters = np.unique(self._counters(numbers))
        return _Centre(int(energy.sum(1).argmax()), int(counters[energy.sum(0).argmax()])), int(np.ptp(counters)) + 1

    def _checked_centre(self, slices: list[np.ndarray], line: int) -> _Centre:
        """Take the header's centre unless the data contradict it, as converters' centres often do."""
        (peak, span), heads = self._peak(slices), self._measurement.heads[slices[0]]
        head = heads[self._measurement.flagged(Flag.REVERSE)[slices[0]].argmin()]
        length = self._length(slices[0])
        sample = int(head["center_sample"]) - int(head["discard_pre"]) if head["center_sample"] else length // 2
        found = []
        for name, stated, actual, size in (("sample", sample, peak.sample, length), ("line", line, peak.line, span)):
            is_wrong = abs(stated - actual) > max(4, CENTRE_TOLERANCE * size)
            found.append(actual if is_wrong else stated)
            if is_wrong:
                self.doubts.append(
                    f"k-space peaks at {name} {actual}, which was taken for the header's centre {stated}"
                )
        return _Centre(*found)

    def _require_size(self) -> None:
        sides = self.readout.kept, self.phase.size
        if min(*sides, self.phase.kept) < MIN_MATRIX or max(sides) > MAX_VOXELS_PER_SIDE:
            raise InputError(
                f"{self.location}: slices of {sides[0]} x {sides[1]} voxels, "
                f"and the limits are {MIN_MATRIX} to {MAX_VOXELS_PER_SIDE} a side"
            )
        if self.readout.size > MAX_MATRIX:
            raise InputError(
                f"{self.location}: readouts of {self.readout.size} samples, past the limit of {MAX_MATRIX}"
            )

    def _require_lines(self) -> None:
        counts = [len(self.lines(index)) for index in range(len(self))]
        if min(counts) < 0.9 * max(counts) - 1:
            raise InputError(
                f"{self.location}: its slices have from {min(counts)} to {max(counts)} lines; the scan was cut short"
            )
        fewest = min(len(self.calibration_lines(index)) for index in range(len(self)))
        if self.coils > 1 and fewest < MIN_CALIBRATION_LINES:
            raise InputError(
                f"{self.location}: calibration is missing: coil maps need {MIN_CALIBRATION_LINES} consecutive central "
                f"lines, in the scan or in a reference scan within its file, and it has {fewest}"
            )

    def _undo_half_shift(self) -> None:
        """Some converters leave signs that alternate from one sample or line to the next."""
        level = self._levels[len(self) // 2]
        whole = self._transformed(self._sorted.image[level], self._centre, slice(None))
        along_readout = _is_shifted(np.square(np.abs(whole.values)).sum((0, 2)))
        self._alternates = (along_readout, False)
        central = self.read(len(self) // 2).calibration
        along_phase = len(central.frequencies) >= MIN_CALIBRATION_LINES and _is_shifted(
            np.square(central.root_sum_of_squares(self.phase.size)).sum(0)
        )
        self._alternates = (along_readout, along_phase)
        for name, is_shifted in zip(("the readout", "phase encoding"), self._alternates, strict=True):
            if is_shifted:
                self.doubts.append(f"the object lay half a field of view off along {name}, and was moved to the middle")

    def _transformed(self, numbers: np.ndarray, centre: _Centre, window: slice) -> Lines:
        """Transform along the readout. The samples that an asymmetric echo lacks stay zero."""
        values, size, lines = self._averaged(numbers), self.readout.size, self._frequencies(numbers, centre)
        places = np.arange(values.shape[1]) - centre.sample + size // 2
        fits = (places >= 0) & (places < size)
        kspace = np.zeros((len(lines), self.coils, size), np.complex64)
        kspace[..., places[fits]] = values.transpose(2, 0, 1)[..., fits]
        if self._alternates[0]:
            kspace[..., 1::2] *= -1
        if self._alternates[1]:
            kspace[lines % 2 == 1] *= -1
        profiles = to_image(kspace, (-1,))[..., window] * np.float32(size**0.5)
        return Lines(np.ascontiguousarray(profiles.transpose(1, 2, 0)), lines)

    def lines(self, index: int) -> np.ndarray:
        """Return the frequencies of a slice's image lines, which include any integrated calibration."""
        return self._frequencies(self._sorted.image[self._levels[index]], self._centre)

    def reference_lines(self, index: int) -> np.ndarray:
        """Return the frequencies that a separate calibration scan has of a slice."""
        return self._frequencies(self._sorted.reference.get(self._levels[index], np.arange(0)), self._reference_centre)

    def calibration_lines(self, index: int) -> np.ndarray:
        """Return the consecutive central frequencies from which a slice's coil maps are made."""
        run = central_run(self.reference_lines(index) if self._sorted.reference else self.lines(index))
        return run[np.abs(run + 0.5) < self.phase.size // 2]

    @property
    def is_full(self) -> bool:
        """Whether no line is skipped, apart from the outer ones that partial Fourier or a lower resolution saves."""
        lines = [self.lines(index) for index in range(len(self))]
        return all(len(central_run(each)) == len(each) > self.phase.size / 2 for each in lines)

    def read(self, index: int) -> RawSlice:
        level, window = self._levels[index], self.readout.window
        source = image = self._transformed(self._sorted.image[level], self._centre, window)
        if self._sorted.reference:
            source = self._transformed(self._sorted.reference[level], self._reference_centre, window)
        return RawSlice(image, source.only(self.calibration_lines(index)), self.phase.size)

    @cached_property
    def noise_covariance(self) -> np.ndarray | None:
        """The coils' noise covariance in one value of `read`, from the noise scans. Without usable ones it is None."""
        measurement, numbers = self._measurement, self._sorted.image[self._levels[0]]
        heads = measurement.heads
        scans = np.flatnonzero(measurement.flagged(Flag.NOISE) & (heads["active_channels"] == self.coils))
        if not len(scans):
            return None
        noise = np.concatenate(list(measurement.samples(scans[:MAX_NOISE_READOUTS])), 1).astype(complex)
        if noise.shape[1] < 4 * self.coils or not noise.any():
            return None
        dwell_times = heads["sample_time_us"][[scans[0], numbers[0]]]
        bandwidth = float(dwell_times[0] / dwell_times[1]) if (dwell_times > 0).all() else 1.0
        averages = np.unique(self._counters(numbers), return_counts=True)[1]
        factor = bandwidth * np.mean(1 / averages) * len(self._samples) / self.readout.size
        return np.asarray(noise @ noise.conj().T * (factor / noise.shape[1]))


@contextmanager
def open_scan(location: Location) -> Iterator[CartesianScan]:
    with open_mrd(location) as measurement:
        yield CartesianScan(measurement)
