"""Raw scans of real T2w images, from a fixed array of coils that the training's simulation never draws."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from infra.mrd import Flag, blank_heads, mrd_bytes
from infra.mrd_header import Encoding, Space, header_xml
from models.kspace import to_kspace
from models.raw.lines import CALIBRATION_LINES
from models.recon.sampling import central_frequencies
from tasks.cohort.volumes import Volume
from tasks.raw_scans.geometry import DIRECTIONS, LPS_TO_RAS

NOISE = 0.01
"""The standard deviation of each part of each coil's samples, over the head's 99th percentile."""
RUNG_RADIUS_MM = 160


def _rungs(x: np.ndarray, y: np.ndarray, coils: int) -> np.ndarray:
    """Return the fields of long loops between the rungs of a birdcage, with a root sum of squares of one."""
    wires = RUNG_RADIUS_MM * np.exp(2j * np.pi * np.arange(coils + 1) / coils)[:, None, None]
    offsets = x + 1j * y - wires
    fields = np.diff(offsets.conj() / (np.abs(offsets) ** 2 + 20**2), axis=0)
    return fields / np.linalg.norm(fields, axis=0)


def write_raw(path: Path, volume: Volume, lines: np.ndarray | None, coils: int = 12) -> None:
    """Scan [slice, readout, phase], whole or at these frequencies. A separate calibration shows only the outline."""
    rng, (_, samples, size), spacing = np.random.default_rng(0), volume.voxels.shape, volume.spacing
    images = volume.voxels / np.percentile(volume.voxels[volume.voxels > 0.02 * volume.voxels.max()], 99)
    x, y = (np.arange(samples)[:, None] - samples // 2) * spacing[1], (np.arange(size) - size // 2) * spacing[2]
    fields, phase = _rungs(x, y, coils), np.exp(1j * (x / 90 - y / 70 + x * y / 12000))
    affine = LPS_TO_RAS @ volume.affine

    def block(level: int, content: np.ndarray, frequencies: np.ndarray, flag: int) -> tuple[np.ndarray, np.ndarray]:
        kspace = to_kspace((fields * content).astype(np.complex64))[..., size // 2 + frequencies] / content.size**0.5
        heads = blank_heads(len(frequencies))
        heads["flags"], heads["center_sample"] = flag, samples // 2
        heads["idx"]["slice"], heads["idx"]["kspace_encode_step_1"] = level, size // 2 + frequencies
        heads["position"] = (affine @ [level, samples // 2, size // 2, 1])[:3]
        for name, axis in zip(DIRECTIONS, (1, 2, 0), strict=True):
            heads[name] = affine[:3, axis] / spacing[axis]
        return heads, (kspace + rng.normal(0, NOISE, (*kspace.shape, 2)) @ [1, 1j]).transpose(2, 0, 1)

    def blocks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        yield block(0, 0 * images[0], np.zeros(64, int), Flag.NOISE)
        for level, plane in enumerate(images):
            if lines is not None:
                outline = np.maximum.accumulate(plane > 0.05) & np.maximum.accumulate(plane[::-1] > 0.05)[::-1]
                yield block(level, outline, np.array(central_frequencies(CALIBRATION_LINES)), Flag.CALIBRATION)
            yield block(level, plane * phase, np.arange(size) - size // 2 if lines is None else lines, 0)

    space = Space((samples, size, 1), (samples * spacing[1], size * spacing[2], spacing[0]))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(mrd_bytes(header_xml(Encoding(space, space, centre_line=size // 2), {}), blocks()))
