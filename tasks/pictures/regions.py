"""The picture of the regions that were measured in a map."""

import numpy as np

from tasks.cohort.volumes import Volume
from tasks.pictures.moled import time_layer
from tasks.pictures.skin import under_the_skin
from tasks.pictures.stack import Layer, fluid_outline, stack_picture


def regions_picture(suffix: str, seconds: Volume, labels: np.ndarray, t1: np.ndarray | None, oriented: bool) -> bytes:
    """Draw a relaxation map, the regions on it, and the brain of the T1w as it was aligned to the map."""
    times = time_layer(f"desc-recon_{suffix}", seconds.voxels)
    assert times
    grey = (times.voxels / times.top).clip(0, 1)[..., None]
    # Steps of the golden angle give neighbouring labels very different hues.
    hues = 0.55 + 0.45 * np.cos((2.4 * labels)[..., None] + np.array([0, 2.1, 4.2]))
    tinted = np.where(labels[..., None] > 0, 0.45 * grey + 0.55 * hues, grey)
    layers = [
        Layer("Regions", tinted, style="colour", note="Each colour is one region. Grey voxels were left out."),
        times,
    ]
    shown = under_the_skin(seconds.with_voxels(seconds.voxels > 0), 2)
    if t1 is not None:
        note = "Blink between this and the map: the ventricles and sulci should stay in place."
        layers += [Layer("Aligned T1w", t1, 1.2, note=note), fluid_outline(t1, t1 > 0.05)]
        shown |= t1 > 0.05  # A map may end at the brain's surface, which is then no skin.
    return stack_picture(layers, shown, seconds.affine, 2, oriented)
