"""What the report shows of a subject. Nothing near the skin is drawn, so that no face can be."""

from collections.abc import Mapping

import numpy as np
from scipy import ndimage

from tasks.anatomy.prepared import PreparedExam
from tasks.cohort.volumes import Volume, foreground
from tasks.pictures.drawing import Panel, sheet
from tasks.pictures.skin import SCALP_AND_SKULL_MM, SKIN_MM, deeper_than

MASK_MARGIN_MM = 4


def exam_sheet(exam: PreparedExam, results: Mapping[str, np.ndarray], truth: np.ndarray | None = None) -> bytes:
    """Two axial slices: the mask, the registration, and `results`, in the scan's units, with the last one's error."""

    def upright(voxels: np.ndarray) -> Volume:
        return exam.grid.with_voxels(voxels).viewed_like(np.eye(4))

    mask, t1, fast = (upright(each).voxels for each in (exam.read("mask"), exam.levelled("t1"), exam.levelled("fast")))
    spacing, areas = upright(exam.grid.voxels).spacing[:2].tolist(), mask.sum((0, 1)).cumsum()
    figures = exam.figures
    has_brain_mask = figures.mask != "head"
    # Cutting along a user's mask is no proof that the skin is gone.
    skinless = figures.stripped or (exam.stripped and figures.mask != "own")
    volumes = {name: upright(each).voxels for name, each in {**results, "Truth": truth}.items() if each is not None}
    rows = []
    for level in np.searchsorted(areas, areas[-1] * np.array([0.5, 0.78])):
        brain, guide, low = mask[..., level], t1[..., level], fast[..., level]
        shown = ndimage.distance_transform_edt(~brain, spacing) < MASK_MARGIN_MM
        if not skinless:
            head = foreground(low + guide + 1e-9)
            shown &= deeper_than(SKIN_MM if has_brain_mask else SCALP_AND_SKULL_MM, head, spacing)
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
