"""Test scans for a mapping bundle: none that it was trained on, that chose its weights or that set its interval."""

from dataclasses import dataclass

import numpy as np

from infra.records import digest
from tasks.methods.mapping.card import MappingHistory
from tasks.simulated_set import SimulatedSet, Template

MAX_TEST_SAMPLES = 1000
NEW_HEADS, SAMPLES_OF_NEW_HEADS = 4, 100
FIRST_NEW_INDEX = 2**40
"""New heads and their samples are drawn from here on, which no stored set reaches."""


@dataclass(frozen=True)
class Labelled:
    """Simulated scans with their truth."""

    kspace: np.ndarray
    """The shape is (samples, trains, readout, phase)."""
    labels: dict[str, np.ndarray]
    """The maps `t2` and `t2star` in seconds, and the `brain` mask, each with shape (samples, readout, phase)."""


def read_labelled(data: SimulatedSet, indices: np.ndarray) -> Labelled:
    labels = {name: data.read(name, indices).astype(np.float32) for name in ("t2", "t2star")}
    return Labelled(data.read("kspace", indices), labels | {"brain": data.read("brain", indices)})


def _keys(template: Template) -> set[str]:
    return {template.key, template.format_1_key}


def _head_keys(history: MappingHistory) -> list[str]:
    """Return, in their order, the keys that the training set's built-in heads had if all its templates were heads."""
    return [digest(1, history.seed * 1000 + number) for number in range(history.data.get("templates", 0))]


def _is_head(template: Template) -> bool:
    return template.name.startswith("head-")


def validation_keys(data: SimulatedSet, history: MappingHistory) -> list[str]:
    """Return the keys of the templates that validated a bundle, or that may have if its card does not list them.

    Built-in heads follow from the seed. Of a cohort's subjects, those with the lowest digests were held out.
    """
    if history.validation_keys is not None:
        return history.validation_keys
    trained = set(history.template_keys)
    lowest = min((digest(each.subject) for each in data.templates if _keys(each) & trained), default="")
    lower = [each.key for each in data.templates if not _is_head(each) and digest(each.subject) < lowest]
    if not _may_hide_validation(history):
        lower = []
    return [key for key in _head_keys(history) if key not in trained] + lower


def _may_hide_validation(history: MappingHistory) -> bool:
    """Say whether a bundle may have been validated on subjects of a cohort, whom its card does not list."""
    trained, heads = set(history.template_keys), _head_keys(history)
    # Heads are numbered without gaps, so one that is missing before the last trained one was held out.
    numbers = [number for number, key in enumerate(heads) if key in trained]
    accounted_for = len(trained) + max(numbers, default=-1) + 1 - len(numbers)
    return history.validation_keys is None and accounted_for != len(heads) and not trained <= set(heads)


@dataclass(frozen=True)
class TestScans:
    """The scans that a bundle is scored on. Without indices, they are simulated anew with the set's settings."""

    data: SimulatedSet
    indices: np.ndarray
    shares_draws_with_training: bool
    """Whether the training set had the same seed. Its samples of tubes are then this set's too."""
    doubts: list[str]

    @property
    def anatomy(self) -> str:
        return "unseen templates" if len(self.indices) else "new synthetic heads"

    def load(self) -> Labelled:
        indices = self.indices
        if self.shares_draws_with_training and len(indices):
            column = self.data.arrays.attributes["parameters"].index("phantom")
            indices = indices[self.data.read("parameters", indices)[:, column] == 0]
        return read_labelled(self.data, indices) if len(indices) else self._of_new_heads()

    def _of_new_heads(self) -> Labelled:
        from tasks.synthesis.heads import head_slices
        from tasks.synthesis.samples import Anatomy, draw_sample
        from tasks.synthesis.settings import stored_settings

        settings, samples = stored_settings(self.data.description["settings"]), []
        indices = FIRST_NEW_INDEX + np.arange(min(self.data.samples, SAMPLES_OF_NEW_HEADS))
        for own in np.array_split(indices, min(NEW_HEADS, -(-len(indices) // 25))):
            maps = head_slices(int(own[0]), lowest_mm=-28, step_mm=7, count=12)
            anatomy = Anatomy(len(maps), maps.__getitem__, np.ones(2))
            samples += [draw_sample(int(index), anatomy, self.data.protocol, settings) for index in own]
        labels = {name: np.stack([each.labels[name] for each in samples]) for name in ("t2", "t2star", "brain")}
        return Labelled(np.stack([each.kspace for each in samples]), labels)


def unseen_scans(data: SimulatedSet, history: MappingHistory) -> TestScans:
    """Choose the samples of those subjects of a set of whom the bundle has seen no template."""
    known = {*history.template_keys, *validation_keys(data, history)}
    seen, doubts = {each.subject for each in data.templates if _keys(each) & known} | data.left_out, []
    indices = data.where(lambda template: template.subject not in seen)[:MAX_TEST_SAMPLES]
    if _may_hide_validation(history) and any(
        each.subject not in seen and not _is_head(each) for each in data.templates
    ):
        doubts.append(
            "the model's card does not list the templates that chose its weights, so these scores are too good "
            "if the set holds subjects of its training cohort"
        )
    return TestScans(data, indices, data.description["settings"]["seed"] == history.seed, doubts)
