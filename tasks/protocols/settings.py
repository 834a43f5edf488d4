"""Settings of `quickmri protocol`."""

from typing import Annotated

from pydantic import Field

from tasks.settings import Settings


class ScannerSettings(Settings):
    """The scanner and the stack of slices that a Pulseq file is written for."""

    max_gradient_mt_m: Annotated[float, Field(ge=1, le=1000)] = 80
    """The largest gradient on each axis, in mT/m."""
    max_slew_t_m_s: Annotated[float, Field(ge=1, le=5000)] = 200
    """The largest slew rate on each axis, in T/m/s."""
    field_t: Annotated[float, Field(ge=1, le=12)] = 2.89
    """The field strength in tesla, which sets the frequency of the fat saturation."""
    slices: Annotated[int, Field(ge=1, le=100)] = 25
    """The number of slices. They are played in interleaved order."""
    slice_gap: Annotated[float, Field(ge=0, le=10)] = 0.25
    """The gap between slices, as a share of their thickness."""
    repetition_s: Annotated[float, Field(gt=0, le=100)] = 6
    """The time from a slice's calibration shot to its imaging shot."""


class RegionSettings(Settings):
    """The uniform region that `--compare` gives the precision for."""

    region_mm: Annotated[float, Field(ge=1, le=200)] = 10
    """The side of the square region."""
    noise: Annotated[float, Field(gt=0, le=0.5)] = 0.01
    """The standard deviation of the noise over M0, in a 12 mm3 voxel sampled for 40 ms."""
