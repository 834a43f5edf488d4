"""Settings of the preprocessing."""

from typing import Annotated, Literal

from pydantic import Field

from tasks.settings import Settings, Several

VERSION = 5
"""Raise this when the prepared arrays or figures change, so that work areas prepare their exams again."""
Ratio = Annotated[float, Field(ge=2, le=16)]


class PreprocessSettings(Settings):
    recipe: Literal["default", "paper"] = "default"
    """'default' under-samples first and learns nothing from the full T2w. 'paper' under-samples last."""
    ratio: Ratio = 8.0
    """Full T2w scans are under-sampled to one line in this many."""
    box: bool = False
    """Keep a central box of k-space, as a 3D scan can, in place of central lines."""
    denoise: bool = True
    """Non-local means."""
    registration: bool = True
    """Register T1w rigidly to T2w. Without it, the files' own positions are trusted."""
    brain_extraction: bool = True
    """Without it, and without a mask of your own, the whole head is the mask."""
    bias_correction: bool = True
    """N4."""
    normalise: bool = True
    """Divide by the brain's 99th percentile, or in the paper's recipe by its maximum."""
    prefer: Several[str] = []
    """Entities, such as acq-mprage or run-2, that choose among several scans of one kind."""
