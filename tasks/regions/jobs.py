"""What the measurement of one scan is given, and how it is judged."""

from dataclasses import dataclass
from typing import Annotated

from infra.storage import Location
from tasks.quality import Figures, Limit

REGIONS = "desc-regions_dseg"


@dataclass(frozen=True)
class LabelFiles:
    image: Location
    table: Location | None
    """The names of the labels, in the columns `index` and `name`."""


@dataclass(frozen=True)
class RegionJob:
    results: dict[str, Location]
    """The files that `infer` wrote of the scan, by their endings, such as `desc-recon_T2map.json`."""
    suffixes: list[str]
    """Those of the maps, starting with a relaxation time."""
    maps_state: str
    """A digest of the maps' contents."""
    t1: Location | None
    own: LabelFiles | None
    atlas: LabelFiles | None
    template: Location | None
    atlas_state: str


class RegionFigures(Figures):
    """The alignment of regions to a map."""

    map_agreement: Annotated[
        float | None,
        Limit(
            "the T1w matches the map poorly, so the regions may be misplaced",
            sound=0.7,
            doubt=0.3,
            failure=0.15,
            advice="the two must be of one head, in the same scanner coordinates to about 10 mm",
        ),
    ] = None
    """The share of the map's variance in the brain that the aligned T1w explains."""
    map_motion_mm: Annotated[float | None, Limit("the head moved far between the T1w and the map", 0, 12)] = None
    """The mean distance by which the map's brain was moved to meet the T1w."""
    map_distortion_mm: Annotated[float | None, Limit("the map is strongly distorted", 0, 10)] = None
    """The fitted shift along phase encoding that 5% of the brain exceed."""
    template_agreement: Annotated[
        float | None,
        Limit("the T1w matches the template poorly", 0.8, 0.55, 0.35, "is the template a T1w of a brain?"),
    ] = None
    """The mean local correlation of the T1w and the registered template."""
    labels_outside_brain: Annotated[
        float | None,
        Limit("much of the atlas lies outside the brain", 0, 0.5, 0.9, "give its own template as --atlas-template"),
    ] = None
    """The share of the atlas's labelled voxels that fall outside the T1w's brain mask."""
