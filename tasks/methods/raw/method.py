"""The reconstruction from raw k-space as a method: the scans that it takes, its model and its evaluation."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from infra.errors import InputError
from infra.records import digest
from tasks.anatomy.prepared import PreparedExam
from tasks.anatomy.requests import FullExams, preparations, settings_key
from tasks.cohort import pairing
from tasks.cohort.pairing import Pair
from tasks.cohort.scans import Exam
from tasks.methods.bundle import Bundle
from tasks.methods.method import Entries, Fold, Method, Result, ScoreRows, Scores, held_out_groups
from tasks.methods.raw.card import ENDINGS, NETWORK, RawCard
from tasks.methods.raw.jobs import Case, RawJob, Undersampling, raw_items
from tasks.methods.raw.preparation import RawPreparation
from tasks.methods.raw.settings import RawSettings
from tasks.methods.raw.tables import TITLES, raw_tables
from tasks.methods.recon.evaluation import subject_key
from tasks.methods.recon.method import METHOD as RECON
from tasks.methods.recon.method import training_item
from tasks.methods.recon.settings import ReconSettings
from tasks.runner.items import Item, Rejection

if TYPE_CHECKING:
    from torch import nn

    from tasks.trainer.phase import Task

DEFAULT_RATIO = 8.0


def _preparations(data: FullExams) -> list[Item[Any] | Rejection]:
    """Return an item for each full raw scan, and for the full images of the exams that have no such scan."""
    if (settings := data.preprocess).recipe == "paper":
        raise InputError("the paper's recipe strips the images, and raw scans are never stripped; leave --recipe out")
    exams = [exam for selection in data.selections for exam in selection.cohort.exams]
    is_raw = [not exam.problem and bool(pairing.raw_scans(exam, fast=False)) for exam in exams]
    raw, images = ([exam for exam, kind in zip(exams, is_raw, strict=True) if kind == side] for side in (True, False))
    job = partial(RawPreparation, settings=settings)
    return raw_items("preprocess", raw, True, settings.prefer, job, settings_key(settings)) + preparations(
        images, settings, "full"
    )


class RawReconstruction(Method[RawCard, FullExams]):
    card_type = RawCard
    table_titles = TITLES

    def build_model(self, card: RawCard) -> "nn.Module":
        from models.raw.cascade import RawCascade

        return RawCascade(card.network)

    def describe(self, card: RawCard) -> str:
        return (
            "Raw k-space was whitened and compressed, and coil sensitivities were estimated by ESPIRiT (Uecker et al., "
            f"2014). Under-sampled scans were reconstructed by {card.network_in_words} with data consistency, guided "
            "by the rigidly registered T1w where there was one. Full scans were combined by root sum of squares."
        )

    def result_endings(self, card: RawCard) -> list[str]:
        return list(ENDINGS)

    def find_scans(self, exams: Sequence[Exam], bundle: Bundle[RawCard], options: Any) -> Entries:
        undersampling = Undersampling("spread", options.ratio or DEFAULT_RATIO) if options.retrospective else None
        job, chosen = partial(RawJob, undersampling=undersampling), digest(undersampling and undersampling.ratio)
        return raw_items("infer", exams, options.retrospective, options.prefer, job, chosen)

    def apply(self, bundle: Bundle[RawCard], job: RawJob, prepared: Sequence[PreparedExam]) -> Result:
        from tasks.methods.raw.result import reconstruct_scan

        return reconstruct_scan(bundle, job)

    def training_inputs(self, data: FullExams) -> Entries:
        return training_item(_preparations(data), data)

    def plan_training(
        self, data: FullExams, settings: RawSettings, item: Item[Any], start: Bundle[RawCard] | None
    ) -> tuple[RawCard, "Task"]:
        from tasks.methods.raw.training import RawTask
        from tasks.methods.recon.training import ReconTask

        shared = settings.model_dump(include={"label_maps", "caution", "validation_subjects"})
        planned, patches = RECON.plan_training(data, ReconSettings(slices=1, **shared), item, None)
        assert isinstance(patches, ReconTask)
        before = start.card.training if start else planned.training  # What the first model saw stays marked as seen.
        seen = {
            name: sorted({*getattr(before, name), *getattr(planned.training, name)})
            for name in ("scan_fingerprints", "subject_keys")
        }
        card = RawCard(
            task="raw",
            network=start.card.network if start else NETWORK,
            preprocess=data.preprocess.model_copy(update={"prefer": []}),
            normalisation="the lines over the 99th percentile of a first linear result in the brain",
            training=planned.training.model_copy(update=seen),
        )
        raw = {
            place for need, place in zip(item.needs, item.prepared, strict=True) if place and need.job.pair.t2.is_raw
        }
        training, validation = (
            tuple(place for place in places if place in raw) for places in (patches.training, patches.validation)
        )
        return card, RawTask(settings, patches, training, validation, len(training) / len(patches.training))

    def folds(self, data: FullExams, settings: RawSettings, options: Any) -> list[Fold[FullExams]]:
        everyone = {exam.subject for selection in data.selections for exam in selection.cohort.exams}
        subjects = {each.subject for each in _preparations(data) if isinstance(each, Item) and each.job.pair.t2.is_raw}
        return [
            Fold(f"raw_{name}", data.only(everyone - set(held_out)), settings, data.only(held_out), {"fold": name})
            for name, held_out in held_out_groups(subjects, options.folds).items()
        ]

    def test_cases(self, data: FullExams, bundle: Bundle[RawCard], options: Any) -> Entries:
        (selection,), ratio, patterns = data.selections, data.preprocess.ratio, list(dict.fromkeys(options.lines))

        def case(pair: Pair) -> Case:
            undersamplings = [Undersampling(pattern, ratio) for pattern in patterns]
            return Case(pair, undersamplings, subject_key(selection, pair.t2.entities["sub"]))

        return raw_items(
            "evaluate", selection.cohort.exams, True, data.preprocess.prefer, case, digest(ratio, patterns)
        )

    def score(self, bundle: Bundle[RawCard], job: Case, prepared: Sequence[PreparedExam]) -> Scores:
        from tasks.methods.raw.evaluation import score_scan

        return score_scan(bundle, job)

    def tables(self, rows: ScoreRows) -> dict[str, ScoreRows]:
        return raw_tables(rows)


METHOD = RawReconstruction()
