"""What the report's methods paragraph says of the preprocessing. It goes by what an exam's figures show was done."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tasks.anatomy.prepared import PreparedExam

_MASKS = {
    "own": "Brain masks were the user's own.",
    "deepbet": "Brain masks came from deepbet.",
    "already stripped": "Scans that arrived without the skull kept their outline as the brain mask.",
    "head": "A threshold gave a mask of the head.",
}


def describe_preprocessing(exam: "PreparedExam") -> str:
    """Return a sentence for each step, so that the report can say once what many exams have in common."""
    figures, acquisition = exam.figures, exam.description.acquisition
    kept = f"the central {1 / acquisition.ratio:.0%} of k-space"
    steps = {
        f"Fully sampled T2w scans were under-sampled retrospectively, to {kept}.": acquisition.retrospective,
        f"Fast T2w scans were acquired with {kept}.": not acquisition.retrospective,
        "The scanner's k-space filter was divided out.": acquisition.window not in (None, "none"),
        "T1w scans were denoised by non-local means.": figures.T1w_noise is not None,
        "Fully sampled T2w scans were denoised by non-local means.": figures.T2w_noise is not None,
        "The T1w was registered rigidly to the T2w.": figures.registration_agreement is not None,
        _MASKS[figures.mask]: True,
        "Shading was corrected by the N4 method.": figures.T2w_bias_spread is not None,
        "Intensities were normalised within the mask.": figures.T2w_scale is not None,
    }
    return " ".join(sentence for sentence, was_done in steps.items() if was_done)
