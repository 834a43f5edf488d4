"""The mapping as a method: the scans that it takes, its model, its results and its evaluation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from infra.errors import InputError
from infra.records import digest
from infra.storage import locate
from models.networks.spec import MAPPING_NETWORKS
from models.physics.echoes import stays_distorted
from models.physics.precision import trainable_maps
from tasks.cohort import pairing
from tasks.cohort.scans import Exam, Scan, files_of
from tasks.methods.bundle import Bundle
from tasks.methods.mapping.card import MappingCard, MappingHistory
from tasks.methods.mapping.compatibility import protocol_difference, way_out
from tasks.methods.mapping.reference_scans import ReferencedScan, with_references
from tasks.methods.mapping.result import MoledScan, map_endings, map_scan
from tasks.methods.mapping.settings import MappingSettings
from tasks.methods.mapping.unseen import TestScans, unseen_scans, validation_keys
from tasks.methods.method import Entries, Fold, Method, Result, ScoreRows, Scores, held_out_groups
from tasks.methods.options import InferSettings
from tasks.protocols.comparison import same_timing, suffix_of
from tasks.protocols.loading import load_protocol
from tasks.quality import Judgement
from tasks.runner import format_1_keys
from tasks.runner.items import Item, Rejection
from tasks.runner.listing import item_per_scan
from tasks.simulated_set import SimulatedSet, open_simulated_set

if TYPE_CHECKING:
    from torch import nn

    from tasks.anatomy.requests import FullExams
    from tasks.trainer.phase import Task

SCORES = "scores-mapping.tsv"
REFERENCE_SCORES = "scores-references.tsv"
COLUMNS = ("fold", "map", "method", "samples", "voxel_error", "region_error", "bias", "coverage", "anatomy", "model")


class Mapping(Method[MappingCard, SimulatedSet]):
    card_type = MappingCard
    table_titles = {
        SCORES: "Errors of the maps on unseen anatomy, in tissue under 150 ms",
        REFERENCE_SCORES: "Agreement with the exams' own multi-echo scans, over 4x4 blocks of tissue under 150 ms",
    }

    def build_model(self, card: MappingCard) -> "nn.Module":
        from models.mapping.network import Mapper, MappingSpec

        return Mapper(
            MappingSpec(
                card.network, card.protocol, card.features, tuple(card.maps), card.finds_brain, card.refinement_steps
            )
        )

    def describe(self, card: MappingCard) -> str:
        steps = card.refinement_steps
        return (
            f"Relaxation maps come from {card.network_in_words}, trained on simulated {card.protocol.name} scans."
            + f" They were fitted to the measured k-space in {steps} steps." * bool(steps)
        )

    def result_endings(self, card: MappingCard) -> list[str]:
        return map_endings(card)

    def find_scans(self, exams: Sequence[Exam], bundle: Bundle[MappingCard], options: Any) -> Entries:
        protocol, suffix = bundle.card.protocol, suffix_of(bundle.card.protocol)
        if options.protocol and (difference := protocol_difference(load_protocol(options.protocol), protocol)):
            raise InputError(
                f"{bundle.location} is for {protocol.name}, and {options.protocol} has {difference}; "
                f"{way_out(options.protocol)}"
            )

        def find(exam: Exam) -> list[Scan]:
            scans = pairing.preferred(pairing.moled_scans(exam), options.prefer)
            # Where an exam has both contrasts, the other one is for another model.
            return [scan for scan in scans if scan.suffix == suffix] or scans

        def make(exam: Exam, name: str, files: list[Scan]) -> Item[MoledScan]:
            job = MoledScan(parts := pairing.moled_parts(files), bool(options.protocol))
            earlier_key = format_1_keys.moled_scan(files_of(*parts.values()), list(parts), job.protocol_is_given)
            return Item(name, job, list(parts.values()), format_1_key=earlier_key)

        return item_per_scan("infer", exams, find, make, "it has no acq-moled scan")

    def apply(self, bundle: Bundle[MappingCard], job: MoledScan, prepared: Sequence[Any]) -> Result:
        return map_scan(bundle, job)

    def training_inputs(self, data: SimulatedSet) -> Entries:
        if not trainable_maps(data.protocol):
            raise InputError(f"the echoes of {data.protocol.name} encode neither T2 nor T2*; see `quickmri protocol`")
        if not len(data.indices(held_out=False)):
            raise InputError(f"{data.root} holds only validation samples; simulate more")
        return [Item("", None, files=data.manifest_file, settings=data.key)]

    def plan_training(
        self, data: SimulatedSet, settings: MappingSettings, item: Item[Any], start: Bundle[MappingCard] | None
    ) -> tuple[MappingCard, "Task"]:
        from tasks.methods.mapping.training import MappingTask

        used = [each for each in data.templates if each.subject not in data.left_out]
        if settings.pretrain_data:
            used += [
                replace(each, validation=False) for each in open_simulated_set(locate(settings.pretrain_data)).templates
            ]
        earlier = start.card.training if start else MappingHistory()
        features = start.card.features if start else settings.features
        card = MappingCard(
            task="mapping",
            network=start.card.network if start else MAPPING_NETWORKS[settings.network],
            features=features,
            finds_brain=start.card.finds_brain if start else features == "aligned",
            refinement_steps=settings.refinement_steps,
            maps=list(trainable_maps(data.protocol)),
            geometry="distorted" if stays_distorted(data.protocol) else "undistorted",
            normalisation="each slice over its own brightness",
            protocol=data.protocol,
            training=MappingHistory(
                data=data.description,
                data_key=data.key,
                template_keys=[each.key for each in used if not each.validation] + earlier.template_keys,
                validation_keys=[each.key for each in used if each.validation] + validation_keys(data, earlier),
            ),
        )
        if start and start.card.maps != card.maps:
            raise InputError(f"{settings.start_from} gives other results than this training is for")
        return card, MappingTask(settings, data)

    def folds(self, data: SimulatedSet, settings: MappingSettings, options: Any) -> list[Fold[SimulatedSet]]:
        folds, subjects = [], {template.subject for template in data.templates[: data.samples]}
        for name, held_out in held_out_groups(subjects, options.folds).items():
            # The test subjects are taken out altogether: validation would choose the checkpoint by them.
            rest = replace(data, left_out=frozenset(held_out), key=digest(data.key, held_out))
            if not len(rest.indices(held_out=False)):
                rest = replace(rest, templates=tuple(replace(each, validation=False) for each in rest.templates))
            test = replace(data, left_out=frozenset(subjects - set(held_out)))
            folds.append(Fold(name, rest, settings, test, {"fold": name}))
        return folds

    def _referenced_scans(self, exams: Sequence[Exam], bundle: Bundle[MappingCard], prefer: Sequence[str]) -> Entries:
        cases: list[Item[Any] | Rejection] = []
        for exam in exams:
            for entry in self.find_scans([exam], bundle, InferSettings(prefer=list(prefer))):
                cases.append(
                    with_references(entry, exam, bundle.card.maps, prefer)
                    if isinstance(entry, Item)
                    else replace(entry, stage="evaluate")
                )
        return cases

    def test_cases(self, data: "SimulatedSet | FullExams", bundle: Bundle[MappingCard], options: Any) -> Entries:
        """Return the unseen samples of a simulated set, or the MOLED scans of a cohort that have references."""
        if not isinstance(data, SimulatedSet):
            return self._referenced_scans(data.selections[0].cohort.exams, bundle, data.preprocess.prefer)
        if not same_timing(data.protocol, bundle.card.protocol):
            raise InputError(f"{data.root} is {data.protocol.name}, and the model is for {bundle.card.protocol.name}")
        return [Item("samples", unseen_scans(data, bundle.card.training), files=data.manifest_file, state="unseen")]

    def score(self, bundle: Bundle[MappingCard], job: TestScans | ReferencedScan, prepared: Sequence[Any]) -> Scores:
        from tasks.methods.mapping.scoring import score_maps

        if isinstance(job, ReferencedScan):
            from tasks.methods.mapping.references import score_against_references

            return score_against_references(bundle, job)
        scans = job.load()
        with bundle.model() as model:
            rows, picture = score_maps(model, scans)
        return Scores([row | {"anatomy": job.anatomy} for row in rows], picture, Judgement(doubts=job.doubts))

    def tables(self, rows: ScoreRows) -> dict[str, ScoreRows]:
        simulated = [row for row in rows if "region" not in row]
        used = [name for name in COLUMNS if any(name in row for row in simulated)]
        return {
            SCORES: [{name: row.get(name, "") for name in used} for row in simulated],
            REFERENCE_SCORES: [row for row in rows if "region" in row],
        }


METHOD = Mapping()
