"""A raw scan on its way to an image: the first, unguided pass over its slices, and the T1w that is placed by it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from nibabel import Nifti1Image
from nibabel.affines import from_matvec

from infra.environment import keep_freed_memory
from infra.errors import InputError, reason
from infra.nifti import Geometry, make_image
from infra.storage.memory import MemoryFile
from models.raw.coils import VirtualCoils, noise_variance, virtual_coils, whitening
from models.raw.lines import CALIBRATION_LINES, pattern_lines
from models.raw.reconstruction import SliceProblem
from models.raw.slices import RawSlice
from models.recon.sampling import central_frequencies
from tasks.anatomy.prepared import ExamDescription, PreparedExam
from tasks.anatomy.requests import Preparation
from tasks.anatomy.settings import PreprocessSettings
from tasks.cohort.scans import Scan
from tasks.cohort.sidecars import require_t2_weighting
from tasks.cohort.volumes import Volume
from tasks.methods.raw.jobs import RawJob
from tasks.raw_scans.scan import CartesianScan, open_scan

REGISTRATION_RATIO = 5.0
"""The T1w is registered to at most this central part of the first result's k-space, which is free of aliasing."""


class RawExam:
    """Images are [slice, readout, phase] and keep any phase oversampling, until `image` cuts it off."""

    def __init__(self, scan: CartesianScan, job: RawJob, settings: PreprocessSettings) -> None:
        self.scan, self.job, self._settings = scan, job, settings
        self.doubts = list(scan.doubts)
        self._kept: np.ndarray | None = None
        if undersampling := job.undersampling:
            if not scan.is_full:
                raise InputError(f"{scan.location}: it skips lines, and only a full scan can be under-sampled")
            self._kept = pattern_lines(undersampling.pattern, scan.phase.size, undersampling.ratio)

    def lines(self, index: int) -> np.ndarray:
        """Return the frequencies that a slice is reconstructed from."""
        return self.scan.lines(index) if self._kept is None else np.intersect1d(self.scan.lines(index), self._kept)

    def read(self, index: int) -> RawSlice:
        raw = self.scan.read(index)
        if self._kept is None:
            return raw
        calibration = raw.calibration.only(np.array(central_frequencies(CALIBRATION_LINES)))
        return replace(raw, image=raw.image.only(self._kept), calibration=calibration)

    @cached_property
    def sampling(self) -> dict[str, float]:
        """The lines of the middle slice, and the ratio without and with those that only the calibration has."""
        scan, index = self.scan, len(self.scan) // 2
        lines, extra = self.lines(index), len(scan.reference_lines(index))
        if self._kept is not None and not extra and scan.coils > 1:
            central = np.intersect1d(central_frequencies(CALIBRATION_LINES), scan.lines(index))
            is_integrated = self.job.undersampling and self.job.undersampling.pattern == "integrated"
            extra = 0 if is_integrated else len(np.setdiff1d(central, lines))
        return {
            "lines": len(lines),
            "calibration_lines": extra,
            "ratio": round(scan.phase.size / len(lines), 2),
            "ratio_with_calibration": round(scan.phase.size / (len(lines) + extra), 2),
        }

    def root_sum_of_squares(self, whole: bool = False) -> np.ndarray:
        """Return the zero-filled image of the lines that are used, or with `whole` of all that the file has."""
        read = self.scan.read if whole else self.read
        return np.stack(
            [read(index).image.root_sum_of_squares(self.scan.phase.size) for index in range(len(self.scan))]
        )

    @property
    def needs_no_network(self) -> bool:
        """Whether all lines are there, up to the same frequency on both sides."""
        lines = self.lines(0)
        return self._kept is None and self.scan.is_full and abs(lines[0] + lines[-1]) <= 2

    @cached_property
    def noise_covariance(self) -> np.ndarray:
        """That of the noise scans. Without any, the noise is taken to be white and estimated from the lines."""
        if self.scan.noise_covariance is not None:
            return self.scan.noise_covariance
        return noise_variance(self.read(len(self.scan) // 2).image) * np.eye(self.scan.coils)

    @cached_property
    def _first_pass(self) -> tuple[list[VirtualCoils], np.ndarray, np.ndarray]:
        """Each slice's coils, and the first result in the units of the virtual coils and of the scanner's."""
        coils, images, whitener = [], [], whitening(self.noise_covariance)
        for index in range(len(self.scan)):
            coils.append(virtual_coils(raw := self.read(index), whitener))
            images.append(SliceProblem(raw.image, coils[-1], 1.0, torch.device("cpu")).first_images())
        white, shaded = np.stack(images, 1)
        if not shaded.any():
            raise InputError(f"{self.scan.location}: its calibration lines show nothing but noise")
        return coils, white, shaded

    @property
    def first_result(self) -> np.ndarray:
        """A few iterations of linear SENSE."""
        return self._first_pass[2]

    def coils(self, index: int) -> VirtualCoils:
        return self._first_pass[0][index]

    @cached_property
    def level(self) -> float:
        """The brain's 99th percentile, in standard deviations of the noise."""
        return max(1.0, float(np.percentile(self._first_pass[1][self.mask], 99)))

    def problem(self, index: int, device: torch.device) -> SliceProblem:
        return SliceProblem(self.read(index).image, self.coils(index), self.level, device)

    @cached_property
    def _affine(self) -> np.ndarray:
        """From [readout, phase, slice] with the oversampling to the world, which is nominal without orientation."""
        return np.array(self.scan.geometry.affine) @ from_matvec(np.eye(3), [0, -self.scan.phase.window.start, 0])

    def _prepare(self, first: np.ndarray, with_t1: bool) -> tuple[ExamDescription, dict[str, np.ndarray]]:
        """Hand the first result to the preprocessing, as if it were a full T2w."""
        pair, size = self.job.pair, self.scan.phase.size
        content = make_image(first.transpose(1, 2, 0), Geometry(self._affine.tolist())).to_bytes()
        stated = {"PhaseEncodingAxis": "j", "SliceEncodingDirection": "k", "AcquisitionMatrixPE": size}
        file = MemoryFile(pair.t2.location.url, content)
        t2 = Scan(file, file.identity(), {"sub": pair.t2.entities["sub"]}, "T2w", implied=stated)
        ratio = float(np.clip(size / (np.ptp(self.lines(len(first) // 2)) + 1), REGISTRATION_RATIO, 16))
        chosen = {"ratio": ratio, "box": False} | ({} if with_t1 else {"denoise": False})
        pair = replace(pair, t2=t2) if with_t1 else replace(pair, t2=t2, t1=None, mask=None)
        description, arrays = Preparation(pair, self._settings.model_copy(update=chosen)).carry_out()
        geometry = replace(description.geometry, oriented=self.scan.geometry.oriented)
        return description.model_copy(update={"geometry": geometry}), arrays

    @cached_property
    def prepared_arrays(self) -> tuple[ExamDescription, dict[str, np.ndarray]]:
        """The prepared exam. A T1w that cannot be placed is left out with a doubt, since the lines suffice alone."""
        first = self.root_sum_of_squares() if self.needs_no_network else self.first_result
        if self.job.pair.t1 and not self.scan.geometry.oriented:
            self.doubts.append("the T1w was not used, since the raw scan does not say how it lies in the patient")
        elif self.job.pair.t1:
            try:
                return self._prepare(first, with_t1=True)
            except InputError as error:
                self.doubts.append(f"the T1w was not used: {reason(error)}")
        return self._prepare(first, with_t1=False)

    @cached_property
    def prepared(self) -> PreparedExam:
        return PreparedExam.in_memory(*self.prepared_arrays)

    def _volume(self, voxels: np.ndarray) -> Volume:
        return Volume(voxels, self._affine[:, [2, 0, 1, 3]])

    def _from_prepared(self, voxels: np.ndarray) -> np.ndarray:
        return self.prepared.grid.with_voxels(voxels).arranged_like(self._volume(voxels).affine).voxels

    def to_prepared(self, voxels: np.ndarray) -> np.ndarray:
        """Return a view of an image in the arrangement of the prepared exam."""
        return self._volume(voxels).viewed_like(self.prepared.grid.affine).voxels

    @cached_property
    def mask(self) -> np.ndarray:
        """The brain, or without a T1w the head."""
        return self._from_prepared(self.prepared.read("mask"))

    @cached_property
    def t1(self) -> np.ndarray | None:
        """The registered T1w, with the brain near one."""
        t1 = self.prepared.levelled("t1")
        return self._from_prepared(t1) if t1.any() else None

    def image(self, voxels: np.ndarray) -> Nifti1Image:
        return make_image(voxels[..., self.scan.phase.window].transpose(1, 2, 0), self.scan.geometry)


@contextmanager
def open_exam(job: RawJob, settings: PreprocessSettings) -> Iterator[RawExam]:
    keep_freed_memory()
    with open_scan(job.pair.t2.location) as scan:
        require_t2_weighting(replace(job.pair.t2, implied={**job.pair.t2.implied, **scan.sequence}))
        yield RawExam(scan, job, settings)
