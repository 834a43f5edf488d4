"""A trained model as it is stored: safetensors weights, and a card that says what they are for."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from infra.environment import keep_freed_memory
from infra.errors import InputError
from infra.records import digest, require_format
from infra.storage import Location, json_bytes, locate
from infra.version import __version__
from tasks.methods.card import Card
from tasks.methods.registry import NAMES, method_named
from tasks.quality import Judgement
from tasks.settings import SHIPPED_BUNDLES, validated

if TYPE_CHECKING:
    from torch import nn

    from tasks.methods.method import Method

FORMAT = 2
CARD = "bundle.json"
WEIGHTS = "weights.safetensors"
CardT = TypeVar("CardT", bound=Card)
_NETWORK_IN_USE = threading.Lock()
"""An actor runs two scans at once, so that file I/O overlaps with inference. They take turns at the network."""


@dataclass(frozen=True)
class Bundle(Generic[CardT]):
    location: Location
    card: CardT
    key: str
    """A digest of all that decides its results."""
    weights: bytes = field(repr=False)
    """The weights are sent to the workers with the bundle, so that workers need not see its location."""

    @property
    def method(self) -> "Method[CardT, Any]":
        return method_named(self.card.task)

    @property
    def description(self) -> str:
        """What the report's methods paragraph says of the model."""
        return f"{self.method.describe(self.card)} {self.card.training_in_words}".strip()

    @property
    def label(self) -> str:
        """The name of this model in tables: its folder, and the start of its key."""
        folder = self.location.parent if self.location.name == "model" else self.location
        return f"{folder.name}@{self.key[:8]}"

    @property
    def judgement(self) -> Judgement:
        """The doubts of its training, which every result and score of the model repeats."""
        return Judgement(doubts=[f"its model has a doubt: {doubt}" for doubt in self.card.training.doubts])

    @property
    def provenance(self) -> dict[str, Any]:
        """What a result's sidecar says of its model."""
        network = self.card.model_dump(mode="json", include={"network"})["network"]
        return {"Model": {"Key": self.key, "WeightsSHA256": self.card.weights_sha256, "Network": network}}

    def load(self) -> "nn.Module":
        """Return the trained model on the CPU, in single precision."""
        from safetensors.torch import load

        model = self.method.build_model(self.card)
        model.load_state_dict(load(self.weights))
        return model

    @cached_property
    def _tuned(self) -> Any:
        from models.engine import tuned

        keep_freed_memory()
        return tuned(self.load())

    @contextmanager
    def model(self) -> Iterator[Any]:
        """Yield the model, tuned for inference on the best device. It is loaded on first use, and then kept."""
        with _NETWORK_IN_USE:
            yield self._tuned


def open_bundle(source: str) -> Bundle[Any]:
    """Open a shipped bundle by its name, or a stored one by its folder or by the OUT of its training."""
    place = locate(SHIPPED_BUNDLES.get(source, source))
    for location in (place, place / "model"):
        if (location / CARD).identity():
            return _read(location)
    raise InputError(
        f"{source} is not a bundle: no {CARD}; give a training run's OUT/model, or {', '.join(SHIPPED_BUNDLES)}"
    )


def _read(location: Location) -> Bundle[Any]:
    stored = (location / CARD).read_json()
    require_format(stored.get("format") if isinstance(stored, dict) else None, FORMAT, location / CARD)
    if stored.get("task") not in NAMES:
        raise InputError(f"{location / CARD} is for the method {stored.get('task')!r}, which this release lacks")
    card = validated(method_named(stored["task"]).card_type, stored, location / CARD)
    weights = (location / WEIGHTS).read()
    if hashlib.sha256(weights).hexdigest() != card.weights_sha256:
        raise InputError(f"{location / WEIGHTS} is damaged, or is not the file that {CARD} describes")
    key = digest({name: value for name, value in stored.items() if name not in ("training", "scores", "version")})
    return Bundle(location, card, key, weights)


def bundle_files(folder: str, card: Card, weights: bytes) -> dict[str, bytes]:
    """Return the files of a bundle in `folder`. The card comes last, since it marks the bundle as complete."""
    stored = card.model_dump(mode="json") | {"weights_sha256": hashlib.sha256(weights).hexdigest()}
    return {
        f"{folder}/{WEIGHTS}": weights,
        f"{folder}/{CARD}": json_bytes({"format": FORMAT, "version": __version__} | stored),
    }
