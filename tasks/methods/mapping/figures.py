"""The quality figures of a mapped scan, and their limits."""

from typing import Annotated, Any

from tasks.quality import Figures, Limit


class ScanFigures(Figures):
    """What a MOLED scan shows before it is mapped."""

    outer_gain: Annotated[
        float | None,
        Limit(
            "the scan's k-space was filtered, which weakens its outer echoes",
            sound=1,
            doubt=0.8,
            failure=0.6,
            advice="export it again with the scanner's raw-data and image filters off",
        ),
    ]
    """This is the amplitude of the noise near the edge of k-space, over that near its centre."""


class MapFigures(Figures):
    """What the maps of a scan show."""

    misfit: Annotated[
        float | None,
        Limit(
            "the protocol and the maps do not explain the scan's echoes",
            sound=0.1,
            doubt=0.25,
            failure=0.4,
            advice="check that the protocol is the one that the scanner ran, and look for strong motion or metal",
        ),
    ]
    """This share of the main echoes is neither noise nor matched by echoes that are simulated from the maps."""
    misfit_by_slice: list[float | None]
    field_variation_hz: Annotated[
        float | None,
        Limit("its echoes show hardly any off-resonance, so it may be a spin-echo scan, such as se-moled", 3, 0.55),
    ]
    """This is the median distance of B0 from a plane, in the median slice of a single gradient-echo train."""
    distance_from_training: Annotated[float, Limit("the scan is unlike the training scans", sound=0, doubt=1.5)]
    """This is the Mahalanobis distance of the most unusual slice's k-space. Of training scans, 99% lie under one."""
    distance_from_training_by_slice: list[float]
    relative_uncertainty: Annotated[float, Limit("the map is uncertain", sound=0, doubt=0.4)]
    """This is the median of the intervals' half widths over the maps' values."""
    orientation: dict[str, Any]
    """How the stored images had to be turned to show the protocol's echoes."""
    echo_positions: list[list[float]]
    """Where each main echo was found, in (readout, phase) samples from the centre of k-space."""

    def for_sidecar(self) -> dict[str, Any]:
        """The distance also stands under `novelty`, which is the key that users' scripts read."""
        released = {"novelty": self.distance_from_training, "novelty_by_slice": self.distance_from_training_by_slice}
        return super().for_sidecar() | released
