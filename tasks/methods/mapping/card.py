"""The card of a mapping bundle."""

from dataclasses import asdict
from typing import Annotated, Any, Literal

from pydantic import PlainSerializer, PlainValidator

from models.physics.protocol import Protocol
from tasks.methods.card import Card, TrainingHistory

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


class MappingCard(Card):
    features: Literal["echoes", "complex"]
    maps: list[str]
    geometry: Literal["distorted", "undistorted"]
    valid_range_s: tuple[float, float] = (0.015, 0.3)
    protocol: StoredProtocol
    training: MappingHistory = MappingHistory()
