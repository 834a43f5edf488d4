"""What the preprocessing measures of an exam, and the limits of sound scans."""

from typing import Annotated, Literal

from tasks.cohort.pairing import Pair
from tasks.quality import Figures, Limit

_NAMES = "check which file has which name; a T1w and a T2w may have been swapped"


def both_files(pair: Pair) -> str:
    """Name the T2w and the T1w, since either can be the cause of a failure."""
    return " with ".join(str(scan.location) for scan in (pair.t2, pair.t1) if scan)


class AnatomyFigures(Figures):
    """The preprocessing of a T1w and a T2w."""

    mask: Literal["own", "deepbet", "already stripped", "head"]
    """Where the mask comes from."""
    stripped: bool
    """Whether the T1w arrived without its skull."""
    corrections: list[str] | None = None
    """What the reader corrected in the images' values and headers."""
    T2w_to_T1w: list[list[float]] | None = None
    """The matrix from world points of the T2w to those of the T1w, in RAS millimetres."""
    registration_agreement: Annotated[
        float | None,
        Limit("the T1w and the T2w match poorly after registration", 0.7, 0.3, 0.15, "are they of one head?"),
    ] = None
    """The share of the fast scan's fine detail that the aligned T1w explains."""
    mirror_advantage: Annotated[
        float | None,
        Limit(
            "the T1w matches the T2w better with left and right exchanged, so one of them is mirrored",
            sound=-0.3,
            doubt=0.03,
            failure=0.1,
            advice="convert both scans again, so that their headers give the true orientation",
        ),
    ] = None
    """How much the agreement rises when the T1w is mirrored."""
    registration_mm: Annotated[float | None, Limit("the T1w had to be moved far", 0, 40)] = None
    """The mean distance that the brain was moved."""
    full_agreement: Annotated[
        float | None,
        Limit(
            "the full T2w and the fast scan match poorly after registration", 0.9, 0.5, 0.25, "are they of one head?"
        ),
    ] = None
    """The share of the fast scan's fine detail that the aligned full T2w explains."""
    T1w_fluid_brightness: Annotated[
        float | None, Limit("fluid is bright in the scan that is named T1w, as in a T2w", -0.4, 0.05, 0.2, _NAMES)
    ] = None
    """The skewness of the brain's intensities in the T1w. Dark fluid makes it negative."""
    T2w_fluid_brightness: Annotated[
        float | None,
        Limit("fluid is dark in the scan that is named T2w, as in a T1w or a FLAIR", 0.4, -0.05, -0.2, _NAMES),
    ] = None
    """The skewness of the brain's intensities in the fast scan. Bright fluid makes it positive."""
    contrast_correlation: Annotated[
        float | None, Limit("the T1w and the T2w have the same weighting", -0.5, 0.45, 0.6, _NAMES)
    ] = None
    """The correlation of the two images within the brain."""
    T1w_cut_off: Annotated[
        float | None,
        Limit("the T1w lacks part of the brain that the T2w shows", 0, 0.1, 0.35, "give a T1w of the whole brain"),
    ] = None
    """The estimated share of the brain that the T1w lacks."""
    filter_misfit: Annotated[
        float | None, Limit("the fast scan's k-space filter has no known shape, so some of it may remain", 0.05, 0.25)
    ] = None
    """What the fitted window leaves unexplained of the spectrum, as a share of the gain at its centre."""
    brain_litres: Annotated[
        float | None, Limit("the brain mask is small", 1.4, 0.8), Limit("the brain mask is large", 1.4, 2.2)
    ] = None
    """The volume of the mask on the grid that it was made on."""
    mask_dice: Annotated[float | None, Limit("your mask differs from ours", 1, 0.88)] = None
    """The Dice overlap of your mask with deepbet's."""
    mask_outside_head: Annotated[float | None, Limit("the mask leaves the head", 0, 0.03)] = None
    """The share of your mask in which the T2w shows no head."""
    T1w_noise: Annotated[float | None, Limit("the T1w is noisy", 0, 0.15)] = None
    """The standard deviation of the noise, over the median signal."""
    T2w_noise: float | None = None
    T1w_bias_spread: float | None = None
    """The standard deviation of the bias field within the mask."""
    T2w_bias_spread: Annotated[float | None, Limit("the T2w is strongly shaded", 0, 0.35)] = None
    """The standard deviation of the T2w's bias field within the mask."""
    T1w_scale: float | None = None
    T2w_scale: float | None = None
