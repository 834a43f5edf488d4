"""The reconstruction of one prepared exam. Inference, evaluation and validation all use it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import numpy as np

from tasks.anatomy.prepared import PreparedExam
from tasks.quality import Figures, Limit

if TYPE_CHECKING:
    from models.recon.volumes import ReconModel

LEAST_T1_BENEFIT_DB = 0.1


class ReconFigures(Figures):
    """A reconstructed T2w."""

    t1_benefit_db: Annotated[
        float | None,
        Limit(
            "the T1w does not help this reconstruction, so the result relies on it less and is more blurred; "
            "look for motion, a poor registration or a T1w of another contrast",
            sound=2.0,
            doubt=LEAST_T1_BENEFIT_DB,
        ),
    ] = None
    """The T1w raised the PSNR by this much in the self-test along the readout."""
    t1_share: float | None = None
    """The share of the result that was made with the T1w. The rest was made without it."""
    relative_uncertainty: float | None = None
    """The median half-width of the 90% interval in the brain, over the median brightness there."""


@dataclass(frozen=True)
class Reconstruction:
    """Images on the exam's grid, in the units and with the shading of its scan."""

    image: np.ndarray
    half_width: np.ndarray | None
    """Half the width of the 90% interval, if the model estimates it."""
    zero_filled: np.ndarray
    figures: ReconFigures


def reconstruct_exam(model: "ReconModel", exam: PreparedExam, keeps_band: bool) -> Reconstruction:
    """Reconstruct an exam. With `keeps_band`, the measured lines are put back last, in the scan's own shading."""
    from models.recon.cascade import Cascade  # These load torch, which listing and planning must not wait for.
    from models.recon.self_test import readout_self_test
    from models.recon.volumes import keep_measured_band, reconstruct
    from tasks.anatomy.acquired_grid import on_acquired_grid, resized

    t1, fast, brain, sampling = on_acquired_grid(exam)
    image, half_width = reconstruct(model, t1, fast, sampling)
    figures = {}
    if isinstance(model, Cascade) and t1.any() and not sampling.is_box:
        test = readout_self_test(model, t1, fast, brain, sampling)
        share = 1.0 if test.benefit_db >= LEAST_T1_BENEFIT_DB else min(test.best_share, 0.5)
        figures = {"t1_benefit_db": test.benefit_db, "t1_share": share}
        if share < 1:
            unguided, half_width = reconstruct(model, np.zeros_like(t1), fast, sampling)
            image = share * image + (1 - share) * unguided
    gain = exam.read("gain") * exam.level("fast")
    if half_width is not None:
        figures["relative_uncertainty"] = float(np.median(half_width[brain][::7]) / (np.median(fast[brain][::7]) or 1))
        half_width = resized(half_width, gain.shape) * gain
    image, fast = resized(image, gain.shape) * gain, exam.levelled("fast") * gain
    if keeps_band:
        keep_measured_band(model, image, fast, exam.sampling)
    return Reconstruction(np.maximum(image, 0, out=image), half_width, fast, ReconFigures.model_validate(figures))
