"""One series as NIfTI images, through dcm2niix. Nothing of what it writes is passed on unread.

Its sidecars and headers hold free text, times of day and serial numbers even when it is asked to anonymise them, and
what it prints holds file names. So the header is made anew, and only listed keys of the sidecar are kept.
"""

import json
import math
import re
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import dcm2niix
import nibabel as nib
import numpy as np

from infra.dicom.headers import Contrast
from infra.dicom.series import READERS, Series
from infra.errors import InputError
from infra.nifti import Geometry, make_image, read_header
from infra.storage import Location, locate

MAX_SECONDS = 600
_OPTIONS = "-g i -b y -ba y -z n -f image -i n -l o -m 2 -p y -x n -w 2"
"""`-g i` ignores the user's file of defaults, and `-p y` asks for Philips' precise values."""
_KEPT = """
    Modality Manufacturer ManufacturersModelName MagneticFieldStrength MRAcquisitionType ScanningSequence
    SequenceVariant EchoTime RepetitionTime InversionTime FlipAngle EchoTrainLength SliceThickness SpacingBetweenSlices
    PixelBandwidth PartialFourier PercentSampling PercentPhaseFOV AcquisitionMatrixPE ReconMatrixPE
    ParallelReductionFactorInPlane PhaseEncodingDirection PhaseEncodingAxis InPlanePhaseEncodingDirectionDICOM
    ImageOrientationPatientDICOM EffectiveEchoSpacing TotalReadoutTime NonlinearGradientCorrection ConversionSoftware
    ConversionSoftwareVersion
"""
_TROUBLE = re.compile(r"(?i)interslice distance|missing images|duplicate|slice positions repeated|gantry tilt")
_PART_MARKS = {"PHASE": "phase", "REAL": "real", "IMAGINARY": "imag"}
_PHASE_RANGES = [
    *((-half, half) for half in (math.pi, 180, 1000 * math.pi, 2048, 4096, 32768)),
    *((0, turn) for turn in (2 * math.pi, 360, 4096, 65536)),
]
"""The values that makers store for one turn: radians, degrees, milliradians, and 12, 13 or 16 bits."""


@dataclass(frozen=True)
class Converted:
    """One part of one echo. A fourth axis counts repetitions."""

    stored: np.ndarray
    scaling: tuple[float, float]
    """The slope and the intercept that turn stored numbers into values."""
    geometry: Geometry
    slice_axis: int | None
    metadata: dict[str, Any]

    @property
    def values(self) -> np.ndarray:
        return (self.stored * self.scaling[0] + self.scaling[1]).astype(np.float32)

    def image(self) -> nib.Nifti1Image:
        """Return dcm2niix's own voxels and geometry under a fresh header."""
        image = make_image(self.stored, self.geometry)
        image.header.set_slope_inter(*self.scaling)
        image.header.set_dim_info(slice=self.slice_axis)
        return image

    def radians(self) -> np.ndarray:
        """Convert a phase image by the nominal range of its maker. Noise reaches both ends of that range."""
        values = self.values
        for low, high in _PHASE_RANGES:
            if max(abs(values.min() - low), abs(values.max() - high)) < 0.02 * (high - low):
                turns = (values - low) / np.float32(high - low)
                # Unsigned bits hold a phase that was shifted up by half a turn.
                return np.float32(2 * np.pi) * (turns - 0.5 if low or high > 360 else turns - turns.round())
        raise InputError(
            f"its phase runs from {values.min():g} to {values.max():g}, which is no known range of one turn"
        )


def stacked(echoes: Sequence[np.ndarray]) -> np.ndarray:
    """Put several echoes along a fourth axis. A single one stays as it is."""
    return np.stack(echoes, axis=3) if len(echoes) > 1 else echoes[0]


def _read_output(path: Path) -> tuple[str, Converted]:
    header, voxels = read_header(locate(path)), nib.load(path, mmap=False).dataobj
    sidecar = json.loads(path.with_suffix(".json").read_bytes().decode(errors="replace"), strict=False)
    part = next((part for mark, part in _PART_MARKS.items() if mark in sidecar.get("ImageType", ())), "mag")
    metadata = {key: sidecar[key] for key in _KEPT.split() if key in sidecar}
    stored, scaling = voxels.get_unscaled().reshape(header.shape), (float(voxels.slope), float(voxels.inter))
    return part, Converted(stored, scaling, header.geometry, header.slice_axis, metadata)


def _run(files: Sequence[Location]) -> list[tuple[str, Converted]]:
    """Convert some files in a folder of their own, so that nothing else can be merged with them."""
    with tempfile.TemporaryDirectory(prefix="qmri") as name, ThreadPoolExecutor(READERS) as pool:
        folder = Path(name)
        list(pool.map(lambda number: (folder / f"{number}.dcm").write_bytes(files[number].read()), range(len(files))))
        command = [dcm2niix.bin, *_OPTIONS.split(), "-o", name, name]
        try:
            ended = subprocess.run(command, capture_output=True, timeout=MAX_SECONDS, check=False)
        except subprocess.TimeoutExpired:
            raise InputError(f"dcm2niix did not convert it within {MAX_SECONDS} s") from None
        if ended.returncode:
            raise InputError(f"dcm2niix cannot convert it (exit code {ended.returncode}); a file may be damaged")
        if trouble := _TROUBLE.search((ended.stdout + ended.stderr).decode(errors="replace")):
            raise InputError(f'dcm2niix cannot make one even volume of it: it warns of "{trouble[0].lower()}"')
        return [_read_output(path) for path in sorted(folder.glob("*.nii"))]


def convert(series: Series, wanted: Sequence[Contrast]) -> list[Converted]:
    """Convert some parts and echoes of a series, and make sure that each holds all of its frames."""
    series.require_whole()
    run, converted = cache(_run), []
    for contrast in wanted:
        frames = series.volumes[contrast]
        outputs = run(tuple(dict.fromkeys(frame.file for frame in frames)))
        found = [
            each
            for part, each in outputs
            if len(outputs) == 1
            or (part == contrast.part and abs(1000 * each.metadata.get("EchoTime", 0) - contrast.echo_ms) < 0.01)
        ]
        voxels = len(frames) * math.prod(frames[0].shape)
        if len(found) != 1 or not (series.is_mosaic or found[0].stored.size == voxels):
            raise InputError(f"dcm2niix does not make one volume of its {len(frames)} images")
        converted.append(found[0])
    return converted


def polar_parts(series: Series) -> tuple[list[Converted], list[np.ndarray]]:
    """Return the magnitude and the phase in radians of each echo of a series that has real and imaginary parts."""
    parts = [convert(series, series.echoes(part)) for part in ("real", "imag")]
    signals = [(real, real.values + 1j * imaginary.values) for real, imaginary in zip(*parts, strict=False)]
    magnitudes = [replace(real, stored=np.abs(signal), scaling=(1.0, 0.0)) for real, signal in signals]
    return magnitudes, [np.angle(signal) for _, signal in signals]
