"""A trained model as it is stored: safetensors weights, and JSON that says what they are for."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from infra.errors import InputError
from infra.records import digest, require_format
from infra.storage import Location, locate
from infra.version import __version__
from models.moled.protocol import Protocol
from models.networks.spec import NetworkSpec
from tasks.preprocess.settings import PreprocessSettings

if TYPE_CHECKING:
    from models.mapping import Mapper
    from models.recon import Reconstructor

FORMAT = 1
CARD = "bundle.json"
WEIGHTS = "weights.safetensors"


def build_model(card: Mapping[str, Any]) -> "Reconstructor | Mapper":
    """The untrained network that a card describes."""
    from models.mapping import Mapper, MappingSpec
    from models.recon import ReconSpec, Reconstructor

    network = NetworkSpec(**card["network"] | {"widths": tuple(card["network"]["widths"])})
    if card["task"] == "recon":
        return Reconstructor(ReconSpec(network, card["slices"], card["inputs"], card["keeps_band"]))
    return Mapper(MappingSpec(network, Protocol.from_json(card["protocol"]), card["features"]))


@dataclass(frozen=True)
class Bundle:
    location: Location
    card: dict[str, Any]

    @property
    def task(self) -> str:
        return str(self.card["task"])

    @property
    def key(self) -> str:
        """Of all that decides its results."""
        return digest(
            {name: value for name, value in self.card.items() if name not in ("training", "scores", "version")}
        )

    @property
    def protocol(self) -> Protocol:
        return Protocol.from_json(self.card["protocol"])

    @property
    def preprocess(self) -> PreprocessSettings:
        return PreprocessSettings(**self.card["preprocess"])

    def read_weights(self) -> bytes:
        content = (self.location / WEIGHTS).read()
        if hashlib.sha256(content).hexdigest() != self.card["weights_sha256"]:
            raise InputError(f"{self.location / WEIGHTS} is damaged, or is not the file that {CARD} describes")
        return content

    def load(self) -> Any:
        """The model, ready for inference."""
        from safetensors.torch import load

        from models.engine import on_best_device

        model = build_model(self.card)
        model.load_state_dict(load(self.read_weights()))
        return on_best_device(model)


def open_bundle(place: str) -> Bundle:
    for location in (locate(place), locate(place) / "model"):
        if (location / CARD).identity():
            card = (location / CARD).read_json()
            require_format(card.get("format") if isinstance(card, dict) else None, FORMAT, location / CARD)
            bundle = Bundle(location, card)
            bundle.read_weights()
            return bundle
    raise InputError(f"{place} is not a bundle: it holds no {CARD}; give a training run's OUT/model")


def write_bundle(location: Location, card: Mapping[str, Any], weights: bytes) -> None:
    (location / WEIGHTS).write(weights)
    stamp = {"format": FORMAT, "version": __version__, "weights_sha256": hashlib.sha256(weights).hexdigest()}
    (location / CARD).write_json({**stamp, **card})
