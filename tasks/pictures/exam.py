"""What the report shows of a prepared exam. A picture ends under the skin, and not at the mask that it is to check."""

from collections.abc import Mapping

import numpy as np

from tasks.anatomy.prepared import PreparedExam
from tasks.cohort.volumes import foreground
from tasks.pictures.drawing import Panel, sheet
from tasks.pictures.skin import under_the_skin
from tasks.pictures.stack import Layer, fluid_outline, stack_picture

ERROR_GAIN = 4


def _shown(exam: PreparedExam, both: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Images that hold nothing but a brain are shown whole. A user's mask is no proof that the skin is gone."""
    is_brain = exam.figures.stripped or (exam.stripped and exam.figures.mask != "own")
    if is_brain and np.count_nonzero(foreground(both) & ~mask) < 0.15 * np.count_nonzero(mask):
        return (both > 0) & (mask | under_the_skin(exam.grid.with_voxels(both), 0, 0))
    return under_the_skin(exam.grid.with_voxels(both), 0)


def _layers(
    exam: PreparedExam, results: Mapping[str, np.ndarray], truth: np.ndarray | None, half_width: np.ndarray | None
) -> tuple[list[Layer], np.ndarray]:
    mask, t1, fast = exam.read("mask"), exam.levelled("t1"), exam.levelled("fast")
    images = dict(results) or {"Fast T2w": fast}
    last = list(images.values())[-1]
    top = float(np.percentile(last[mask][::7], 99.5)) if mask.any() else 1.0
    layers = [Layer("T1w", t1, 1.2, note="It was registered to the T2w, so nothing should jump as you blink.")] * bool(
        t1.any()
    )
    layers += [Layer(title, voxels, top) for title, voxels in images.items()]
    brighter = f", {ERROR_GAIN} times brighter than the images."
    if half_width is not None:
        layers.append(Layer("Uncertainty", half_width, top / ERROR_GAIN, note=f"Half the 90% interval{brighter}"))
    if truth is not None:
        layers.append(Layer("Full T2w", truth, top))
        layers.append(
            Layer("Error", abs(last - truth), top / ERROR_GAIN, note=f"The difference from the full T2w{brighter}")
        )
    layers.append(
        Layer("Brain mask", mask, style="outline", note="It should enclose all of the brain, and little else.")
    )
    if t1.any():
        layers.append(fluid_outline(t1, mask))
    return layers, _shown(exam, np.minimum(t1, 1) + np.minimum(fast, 1), mask)


def exam_sheet(
    exam: PreparedExam,
    results: Mapping[str, np.ndarray],
    truth: np.ndarray | None = None,
    half_width: np.ndarray | None = None,
) -> bytes:
    """Draw every slice of the T1w, of `results` in the scan's units, and of the last one's uncertainty and error."""
    oriented = exam.description.geometry.oriented
    return stack_picture(*_layers(exam, results, truth, half_width), exam.grid.affine, 0, oriented)


def exam_sample(exam: PreparedExam, results: Mapping[str, np.ndarray], truth: np.ndarray) -> bytes:
    """Draw two axial slices of the same images, as a plain picture."""
    layers, shown = _layers(exam, results, truth, None)
    upright = exam.grid.with_voxels(shown).viewed_like(np.eye(4))
    areas, aspect = upright.voxels.sum((0, 1)).cumsum(), upright.spacing[1] / upright.spacing[0]
    volumes = [
        (each, exam.grid.with_voxels(each.voxels).viewed_like(np.eye(4)).voxels)
        for each in layers
        if each.style == "grey"
    ]
    return sheet(
        [
            [
                Panel(each.title, voxels[..., level] * upright.voxels[..., level], each.top, aspect=aspect)
                for each, voxels in volumes
            ]
            for level in np.searchsorted(areas, areas[-1] * np.array([0.55, 0.8]))
        ]
    )
