"""The card of a reconstruction bundle."""

from typing import Any

from pydantic import field_serializer

from models.recon.ratios import ANY_RATIO
from tasks.anatomy.settings import PreprocessSettings
from tasks.methods.card import Card, TrainingHistory
from tasks.methods.recon.settings import Inputs


class ReconHistory(TrainingHistory):
    """Bundles get passed around, so they count and fingerprint their exams and never name them."""

    exams: int = 0
    validation_exams: int = 0
    label_maps: int = 0
    validation_label_maps: int = 0
    scan_fingerprints: list[str] = []
    """The voxel fingerprints of every scan that trained the model or chose its weights."""
    subject_keys: list[str] = []
    """A digest of each of their subjects with its cohort's location, which covers their other sessions too."""
    exam_keys: list[str] = []
    """In place of both, format 1 has a digest of each T2w's name and size."""


class ReconCard(Card):
    slices: int
    inputs: Inputs
    keeps_band: bool
    preprocess: PreprocessSettings
    training: ReconHistory = ReconHistory()

    @property
    def is_cascade(self) -> bool:
        """Whether the model takes any ratio and estimates its own uncertainty."""
        return self.network.kind == "cascade"

    @property
    def ratios(self) -> tuple[float, float]:
        """The least and the greatest ratio that the model was trained for."""
        return ANY_RATIO if self.is_cascade else (self.preprocess.ratio, self.preprocess.ratio)

    @property
    def sampling_in_words(self) -> str:
        shares = " to ".join(dict.fromkeys(f"1/{ratio:g}" for ratio in self.ratios))
        return f"{shares} of k-space as {'a central box' if self.preprocess.box else 'central lines'}"

    @field_serializer("preprocess")
    def _without_preferences(self, preprocess: PreprocessSettings) -> dict[str, Any]:
        return preprocess.model_dump(mode="json", exclude={"prefer"})
