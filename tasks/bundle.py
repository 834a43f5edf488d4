"""A trained model as it is stored: safetensors weights, and JSON that says what they are for."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from infra.errors import InputError
from infra.records import digest, require_format
from infra.storage import Location, locate
from infra.version import __version__
from models.networks.spec import NetworkSpec
from models.physics.protocol import Protocol
from tasks.anatomy.settings import PreprocessSettings
from tasks.settings import SHIPPED_BUNDLES

if TYPE_CHECKING:
    from models.mapping.network import Mapper
    from models.recon.network import Reconstructor

FORMAT = 1
CARD = "bundle.json"
WEIGHTS = "weights.safetensors"


def build_model(card: Mapping[str, Any]) -> "Reconstructor | Mapper":
    """The untrained network that a card describes."""
    from models.mapping.network import Mapper, MappingSpec
    from models.recon.network import ReconSpec, Reconstructor

    network = NetworkSpec(**card["network"] | {"widths": tuple(card["network"]["widths"])})
    if card["task"] == "recon":
        return Reconstructor(ReconSpec(network, card["slices"], card["inputs"], card["keeps_band"]))
    return Mapper(MappingSpec(network, Protocol.from_json(card["protocol"]), card["features"]))


@dataclass(frozen=True)
class Bundle:
    location: Location
    card: dict[str, Any]
    weights: bytes = field(repr=False)
    """They travel with it, so that workers need not see its location."""

    @property
    def task(self) -> str:
        return str(self.card["task"])

    @cached_property
    def key(self) -> str:
        """Of all that decides its results."""
        return digest(
            {name: value for name, value in self.card.items() if name not in ("training", "scores", "version")}
        )

    @cached_property
    def protocol(self) -> Protocol:
        return Protocol.from_json(self.card["protocol"])

    @property
    def preprocess(self) -> PreprocessSettings:
        return PreprocessSettings(**self.card["preprocess"])

    def load(self) -> Any:
        """The model, ready for inference."""
        from safetensors.torch import load

        from models.engine import tuned

        model: Any = build_model(self.card)
        model.load_state_dict(load(self.weights))
        return tuned(model)


def open_bundle(source: str) -> Bundle:
    place = locate(SHIPPED_BUNDLES.get(source, source))
    for location in (place, place / "model"):
        if (location / CARD).identity():
            card = (location / CARD).read_json()
            require_format(card.get("format") if isinstance(card, dict) else None, FORMAT, location / CARD)
            weights = (location / WEIGHTS).read()
            if hashlib.sha256(weights).hexdigest() != card.get("weights_sha256"):
                raise InputError(f"{location / WEIGHTS} is damaged, or is not the file that {CARD} describes")
            return Bundle(location, card, weights)
    raise InputError(
        f"{source} is not a bundle: no {CARD}; give a training run's OUT/model, or {', '.join(SHIPPED_BUNDLES)}"
    )


def write_bundle(location: Location, card: Mapping[str, Any], weights: bytes) -> None:
    (location / WEIGHTS).write(weights)
    stamp = {"format": FORMAT, "version": __version__, "weights_sha256": hashlib.sha256(weights).hexdigest()}
    (location / CARD).write_json({**stamp, **card})
