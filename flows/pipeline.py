"""The pipeline: which stages run, in what order, and on whose output.

cohort ─ preprocess ─┬─ train recon ─────────────┐
         simulate ───┴─ train mapping ─ bundles ─┴─ infer, evaluate
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from flows.config import (
    EvaluateSection,
    InferSection,
    MappingSection,
    PreprocessSection,
    ReconSection,
    RunConfig,
    SimulateSection,
)
from flows.remote import hand_off
from infra.environment import private_folder
from infra.errors import InputError
from infra.storage import Location, locate
from tasks.anatomy.settings import PreprocessSettings
from tasks.bundle import Bundle, open_bundle
from tasks.cohort.discovery import arriving, discover_all
from tasks.cohort.scans import Cohort
from tasks.derivatives import Derivatives
from tasks.evaluate.folds import cross_validate_mapping, cross_validate_recon
from tasks.evaluate.stage import Evaluation
from tasks.infer.stage import infer
from tasks.observer import Observer
from tasks.preprocess.stage import prepare, preprocess
from tasks.protocols.loading import load_protocol
from tasks.runner import Run
from tasks.simulated_set import MANIFEST, SimulatedSet, open_simulated_set
from tasks.status import SETTLE, Row
from tasks.train.stage import mapping_plan, recon_plan, train


def carry_out(config: RunConfig, log: Callable[[str], None], observer: Observer | None = None) -> list[Row]:
    """Here, or as a job on the Ray cluster that the configuration names. `log` gets that job's lines."""
    return hand_off(config, log) if config.ray_jobs and not config.dry_run else run_pipeline(config, observer)


def run_pipeline(config: RunConfig, observer: Observer | None = None) -> list[Row]:
    with private_folder(), Run(locate(config.out), config, observer) as run:
        stages, step = _Stages(config, run), run.observer.stage
        stages.refuse_bad_inputs()
        run.begin()
        run.callback(stages.report)
        if config.require_gpu and not config.dry_run and _has_work(config):
            run.engines.start_ray()
        if config.preprocess:
            step("preprocess", partial(stages.preprocess, config.preprocess))
        if config.train.recon:
            step("train recon", partial(stages.train_recon, config.train.recon))
        if config.simulate:
            step("simulate", partial(stages.simulate, config.simulate))
        if config.train.mapping:
            step("train mapping", partial(stages.train_mapping, config.train.mapping))
        if config.infer:
            step("infer", partial(stages.infer, config.infer))
        if config.evaluate:
            step("evaluate", partial(stages.evaluate, config.evaluate))
        return run.rows


def _has_work(config: RunConfig) -> bool:
    return any(row.status == "planned" for row in run_pipeline(config.model_copy(update={"dry_run": True})))


