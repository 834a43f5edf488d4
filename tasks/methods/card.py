"""A bundle's card, `bundle.json`: what its weights are for, and how they were made."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from models.networks.spec import NetworkSpec


class TrainingHistory(BaseModel):
    """How a model was trained. Each method adds what it needs to recognise its training data."""

    model_config = ConfigDict(frozen=True, extra="allow")

    key: str = ""
    """A digest of the settings and the data."""
    settings: dict[str, Any] = {}
    started_from: str | None = None
    """The SHA-256 of the weights that were fine-tuned."""
    steps: int = 0
    kept_step: int = 0
    """The step whose weights the bundle holds."""
    workers: int = 1
    seconds: float = 0.0
    doubts: list[str] = []
    """Every result of the model repeats these."""


class Card(BaseModel):
    """The part of a card that all methods have."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    weights_sha256: str = ""
    task: str
    """The name of the method."""
    network: NetworkSpec
    normalisation: str = ""
    training: TrainingHistory = TrainingHistory()
    scores: dict[str, float] = {}
    """The scores on the validation data."""

    @property
    def training_in_words(self) -> str:
        """A sentence on how the weights came about."""
        history, weights = self.training, " ".join(["The weights", self.weights_sha256[:12]]).strip()
        how = f"fine-tuned from the weights {history.started_from[:12]}" if history.started_from else "trained"
        return f"{weights} were {how} for {history.steps} steps." if history.steps else ""

    @property
    def network_in_words(self) -> str:
        return f"a {self.network.kind} network" + f" (weights {self.weights_sha256[:12]})" * bool(self.weights_sha256)
