"""Each section of a run's configuration as the stages that carry it out, with what the earlier ones gave."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from flows.cohorts import Cohorts
from flows.config import (
    CohortTraining,
    DataTraining,
    EvaluateSection,
    InferSection,
    PreprocessSection,
    RegionsSection,
    RunConfig,
    SimulateSection,
    settings_of,
)
from infra.errors import InputError
from infra.records import digest
from infra.storage import Location, locate
from tasks.anatomy.requests import FullExams
from tasks.anatomy.settings import PreprocessSettings
from tasks.derivatives import describe_dataset, ignore_in_bids, require_own_dataset
from tasks.evaluate.stage import scoring_stage, tables_stage
from tasks.infer.stage import infer_stage, result_kinds
from tasks.methods.bundle import Bundle, open_bundle
from tasks.methods.options import EvaluateSettings, InferSettings
from tasks.methods.registry import NAMES, method_named, profile_of
from tasks.preprocess.export import export_stage
from tasks.preprocess.stage import preprocess
from tasks.regions.settings import RegionSettings
from tasks.regions.stage import TABLE, regions_stage, table_stage
from tasks.runner.items import Completion, Stage
from tasks.runner.run import Run
from tasks.simulate.settings import SimulateSettings
from tasks.simulated_set import MANIFEST, SimulatedSet, open_simulated_set
from tasks.train.stage import MODEL, clear_checkpoints, folds_stage, train_stage

MethodData = FullExams | SimulatedSet


class Stages:
    """One pass over a configuration. A run makes two: the rehearsal, which writes nothing, and the real one."""

    def __init__(self, config: RunConfig, run: Run, cohorts: Cohorts) -> None:
        self._config, self._run, self._cohorts = config, run, cohorts
        self._simulated: Location | None = None
        self._trained: list[Location] = []

    def preprocess(self, section: PreprocessSection) -> None:
        (selection,) = self._cohorts.select(section.cohort, section.participant_label)
        self._derive(export_stage(selection, self._shared_preprocess, self._run.out, section.overwrite), {})

    def simulate(self, section: SimulateSection) -> None:
        from tasks.simulate.stage import simulate  # It loads the compiler, which no other stage's driver needs.

        templates = self._cohorts.select(section.templates)[0] if section.templates else None
        out = self._folder(section.out, "simulated")
        if simulate(self._run, settings_of(section, SimulateSettings), templates, out):
            self._simulated = out

    def train(self, method: str, section: CohortTraining | DataTraining) -> None:
        data: MethodData | None
        if isinstance(section, CohortTraining):
            selections = self._cohorts.select(section.cohort, section.participant_label)
            data = FullExams(selections, section.preprocess or self._shared_preprocess)
        else:
            data = self._simulated_set(section.data)
        settings, out = settings_of(section, profile_of(method).training), self._folder(section.out, method)
        if data is None:
            self._waits(f"train-{method}", "the simulation")
        elif MODEL in self._train(train_stage(self._run, method, data, settings, out)):
            self._trained.append(out / MODEL)

    def infer(self, section: InferSection) -> None:
        (selection,) = self._cohorts.select(section.cohort, section.participant_label)
        bundles = self._bundles("infer", section.model)
        kinds = [kind for bundle in bundles for kind in result_kinds(bundle)]
        if twice := [kind for kind in kinds if kinds.count(kind) > 1]:
            raise InputError(f"two of the models give {twice[0]} results; give each of them an OUT of its own")
        require_own_dataset(self._run.folder(self._run.out))
        for bundle in bundles:
            stage = infer_stage(selection, bundle, settings_of(section, InferSettings), self._run.out)
            self._derive(stage, dict.fromkeys(result_kinds(bundle), bundle.key))

    def regions(self, section: RegionsSection) -> None:
        (selection,) = self._cohorts.select(section.cohort, section.participant_label)
        stage = regions_stage(self._run, selection, settings_of(section, RegionSettings))
        if self._run.rehearsing and any(row.stage == "infer" and row.status == "planned" for row in self._run.rows):
            self._waits("regions", "the inference")
            stage = replace(stage, entries=stage.items)
        self._run.folder(self._run.out).require_free([TABLE], ["tables/regions"])
        self._run.complete(stage)
        if (table := table_stage(self._run)) and self._run.complete(table) and not self._run.rehearsing:
            ignore_in_bids(self._run.folder(self._run.out), TABLE)

    def evaluate(self, section: EvaluateSection) -> None:
        out, settings = self._folder(section.out, "evaluation"), settings_of(section, EvaluateSettings)
        scored: dict[str, bool] = {}
        if section.cross_validate:
            on_cohort = (section.cohort or self._config.default_cohort) and not section.data
            method = _method_to_cross_validate(section, "cohort" if on_cohort else "data")
            if data := self._test_data(section, method, "a cross-validation"):
                scored[method] = self._cross_validate(method, data, getattr(section, method), settings, out)
        for bundle in [] if section.cross_validate else self._bundles("evaluate", section.model):
            if data := self._test_data(section, method := bundle.card.task, str(bundle.location)):
                scored[method] = self._score(bundle, data, settings, out) or scored.get(method, False)
        for method, has_scores in scored.items():
            if has_scores or self._run.rehearsing:
                self._run.complete(tables_stage(self._run, method, out))

    @property
    def _shared_preprocess(self) -> PreprocessSettings:
        return settings_of(self._config.preprocess or PreprocessSettings(), PreprocessSettings)

    def _folder(self, named: str | None, default: str) -> Location:
        (folder := locate(named) if named else self._run.out / default).require_writable()
        return folder

    def _waits(self, stage: str, on: str) -> None:
        if self._run.rehearsing:
            self._run.note_stage(stage, "planned", f"follows {on}")
        else:
            self._run.note_stage(stage, "failed", f"{on} did not finish")

    def _simulated_set(self, named: str | None) -> SimulatedSet | None:
        """Return the named set or else this run's, or None while this run has yet to finish it."""
        own = self._config.simulate and self._folder(self._config.simulate.out, "simulated")
        if not (root := locate(named) if named and locate(named) != own else self._simulated):
            return None
        self._run.engines.require_shared(root / MANIFEST)
        return open_simulated_set(root)

    def _bundles(self, stage: str, named: Sequence[str]) -> list[Bundle[Any]]:
        if not named and len(self._trained) < len(self._config.trainings):
            self._waits(stage, "the training")
        bundles = [open_bundle(str(place)) for place in named or self._trained]
        return list({bundle.key: bundle for bundle in bundles}.values())

    def _derive(self, stage: Stage[Any], models: Mapping[str, str]) -> None:
        """Complete a stage whose results make OUT a BIDS derivative dataset."""
        out = self._run.folder(self._run.out)
        require_own_dataset(out)
        assert stage.selection
        if not self._run.rehearsing:
            describe_dataset(out, stage.selection, {})
        if self._run.complete(stage, preprocess) and not self._run.rehearsing:
            describe_dataset(out, stage.selection, models)

    def _train(self, stage: Stage[Any]) -> dict[str, Completion]:
        self._run.use_work_area()
        clear_checkpoints(self._run, finished := self._run.complete(stage, preprocess))
        return finished

    def _test_data(self, section: EvaluateSection, method: str, subject: str) -> MethodData | None:
        config, flag = self._config, profile_of(method).trains_on
        has_set = section.data or config.default_data or config.simulate
        if (flag == "cohort" or not has_set) and (section.cohort or config.default_cohort):
            shared = self._shared_preprocess
            default = shared if section.cross_validate else PreprocessSettings(prefer=shared.prefer)
            return FullExams(
                self._cohorts.select(section.cohort, section.participant_label), section.preprocess or default
            )
        if flag == "cohort" or not has_set:
            raise InputError(f"{subject} is a {method} model, and evaluating it needs --{flag}")
        if not (data := self._simulated_set(section.data or config.default_data)):
            self._waits("evaluate", "the simulation")
        return data

    def _score(
        self,
        bundle: Bundle[Any],
        data: MethodData,
        settings: EvaluateSettings,
        out: Location,
        labels: Mapping[str, Any] | None = None,
    ) -> bool:
        selection = data.selections[0] if isinstance(data, FullExams) else None
        return bool(self._run.complete(scoring_stage(bundle, data, selection, settings, out, labels), preprocess))

    def _cross_validate(
        self, method: str, data: MethodData, training: Any, settings: EvaluateSettings, out: Location
    ) -> bool:
        folds = method_named(method).folds(data, training, settings)
        trained = self._train(folds_stage(self._run, method, folds, out, settings.overwrite or training.overwrite))
        models = {name: open_bundle((out / f"folds/{name}").url) for name in sorted(trained)}
        label = {"model": f"cross-validation@{digest([bundle.key for bundle in models.values()])[:8]}"}
        scored = [
            self._score(models[fold.name], fold.test, settings, out, label | dict(fold.labels))
            for fold in folds
            if fold.name in models
        ]
        return any(scored)


def _method_to_cross_validate(section: EvaluateSection, trains_on: str) -> str:
    """Return the method that takes this kind of data. Among several, it is the one whose settings were given."""
    fitting = [name for name in NAMES if profile_of(name).trains_on == trains_on]
    return next((name for name in fitting if name in section.model_fields_set), fitting[0])
