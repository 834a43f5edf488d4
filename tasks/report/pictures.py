"""What the report shows of a subject. Nothing near the skin is drawn, so that no face can be."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import ndimage

from models.kspace import to_image
from models.moled.echoes import MAP_NAMES
from tasks.cohort.volumes import Volume, foreground
from tasks.preprocess.prepared import OpenExam
from tasks.report.drawing import Panel, sheet

MASK_MARGIN_MM = 4
SKIN_MM, SCALP_AND_SKULL_MM = 6, 12
"""Left out under the head's surface: beside a brain mask, and without one."""
MAP_TOPS_MS = {"t2": 200, "t2star": 120}


def _deeper_than(millimetres: float, head: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
    filled = ndimage.binary_fill_holes(ndimage.binary_closing(np.pad(head, 4), iterations=3))
    return ndimage.distance_transform_edt(filled, spacing)[4:-4, 4:-4] > millimetres


def exam_sheet(exam: OpenExam, results: Mapping[str, np.ndarray], truth: np.ndarray | None = None) -> bytes:
    """Two axial slices: the mask, the registration, and `results`, in the scan's units, with the last one's error."""

    def upright(voxels: np.ndarray) -> Volume:
        return exam.grid.holding(voxels).viewed_like(np.eye(4))

    mask, t1, fast = (upright(each).voxels for each in (exam.read("mask"), exam.levelled("t1"), exam.levelled("fast")))
    spacing, areas = upright(exam.grid.voxels).spacing[:2].tolist(), mask.sum((0, 1)).cumsum()
    figures = exam.attributes["figures"]
    has_brain_mask = figures["mask"] != "head"
    # Cutting along a user's mask is no proof that the skin is gone.
    skinless = figures["stripped"] or (exam.stripped and figures["mask"] != "own")
    volumes = {name: upright(each).voxels for name, each in {**results, "Truth": truth}.items() if each is not None}
    rows = []
    for level in np.searchsorted(areas, areas[-1] * np.array([0.5, 0.78])):
        brain, guide, low = mask[..., level], t1[..., level], fast[..., level]
        shown = ndimage.distance_transform_edt(~brain, spacing) < MASK_MARGIN_MM
        if not skinless:
            head = foreground(low + guide + 1e-9)
            shown &= _deeper_than(SKIN_MM if has_brain_mask else SCALP_AND_SKULL_MM, head, spacing)
        planes = {name: voxels[..., level] for name, voxels in volumes.items()}
        top = max((float(np.percentile(each[brain], 99.5)) for each in planes.values()), default=1.0)
        panels = [("Mask on T1w", guide, 1.2, brain), ("Dark T1w on fast T2w", low, 1.2, shown & brain & (guide < 0.5))]
        panels += [(name, plane, top, None) for name, plane in planes.items()]
        if truth is not None:
            panels.append(("Error x4", abs(planes[list(results)[-1]] - planes["Truth"]), top / 4, None))
        aspect = spacing[1] / spacing[0]
        box = next(iter(ndimage.find_objects(shown.astype(np.uint8))), np.s_[:, :])
        rows.append(
            [
                Panel(name, (plane * shown)[box], top, None, None if line is None else line[box], aspect)
                for name, plane, top, line in panels
            ]
        )
    return sheet(rows)


def moled_row(
    kspace: np.ndarray, maps: Mapping[str, np.ndarray], spacing: Sequence[float], echoes: np.ndarray | None = None
) -> list[Panel]:
    """One slice's first train, and its maps in seconds by '<map>' or '<map> <what it is>'."""
    image = np.abs(to_image(kspace[0]))
    shown = _deeper_than(SCALP_AND_SKULL_MM, foreground(ndimage.gaussian_filter(image, 2) + 1e-30), spacing)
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
