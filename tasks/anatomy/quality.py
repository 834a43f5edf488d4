"""What the preprocessing measures of an exam, and the limits of sound scans."""

from typing import Annotated, Literal

from tasks.quality import Figures, Limit


class AnatomyFigures(Figures):
    mask: Literal["own", "deepbet", "already stripped", "head"]
    """Where the mask comes from."""
    stripped: bool
    """Whether the T1w arrived without its skull."""
    T2w_to_T1w: list[list[float]] | None = None
    registration_agreement: Annotated[float | None, Limit("the T1w and the T2w match poorly", 0.25, 0.11)] = None
    registration_mm: Annotated[float | None, Limit("the T1w had to be moved far", 0, 40)] = None
    contrast_correlation: Annotated[float | None, Limit("the T1w has the contrast of a T2w", 0, 0.45)] = None
    brain_litres: Annotated[
        float | None, Limit("the brain mask is small", 1.4, 0.8), Limit("the brain mask is large", 1.4, 2.0)
    ] = None
    mask_dice: Annotated[float | None, Limit("your mask differs from ours", 1, 0.88)] = None
    mask_outside_head: Annotated[float | None, Limit("the mask leaves the head", 0, 0.03)] = None
    T1w_noise: Annotated[float | None, Limit("the T1w is noisy", 0, 0.15)] = None
    T2w_noise: float | None = None
    T1w_bias_spread: float | None = None
    T2w_bias_spread: Annotated[float | None, Limit("the T2w is strongly shaded", 0, 0.35)] = None
    T1w_scale: float | None = None
    T2w_scale: float | None = None