@dataclass
class _Stages:
    config: RunConfig
    run: Run
    simulated: Location | None = None
    trained: list[Location] = field(default_factory=list)
    _cohorts: dict[tuple[tuple[str, ...], ...], list[Cohort]] = field(default_factory=dict)

    def cohorts(self, named: str | Sequence[str] | None, labels: Sequence[str]) -> list[Cohort]:
        places = [named] if isinstance(named, str) else named or [str(self.config.default_cohort)]
        key = tuple(places), tuple(labels or self.config.participant_label)
        if key not in self._cohorts:
            self._cohorts[key] = [self._admitted(cohort) for cohort in discover_all(*key)]
        return self._cohorts[key]

    def _admitted(self, cohort: Cohort) -> Cohort:
        cohort.require_apart(self.run.out, self.run.work)
        for scan in next((exam.scans for exam in cohort.exams if exam.scans), []):
            self.run.engines.must_see(scan.location)
        young = arriving(cohort, self.config.settle_minutes) if self.config.settle_minutes else set()
        for exam in cohort.exams:
            if exam.subject in young:
                self.run.skip(SETTLE, exam, f"it has a file younger than {self.config.settle_minutes:g} minutes")
        return replace(cohort, exams=[exam for exam in cohort.exams if exam.subject not in young])

    def dataset(self, root: Location) -> SimulatedSet:
        data = open_simulated_set(root)
        self.run.engines.must_see(root / MANIFEST)
        return data

    @property
    def shared_preprocess(self) -> PreprocessSettings:
        return self.config.preprocess.settings if self.config.preprocess else PreprocessSettings()

    def templates(self, section: SimulateSection) -> Cohort | None:
        return self.cohorts(section.templates, ())[0] if section.templates else None

    def folder(self, named: str | None, default: str) -> Location:
        folder = locate(named) if named else self.run.out / default
        if not self.run.out.holds(folder):
            self.run.enter_context(self.run.alone_in(folder))
        return folder

    def refuse_bad_inputs(self) -> None:
        """Before the first stage spends hours."""
        config = self.config
        for section in (config.preprocess, config.train.recon, config.infer):
            if section:
                self.cohorts(section.cohort, section.participant_label)
        if config.preprocess or config.infer:
            Derivatives(self.run.out, self.run.out)  # Refuses somebody else's dataset.
        if config.simulate:
            load_protocol(config.simulate.protocol)
            self.templates(config.simulate)
        for user in (config.infer, config.evaluate):
            for place in user.model if user else ():
                open_bundle(place)
        for training in (config.train.recon, config.train.mapping):
            if training and training.start_from:
                open_bundle(training.start_from)
        if config.train.mapping and config.train.mapping.data and not config.simulate:
            self.dataset(locate(config.train.mapping.data))
        if config.evaluate and config.evaluate.cohort:
            self.cohorts(config.evaluate.cohort, config.evaluate.participant_label)
        for area in (self.run.out, self.run.work):
            area.require_writable()

    def _is_ready(self, stage: Callable[[], bool]) -> bool:
        """Whether a stage's product can be used now. In a dry run, a planned one is not there."""
        start = len(self.run.rows)
        return stage() and all(row.status != "planned" for row in self.run.rows[start:])

    def _waits(self, stage: str, on: str) -> None:
        if self.config.dry_run:
            self.run.rows.append(Row("", "", stage, "planned", f"follows {on}"))
        else:
            self.run.rows.append(Row("", "", stage, "failed", f"{on} did not finish"))

    def preprocess(self, section: PreprocessSection) -> None:
        preprocess(self.run, self.cohorts(section.cohort, section.participant_label)[0], section.settings, self.run.out)

    def simulate(self, section: SimulateSection) -> None:
        from tasks.simulate.stage import simulate  # Loads the compiler, which no other stage's driver needs.

        out = self.folder(section.out, "simulated")
        self.simulated = (
            out if self._is_ready(partial(simulate, self.run, section, self.templates(section), out)) else None
        )

    def train_recon(self, section: ReconSection) -> None:
        cohorts, out = self.cohorts(section.cohort, section.participant_label), self.folder(section.out, "recon")
        settings = section.preprocess or self.shared_preprocess
        exams = [item.job for cohort in cohorts for item in prepare(self.run, cohort, settings, "full")]
        if exams and self._is_ready(
            partial(train, self.run, recon_plan(exams, section, settings), out, section.overwrite)
        ):
            self.trained.append(out / "model")

    def train_mapping(self, section: MappingSection) -> None:
        data, out = locate(section.data) if section.data else self.simulated, self.folder(section.out, "mapping")
        if data is None:
            self._waits("train-mapping", "the simulation")
        elif self._is_ready(
            partial(train, self.run, mapping_plan(self.dataset(data), section), out, section.overwrite)
        ):
            self.trained.append(out / "model")

    def bundles(self, stage: str, named: Sequence[str]) -> list[Bundle]:
        if not named and len(self.trained) < bool(self.config.train.recon) + bool(self.config.train.mapping):
            self._waits(stage, "the training")
        return [open_bundle(str(place)) for place in named or self.trained]

    def infer(self, section: InferSection) -> None:
        for bundle in self.bundles("infer", section.model):
            infer(self.run, self.cohorts(section.cohort, section.participant_label)[0], bundle, section, self.run.out)

    def evaluate(self, section: EvaluateSection) -> None:
        config, out = self.config, self.folder(section.out, "evaluation")
        place = section.data or (config.train.mapping and config.train.mapping.data) or self.simulated
        data = self.dataset(locate(str(place))) if place else None
        has_cohort = section.cohort or config.default_cohort
        cohort = self.cohorts(section.cohort, section.participant_label)[0] if has_cohort else None
        if section.cross_validate:
            if cohort and not section.data:
                preprocess = section.preprocess or self.shared_preprocess
                cross_validate_recon(self.run, cohort, section, section.recon, preprocess, out)
            elif data:
                cross_validate_mapping(self.run, data, section.folds, section.mapping, out)
            else:
                self._waits("cross-validate", "the simulation")
            return
        for bundle in self.bundles("evaluate", section.model):
            if bundle.task == "recon" and cohort:
                Evaluation(self.run, bundle, out).on_cohort(cohort, section.lesions)
            elif bundle.task == "mapping" and data:
                Evaluation(self.run, bundle, out).on_samples(data)
            elif bundle.task == "mapping" and config.simulate:
                self._waits("evaluate", "the simulation")
            else:
                needs = "cohort" if bundle.task == "recon" else "data"
                raise InputError(f"{bundle.location} is a {bundle.task} model, and evaluating it needs --{needs}")

    def report(self) -> None:
        if self.run.rows and not self.config.dry_run:
            from tasks.report.page import write_report

            write_report(self.run, self.config.model_dump(mode="json", exclude_none=True, exclude={"ray_jobs"}))
