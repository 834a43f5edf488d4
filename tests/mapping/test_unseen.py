"""Test scores never come from what trained a model, chose its weights or set its interval."""

from dataclasses import replace

import pytest

from infra.records import digest
from infra.storage import locate
from tasks.methods.mapping.card import MappingHistory
from tasks.methods.mapping.method import METHOD
from tasks.methods.mapping.settings import MappingSettings
from tasks.methods.mapping.unseen import unseen_scans
from tasks.protocols.loading import load_protocol
from tasks.simulated_set import SimulatedSet, Template
from tests.mapping.scans import SAGE, bundle_named


def heads(count, seed=0):
    return [Template(f"head-{n:03}", f"head-{n:03}", digest(1, seed * 1000 + n), 40, False) for n in range(count)]


def exams(*subjects, session=1):
    return [Template(f"sub-{each}_ses-{session}", each, digest(each, session), 40, False) for each in subjects]


def set_of(templates, validating=(), samples=None):
    marked = tuple(replace(each, validation=each.subject in validating) for each in templates)
    description = {"templates": len(marked), "settings": {"seed": 0, "nonidealities": {"noise": [0.01, 0.01]}}}
    return SimulatedSet(locate("/set"), "key", samples or len(marked), load_protocol(SAGE), marked, description, {})


def trained_on(data, start=None):
    return METHOD.plan_training(data, MappingSettings(), None, start)[0].training


def scored_on(data, history):
    return [data.templates[index].name for index in unseen_scans(data, history).indices]


def test_neither_training_nor_validation_subjects_are_scored():
    history = trained_on(set_of(exams("a", "b", "c"), validating="c"))
    later = set_of([*exams("a", "c", "d"), *exams("c", session=2)])
    assert scored_on(later, history) == ["sub-d_ses-1"]


def test_a_fine_tuned_model_remembers_what_validated_its_start():
    history = trained_on(set_of(exams("a", "b"), validating="b"), bundle_named(SAGE))
    assert scored_on(set_of(heads(15)), history) == ["head-013", "head-014"]


def test_a_card_of_format_1_gives_its_validation_away():
    assert "head-006" not in scored_on(set_of(heads(15)), bundle_named(SAGE).card.training)
    assert not unseen_scans(set_of(exams("x")), bundle_named(SAGE).card.training).doubts
    validating, *others = sorted("abcde", key=digest)
    data = set_of(exams(*"abcde"), validating)
    history = MappingHistory(data=data.description, template_keys=[each.key for each in exams(*others)])
    assert scored_on(data, history) == []
    assert unseen_scans(set_of(exams(validating)), history).doubts


def test_a_model_is_scored_on_new_heads_where_its_set_has_nothing_unseen():
    data, bundle = set_of(heads(8), validating=["head-006"], samples=3), bundle_named(SAGE)
    (case,) = METHOD.test_cases(data, bundle, None)
    network, fit = METHOD.score(bundle, case.job, []).rows
    assert network["anatomy"] == "new synthetic heads" and network["samples"] == 3
    assert network["region_error"] < fit["region_error"] and network["coverage"] == pytest.approx(0.88, abs=0.11)
