"""BART's `ecalib` and `pics` on one slice, through Debian's `bart`."""

import resource
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from models.kspace import to_kspace
from models.raw.slices import Lines, RawSlice

SETTINGS = (
    *(f"-R W:3:0:{weight} -i 100" for weight in (0.001, 0.003, 0.01)),
    *(f"-R T:3:0:{weight} -i 100" for weight in (0.002, 0.006, 0.02)),
)
"""Wavelet and total-variation penalties. The benchmark reports whichever does best against the truth."""


def _write(stem: Path, lines: Lines, size: int) -> None:
    kspace = np.zeros((*lines.values.shape[:2], size), np.complex64)
    kspace[..., size // 2 + lines.frequencies] = to_kspace(lines.values, (1,))
    stem.with_suffix(".hdr").write_text(f"# Dimensions\n{kspace.shape[1]} {size} 1 {len(kspace)}\n")
    stem.with_suffix(".cfl").write_bytes(kspace.swapaxes(1, 2).tobytes())


def _bart(folder: Path, command: str) -> float:
    """Run a command, and return its CPU seconds."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(["bart", *command.split()], cwd=folder, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def bart_images(raw: RawSlice, settings: Sequence[str] = SETTINGS) -> Iterator[tuple[str, np.ndarray, float]]:
    """Yield each setting with its magnitude image, and the CPU seconds of the calibration and that reconstruction."""
    with TemporaryDirectory() as name:
        folder = Path(name)
        _write(folder / "kspace", raw.image, raw.size)
        _write(folder / "calibration", raw.calibration, raw.size)
        calibrating = _bart(folder, "ecalib -m 1 calibration maps")
        for setting in settings:
            seconds = _bart(folder, f"pics -S {setting} kspace maps image")
            image = np.fromfile(folder / "image.cfl", np.complex64).reshape(raw.size, -1).T
            yield setting, np.abs(image), calibrating + seconds
