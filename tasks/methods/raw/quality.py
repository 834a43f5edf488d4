"""What is measured of a reconstruction from raw k-space, and the limits of sound ones."""

from typing import Annotated

from models.raw.lines import TRAINED_RATIOS
from tasks.quality import Figures, Limit


class SamplingFigures(Figures):
    """The lines of a raw scan."""

    ratio: Annotated[
        float,
        Limit("the scan has fewer lines than the model was trained for", 8, TRAINED_RATIOS[1], 20, "acquire more"),
    ]
    """This is the matrix along phase encoding over the number of the image's lines."""
    gap_per_coil: Annotated[
        float,
        Limit(
            "the central lines lie too far apart for so few coils, so the image may fold over",
            sound=0.25,
            doubt=0.6,
            failure=1.0,
            advice="acquire neighbouring lines at the centre of k-space",
        ),
    ]
    """This is the number of lines skipped next to k = 0, plus a half, over the number of virtual coils."""


class ResultFigures(Figures):
    """The reconstruction of a raw scan."""

    unexplained_share: Annotated[
        float,
        Limit(
            "the result does not explain the measured lines; look for motion between the calibration and the scan, "
            "or for a head that is wider than the field of view",
            sound=0.01,
            doubt=0.06,
            failure=0.3,
        ),
    ]
    """This is the residual beyond the noise as a share of the measured signal, in the worst slice."""
    signal_to_noise: Annotated[float, Limit("the scan is noisier than any that the model was trained on", 60, 5)]
    """This is the brain's 99th percentile over the noise that a full scan would have."""
    relative_uncertainty: float
    """The median half-width of the 90% interval in the brain, over the median brightness there."""
