"""Single scans on disk, for the tests of how a pair is read and prepared."""

import nibabel as nib
import numpy as np

from infra.storage import locate
from tasks.cohort.scans import Scan

WINDOWS = {
    "none": np.ones_like,
    "Hamming": lambda u: 0.54 + 0.46 * np.cos(np.pi * u),
    "Fermi": lambda u: 1 / (1 + np.exp((abs(u) - 0.85) / 0.07)),
    "Gaussian": lambda u: np.exp(-2 * u**2),
}


def stored(folder, name, voxels, affine, **sidecar):
    """Write an image whose name is like `acq-fast_T2w`, and return it as a scan."""
    *entities, suffix = name.split("_")
    image, notes = locate(folder / f"{name}.nii"), locate(folder / f"{name}.json")
    image.write(nib.Nifti1Image(voxels, affine).to_bytes())
    notes.write_json(sidecar)
    return Scan(image, "", {"sub": "1"} | dict(each.split("-") for each in entities), suffix, {notes: notes.identity()})


def scanned(voxels, affine, lines, axis=1, window="none", size=None):
    """Return the magnitude of the central lines along an axis, on a grid of `size` voxels, with its affine."""
    spectrum = np.fft.fft(np.moveaxis(voxels, axis, -1), norm="forward")
    band, size = np.arange(lines) - lines // 2, size or voxels.shape[axis]
    kept = np.zeros((*spectrum.shape[:-1], size), complex)
    kept[..., band] = spectrum[..., band] * WINDOWS[window](band / (lines / 2))
    stretch = np.where(np.arange(4) == axis, voxels.shape[axis] / size, 1)
    return np.moveaxis(abs(np.fft.ifft(kept, norm="forward")), -1, axis).astype(np.float32), affine * stretch


def in_12_bits(voxels):
    return np.round(voxels * (3000 / voxels.max())).astype(np.int16)
