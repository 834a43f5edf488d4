"""The reconstruction as a method: the scans that it takes, its model, its results and its evaluation."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from infra.errors import InputError
from infra.records import digest
from infra.storage import locate
from models.networks.spec import RECON_NETWORKS, NetworkSpec
from models.recon.ratios import ANY_RATIO
from tasks.anatomy.prepared import PreparedExam
from tasks.anatomy.requests import FullExams, Preparation, after_preparing, preparations, settings_key
from tasks.cohort.scans import Exam
from tasks.methods.bundle import Bundle
from tasks.methods.method import Entries, Fold, Method, Result, ScoreRows, Scores, held_out_groups
from tasks.methods.recon import evaluation
from tasks.methods.recon.card import ReconCard, ReconHistory
from tasks.methods.recon.result import RESULT, UNCERTAINTY, reconstruct_scan, require_ratio
from tasks.methods.recon.settings import ReconSettings
from tasks.methods.recon.tables import TITLES, recon_tables
from tasks.runner.items import Item, Rejection

if TYPE_CHECKING:
    from torch import nn

    from tasks.trainer.phase import Task


def _validation_subjects(subjects: set[str], count: int | None) -> list[str]:
    if count is None:
        count = max(1, len(subjects) // 10) if len(subjects) >= 5 else 0
    if count >= len(subjects):
        raise InputError(f"holding out {count} of {len(subjects)} subjects for validation leaves none to train on")
    return sorted(subjects, key=digest)[:count]


def _cascade_obstacle(settings: ReconSettings, inputs: Iterable[str], ratios: Iterable[float]) -> str:
    """Return what keeps the cascade from such a training, in words, or nothing."""
    obstacles = {
        "both inputs": any(each != "both" for each in inputs),
        "--keep-band": not settings.keep_band,
        "--augment": not settings.augment,
        f"a ratio of at most {ANY_RATIO[1]:g}": max(ratios) > ANY_RATIO[1],
    }
    return " and ".join(need for need, is_unmet in obstacles.items() if is_unmet)


def _variants(options: Any, settings: ReconSettings, ratio: float) -> list[tuple[str, str, float]]:
    """Return the network, the inputs and the ratio of each model that a cross-validation compares."""
    inputs = [settings.inputs, *options.compare_inputs, *(("t1", "t2", "both") if options.paper_tables else ())]
    ratios = [ratio, *options.compare_ratios, *((2.0, 4.0, 8.0, 16.0) if options.paper_tables else ())]
    network = settings.network or ("compact" if _cascade_obstacle(settings, inputs, ratios) else "cascade")
    networks = [network, *options.compare_networks, *(("unet",) if options.paper_tables else ())]
    second = [(each, settings.inputs, float(other)) for other in ratios for each in networks]
    return list(dict.fromkeys(second + [(network, each, float(ratio)) for each in inputs]))


def _architecture(settings: ReconSettings, ratio: float, start: ReconCard | None) -> tuple[NetworkSpec, ReconSettings]:
    """Return the network to train, and settings that agree with it. A model that is fine-tuned decides both."""
    if start:
        taken = {"slices": start.slices, "inputs": start.inputs, "keep_band": start.keeps_band}
        settings = settings.model_copy(update=taken)
    obstacle = _cascade_obstacle(settings, [settings.inputs], [ratio])
    network = start.network if start else RECON_NETWORKS[settings.network or ("compact" if obstacle else "cascade")]
    if obstacle and network.kind == "cascade":
        raise InputError(f"the cascade needs {obstacle}; train another --network, without --start-from")
    return network, settings.model_copy(update={"keep_band": settings.keep_band and settings.inputs != "t1"})


def training_item(entries: Entries, data: FullExams) -> Entries:
    """Return the one item that needs all of these preparations, beside the rejected ones."""
    needs = [entry for entry in entries if isinstance(entry, Item)]
    scans = [scan for need in needs for scan in need.scans]
    item = Item("", None, scans, settings=settings_key(data.preprocess), needs=needs)
    return [*(entry for entry in entries if isinstance(entry, Rejection)), *([item] if needs else [])]


_INPUTS_IN_WORDS = {"both": "the T1w and the fast scan", "t1": "the T1w alone", "t2": "the fast scan alone"}


class Reconstruction(Method[ReconCard, FullExams]):
    card_type = ReconCard
    table_titles = TITLES

    def build_model(self, card: ReconCard) -> "nn.Module":
        from models.recon.cascade import Cascade
        from models.recon.network import ReconSpec, Reconstructor

        if card.is_cascade:
            return Cascade(card.network, card.slices)
        return Reconstructor(ReconSpec(card.network, card.slices, card.inputs, card.keeps_band))

    def describe(self, card: ReconCard) -> str:
        return (
            f"T2-weighted images come from {card.network_in_words}, given "
            f"{_INPUTS_IN_WORDS[card.inputs]}, after Xiang et al., MICCAI 2018."
        )

    def result_endings(self, card: ReconCard) -> list[str]:
        return [RESULT, UNCERTAINTY] if card.is_cascade else [RESULT]

    def find_scans(self, exams: Sequence[Exam], bundle: Bundle[ReconCard], options: Any) -> Entries:
        if bundle.card.preprocess.recipe == "paper" and not options.retrospective:
            raise InputError(
                f"{bundle.location} follows the paper's recipe, which needs a full T2w; give --retrospective"
            )
        require_ratio(bundle, options.ratio)
        chosen = {"prefer": options.prefer} | ({"ratio": options.ratio} if options.ratio else {})
        settings, wanted = bundle.card.preprocess.model_copy(update=chosen), "full" if options.retrospective else "fast"
        return after_preparing(preparations(exams, settings, wanted, options.allow_missing_t1))  # type: ignore[arg-type]

    def apply(self, bundle: Bundle[ReconCard], job: Preparation, prepared: Sequence[PreparedExam]) -> Result:
        return reconstruct_scan(bundle, job, prepared[0])

    def training_inputs(self, data: FullExams) -> Entries:
        return training_item(data.preparations(), data)

    def plan_training(
        self, data: FullExams, settings: ReconSettings, item: Item[Any], start: Bundle[ReconCard] | None
    ) -> tuple[ReconCard, "Task"]:
        from tasks.methods.recon.label_maps import find_label_maps
        from tasks.methods.recon.training import ReconTask

        network, settings = _architecture(settings, data.preprocess.ratio, start.card if start else None)
        painted, painted_validation = find_label_maps(locate(settings.label_maps)) if settings.label_maps else ((), ())
        exams = [(need.subject, place) for need, place in zip(item.needs, item.prepared, strict=True) if place]
        subjects = {subject for subject, _ in exams}
        held_out = _validation_subjects(subjects, settings.validation_subjects)
        training, validation = (
            tuple(place for subject, place in exams if (subject in held_out) == side) for side in (False, True)
        )
        fingerprints = {each for _, place in exams for each in PreparedExam.open(place).description.fingerprints}
        subject_keys = {
            evaluation.subject_key(selection, exam.subject)
            for selection in data.selections
            for exam in selection.cohort.exams
            if exam.subject in subjects
        }
        before = start.card.training if start else ReconHistory()  # What the first model saw stays marked as seen.
        history = ReconHistory(
            exams=len(training),
            validation_exams=len(validation),
            label_maps=len(painted),
            validation_label_maps=len(painted_validation),
            scan_fingerprints=sorted({*fingerprints, *before.scan_fingerprints}),
            subject_keys=sorted({*subject_keys, *before.subject_keys}),
            exam_keys=before.exam_keys,
        )
        card = ReconCard(
            task="recon",
            network=network,
            slices=settings.slices,
            inputs=settings.inputs,
            keeps_band=settings.keep_band,
            preprocess=data.preprocess,
            normalisation="each input over its 99th percentile in the brain",
            training=history,
        )
        if settings.label_maps:  # The card repeats the settings, and bundles get passed around.
            settings = settings.model_copy(update={"label_maps": locate(settings.label_maps).name})
        return card, ReconTask(settings, data.preprocess, training, validation, painted, painted_validation)

    def folds(self, data: FullExams, settings: ReconSettings, options: Any) -> list[Fold[FullExams]]:
        variants = _variants(options, settings, data.preprocess.ratio)
        if settings.start_from and len({variant[:2] for variant in variants}) > 1:
            raise InputError("--start-from decides the network and its inputs, so they cannot be compared")
        subjects = {entry.subject for entry in data.preparations() if isinstance(entry, Item)}
        everyone = {exam.subject for selection in data.selections for exam in selection.cohort.exams}
        folds = []
        for number, (network, inputs, ratio) in enumerate(variants, 1):
            sampled = replace(data, preprocess=data.preprocess.model_copy(update={"ratio": ratio}))
            chosen = settings.model_copy(update={"network": network, "inputs": inputs})
            folds += [
                Fold(
                    f"{network}_{inputs}_{ratio:g}x_{name}",
                    sampled.only(everyone - set(held_out)),
                    chosen,
                    sampled.only(held_out),
                    {"fold": name, "variant": number},
                )
                for name, held_out in held_out_groups(subjects, options.folds).items()
            ]
        return folds

    def test_cases(self, data: FullExams, bundle: Bundle[ReconCard], options: Any) -> Entries:
        return evaluation.test_cases(data, bundle, options)

    def score(self, bundle: Bundle[ReconCard], job: evaluation.Case, prepared: Sequence[PreparedExam]) -> Scores:
        return evaluation.score_exam(bundle, job, prepared[0])

    def tables(self, rows: ScoreRows) -> dict[str, ScoreRows]:
        return recon_tables(rows)


METHOD = Reconstruction()
