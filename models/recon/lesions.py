"""How much of each lesion's contrast an image keeps. An average over all lesions would hide one that vanished."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from scipy import ndimage

SURROUND_MM = 3.0
"""A lesion is compared with the tissue within this distance of it, in the slices that it lies in."""
LEAST_VISIBLE_CONTRAST = 0.05
"""A lesion that differs from its surround by less than this share, in the full scan, has no contrast to keep."""


class Lesion(NamedTuple):
    volume_mm3: float
    centre: tuple[float, ...]
    """The indices of its centre of mass."""
    contrast: float
    """Its mean in the full scan over the median of its surround, less one."""
    kept: dict[str, float]
    """The share of that contrast in each image. It is empty for a lesion that the full scan does not show."""


def measure_lesions(
    images: Mapping[str, np.ndarray], truth: np.ndarray, lesions: np.ndarray, brain: np.ndarray, spacing_mm: np.ndarray
) -> Iterator[Lesion]:
    """Measure each connected part of a mask of lesions. Arrays have the shape (slices, readout, phase)."""
    labels, _ = ndimage.label(lesions, np.ones((3, 3, 3)))
    margins = [0, *np.ceil(SURROUND_MM / spacing_mm[1:]).astype(int)]
    for label, bounds in enumerate(ndimage.find_objects(labels), 1):
        box = tuple(slice(max(0, b.start - margin), b.stop + margin) for b, margin in zip(bounds, margins, strict=True))
        inside = labels[box] == label
        distances = ndimage.distance_transform_edt(~inside, [2 * SURROUND_MM, *spacing_mm[1:]])
        surround = (distances <= max(SURROUND_MM, *spacing_mm[1:])) & ~lesions[box] & brain[box]
        contrast, kept = 0.0, {}
        if surround.any() and (background := float(np.median(truth[box][surround]))) > 0:
            difference = float(truth[box][inside].mean()) - background
            contrast = difference / background
            if abs(contrast) >= LEAST_VISIBLE_CONTRAST:
                for name, image in images.items():
                    kept[name] = float(image[box][inside].mean() - np.median(image[box][surround])) / difference
        centre = np.argwhere(inside).mean(0) + [each.start for each in box]
        yield Lesion(float(inside.sum() * spacing_mm.prod()), tuple(centre.tolist()), contrast, kept)
