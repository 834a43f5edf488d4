"""The card of a reconstruction bundle."""

from typing import Any

from pydantic import field_serializer

from tasks.anatomy.settings import PreprocessSettings
from tasks.methods.card import Card, TrainingHistory
from tasks.methods.recon.settings import Inputs


class ReconHistory(TrainingHistory):
    """Bundles get passed around, so they count and fingerprint their exams and never name them."""

    exams: int = 0
    validation_exams: int = 0
    scan_fingerprints: list[str] = []
    """The voxel fingerprints of every scan that trained the model or chose its weights."""
    subject_keys: list[str] = []
    """A digest of each of their subjects with its cohort's location, which also covers that subject's other sessions."""
    exam_keys: list[str] = []
    """In place of both, format 1 has a digest of each T2w's name and size."""


class ReconCard(Card):
    slices: int
    inputs: Inputs
    keeps_band: bool
    preprocess: PreprocessSettings
    training: ReconHistory = ReconHistory()

    @field_serializer("preprocess")
    def _without_preferences(self, preprocess: PreprocessSettings) -> dict[str, Any]:
        return preprocess.model_dump(mode="json", exclude={"prefer"})
