"""How a fast scan was sampled, as far as its sidecar and its spectrum show it."""

from typing import Any, Literal

from pydantic import BaseModel

RATIO_TOLERANCE = 1.25
"""A number of lines is whole and a full scan's is often assumed, so a ratio may be off by this factor."""

AxisSource = Literal["sidecar", "DICOM orientation", "spectrum", "voxel size", "assumed"]
MatrixSource = Literal["sidecar", "square pixels"]


class Acquisition(BaseModel):
    retrospective: bool
    """Whether the fast scan was made here, from a full one."""
    phase_axis: str
    """The axis of the file along which lines are missing: i, j or k."""
    phase_axis_source: AxisSource
    lines: int
    """The number of central lines of the fast scan."""
    full_lines: int
    """The number of lines that a full scan of this field of view acquires. An interpolated grid has more voxels."""
    full_lines_source: MatrixSource
    readout_share: float = 1.0
    """The share of the other axis that a central box keeps. Whole lines keep all of it."""
    interpolation: float = 1.0
    """How many voxels the scanner made of each sample along the readout."""
    stated_lines: int | None = None
    """The sidecar's AcquisitionMatrixPE."""
    measured_lines: int | None = None
    """The number of lines that the spectrum shows, if it has an edge."""
    window: str | None = None
    """The family of the k-space filter that was divided out, or "none". It is None where none can be estimated."""
    window_gains: list[float] = []
    """That filter at the centre of k-space and at each line outwards, as far as the lines could be restored."""

    @property
    def is_box(self) -> bool:
        return self.readout_share < 1

    @property
    def ratio(self) -> float:
        """How many times more of k-space a full scan acquires."""
        return self.full_lines / self.lines / self.readout_share

    def ratio_within(self, lowest: float, highest: float) -> bool:
        return lowest / RATIO_TOLERANCE <= self.ratio <= highest * RATIO_TOLERANCE

    def for_sidecar(self) -> dict[str, Any]:
        """Return the keys that describe the sampling in a result's sidecar."""
        sampling = {
            "Ratio": round(self.ratio, 2),
            "CentralBox": self.is_box,
            "PhaseEncodingAxisSource": self.phase_axis_source,
            "FullLines": self.full_lines,
            "FullLinesSource": self.full_lines_source,
            "Interpolation": round(self.interpolation, 2),
            "StatedLines": self.stated_lines,
            "MeasuredLines": self.measured_lines,
            "Filter": self.window,
            "FilterGains": self.window_gains or None,
        }
        return {
            "Retrospective": self.retrospective,
            "PhaseEncodingAxis": self.phase_axis,
            "AcquisitionMatrixPE": self.lines,
            "Sampling": {key: value for key, value in sampling.items() if value is not None},
        }
