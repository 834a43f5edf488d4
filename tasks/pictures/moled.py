"""The picture of a MOLED slice and its maps."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import ndimage

from models.kspace import to_image
from models.physics.echoes import MAP_NAMES
from tasks.cohort.volumes import foreground
from tasks.pictures.drawing import Panel
from tasks.pictures.skin import SCALP_AND_SKULL_MM, deeper_than

MAP_TOPS_MS = {"t2": 200, "t2star": 120}


def moled_row(
    kspace: np.ndarray, maps: Mapping[str, np.ndarray], spacing: Sequence[float], echoes: np.ndarray | None = None
) -> list[Panel]:
    """One slice's first train, and its maps in seconds by '<map>' or '<map> <what it is>'."""
    image = np.abs(to_image(kspace[0]))
    shown = deeper_than(SCALP_AND_SKULL_MM, foreground(ndimage.gaussian_filter(image, 2) + 1e-30), spacing)
    power, found = np.log1p(np.abs(kspace[0]) / max(np.median(np.abs(kspace[0])), 1e-30)), None
    if echoes is not None:
        x, y = np.ix_(*(np.arange(size) - size // 2 for size in image.shape))
        found = np.any([np.hypot(x - read, y - phase) < 7 for read, phase in echoes], 0)
    aspect = spacing[1] / spacing[0]
    panels = [
        Panel("k-space" + " and echoes found" * (found is not None), power, power.max(), outline=found),
        Panel("Scan", image * shown, np.percentile(image, 99.5), aspect=aspect),
    ]
    for label, seconds in maps.items():
        name, _, kind = label.partition(" ")
        top = MAP_TOPS_MS[name] / (2 if kind in ("uncertainty", "error") else 1)
        panels.append(Panel(f"{MAP_NAMES[name]} {kind}", 1e3 * seconds * shown, top, "ms", aspect=aspect))
    return panels
