"""Pairs of a T1w and a T2w with a known motion between them, painted from a whole-head label map at 1 mm.

They are sampled with SciPy, so that they share no code with the registration that they test.
"""

from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from models.fields import random_field
from models.recon.painting import FIRST_LABEL_OUTSIDE_BRAIN, LABELS, TISSUES

NOISE = 0.03
"""The standard deviation of the noise, where white matter in the T1w and fluid in the T2w are one."""
SHADING = 0.15
"""The standard deviation of the logarithm of each scan's shading."""


@dataclass(frozen=True)
class PaintedPair:
    images: dict[str, nib.Nifti1Image]
    """The T1w, the T2w and the brain mask on the T1w's grid, by their BIDS endings."""
    t2_to_t1: np.ndarray
    points: np.ndarray
    """World points of the T2w that fill the brain."""

    def error_mm(self, found: np.ndarray) -> float:
        """Return the mean distance over the brain between a matrix from the T2w to the T1w and the true one."""
        offsets = apply_affine(found, self.points) - apply_affine(self.t2_to_t1, self.points)
        return float(np.linalg.norm(offsets, axis=1).mean())


def _direction(rng: np.random.Generator) -> np.ndarray:
    vector = rng.normal(size=3)
    return np.asarray(vector / np.linalg.norm(vector))


def _sliced(volume: np.ndarray, to_source: np.ndarray, thickness: int) -> np.ndarray:
    """Move a volume of 1 mm voxels, and average it over axial slices of a whole number of millimetres."""
    if not np.allclose(to_source, np.eye(4)):
        volume = ndimage.affine_transform(volume, to_source, order=1)
    count = volume.shape[2] // thickness
    return np.asarray(volume[..., : count * thickness].reshape(*volume.shape[:2], count, thickness).mean(axis=3))


def _grid(thickness: int) -> np.ndarray:
    return np.asarray(from_matvec(np.diag([1.0, 1, thickness]), (0, 0, (thickness - 1) / 2)))


def paint_pair(
    label_map: Path, seed: int, thicknesses: tuple[int, int], shift_mm: float, degrees: float
) -> PaintedPair:
    """Paint a pair with slices of these thicknesses. The head in the T1w is moved, in a random direction."""
    rng = np.random.default_rng(seed)
    labels = np.asarray(nib.as_closest_canonical(nib.load(label_map)).dataobj).astype(np.int16)
    labels = np.pad(labels[ndimage.find_objects((labels > 0).view(np.uint8))[0]], 6)
    brain = (labels > 0) & (labels < FIRST_LABEL_OUTSIDE_BRAIN)
    palettes, white = np.zeros((2, LABELS), np.float32), rng.uniform(0.2, 0.45)
    for tissue in TISSUES:
        brightness = rng.uniform(*tissue.t1), max(0.02, white + (1 - white) * rng.uniform(*tissue.t2))
        palettes[:, tissue.labels] = np.array(brightness)[:, None]
    points = np.argwhere(brain[::5, ::5, ::5]) * 5.0
    centre, turn = points.mean(axis=0), Rotation.from_rotvec(degrees * _direction(rng), degrees=True).as_matrix()
    # The rotation and a part of a voxel move the head within its grid. The header takes the rest, or it would leave.
    within = from_matvec(turn, centre - turn @ centre + min(shift_mm, 1.3) * _direction(rng))
    header = from_matvec(np.eye(3), max(0, shift_mm - 1.3) * _direction(rng))
    images = {}
    for name, palette, thickness in zip(("T1w", "T2w"), palettes, thicknesses, strict=True):
        to_source, place = (np.linalg.inv(within), header) if name == "T1w" else (np.eye(4), np.eye(4))
        voxels = _sliced(ndimage.gaussian_filter(palette[labels], 0.5), to_source, thickness)
        voxels *= np.exp(SHADING * random_field(rng, voxels.shape, 1.5))
        real, imaginary = NOISE / thickness**0.5 * rng.standard_normal((2, *voxels.shape), np.float32)
        images[name] = nib.Nifti1Image(np.hypot(voxels + real, imaginary), place @ _grid(thickness))
    mask = _sliced(brain.astype(np.float32), np.linalg.inv(within), thicknesses[0]) > 0.5
    images["desc-brain_mask"] = nib.Nifti1Image(mask.astype(np.uint8), images["T1w"].affine)
    return PaintedPair(images, header @ within, points)
