"""The card of a mapping bundle."""

from dataclasses import asdict
from typing import Annotated, Any, Literal

from pydantic import PlainSerializer, PlainValidator

from models.physics.protocol import Protocol
from tasks.methods.card import Card, TrainingHistory
from tasks.synthesis.settings import Nonidealities, stored_settings

StoredProtocol = Annotated[
    Protocol,
    PlainValidator(lambda stored: stored if isinstance(stored, Protocol) else Protocol.from_json(stored)),
    PlainSerializer(asdict),
]


class MappingHistory(TrainingHistory):
    data: dict[str, Any] = {}
    """The size and the settings of the simulated set."""
    data_key: str = ""
    template_keys: list[str] = []
    """The keys of the anatomy templates that the model was trained on."""
    validation_keys: list[str] | None = None
    """The keys of the templates that chose its weights and set its interval. A card of format 1 lacks them."""

    @property
    def scanner(self) -> Nonidealities:
        """The imperfections of the scans that the model was trained on."""
        return stored_settings(self.data.get("settings", {})).nonidealities

    @property
    def seed(self) -> int:
        """The seed of the simulated set."""
        return stored_settings(self.data.get("settings", {})).seed


class MappingCard(Card):
    features: Literal["aligned", "echoes", "complex"]
    """What the network is shown of a scan."""
    finds_brain: bool = False
    """Whether the network marks the brain, outside of which its maps are then zero."""
    refinement_steps: int = 0
    """The steps with which its maps are fitted to each scan."""
    maps: list[str]
    geometry: Literal["distorted", "undistorted"]
    """Whether the maps keep the distortion that B0 causes in the scan."""
    valid_range_s: tuple[float, float] = (0.015, 0.3)
    """The relaxation times, in seconds, that the protocol's echoes can measure."""
    protocol: StoredProtocol
    training: MappingHistory = MappingHistory()
