"""The picture of a MOLED slice and its maps."""

from collections.abc import Mapping, Sequence

import numpy as np

from models.kspace import to_image
from models.physics.echoes import MAP_NAMES
from tasks.pictures.drawing import Panel
from tasks.pictures.skin import SCALP_AND_SKULL_MM, deeper_than, head_outline

MAP_TOPS_MS = {"t2": 200, "t2star": 120}


def moled_row(
    kspace: np.ndarray, maps: Mapping[str, np.ndarray], spacing: Sequence[float], echoes: np.ndarray | None = None
) -> list[Panel]:
    """Return the panels of one slice: its first train's k-space and image, and its maps.

    The maps are in seconds, under titles such as `t2` or `t2star error`. `echoes` are places of k-space to circle.
    """
    image = np.abs(to_image(kspace[0]))
    shown = deeper_than(SCALP_AND_SKULL_MM, head_outline(image), spacing)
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
