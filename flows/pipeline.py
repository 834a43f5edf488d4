"""The pipeline: which stages run, in what order, and on whose output.

cohort ─ preprocess ─┬─ train recon ─────────────┐
         simulate ───┴─ train mapping ─ bundles ─┴─ infer, evaluate
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from flows.config import (
    EvaluateSection,
    InferSection,
    MappingSection,
    PreprocessSection,
    ReconSection,
    RunConfig,
    SimulateSection,
)
from infra.environment import private_folder
from infra.errors import InputError
from infra.storage import Location, locate
from tasks.bundle import Bundle, open_bundle
from tasks.cohort.discovery import discover_all
from tasks.cohort.scans import Cohort
from tasks.evaluate.stage import Evaluation
from tasks.infer.stage import infer
from tasks.preprocess.settings import PreprocessSettings
from tasks.preprocess.stage import preprocess
from tasks.runner import Run
from tasks.simulate.dataset import open_dataset
from tasks.simulate.protocol_files import load_protocol
from tasks.status import Row
from tasks.train.stage import train_mapping, train_recon

Step = Callable[[str, Callable[[], Any]], Any]
"""Calls a stage, given its name: directly, or as a Prefect task."""


def run_pipeline(config: RunConfig, step: Step = lambda name, stage: stage()) -> list[Row]:
    with private_folder(), Run(locate(config.out), config) as run:
        stages = _Stages(config, run)
        stages.refuse_bad_inputs()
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
            self._cohorts[key] = discover_all(*key)
            for cohort in self._cohorts[key]:
                cohort.require_apart(self.run.out, self.run.work)
        return self._cohorts[key]

    def templates(self, section: SimulateSection) -> Cohort | None:
        return self.cohorts(section.templates, ())[0] if section.templates else None

    def folder(self, named: str | None, default: str) -> Location:
        return locate(named) if named else self.run.out / default

    def refuse_bad_inputs(self) -> None:
        """Before the first stage spends hours."""
        config = self.config
        for section in (config.preprocess, config.train.recon, config.infer):
            if section:
                self.cohorts(section.cohort, section.participant_label)
        if config.simulate:
            load_protocol(config.simulate.protocol)
            self.templates(config.simulate)
        for user in (config.infer, config.evaluate):
            for place in user.model if user else ():
                open_bundle(place)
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
        shared = self.config.preprocess.settings if self.config.preprocess else PreprocessSettings()
        cohorts, out = self.cohorts(section.cohort, section.participant_label), self.folder(section.out, "recon")
        if self._is_ready(partial(train_recon, self.run, cohorts, section, section.preprocess or shared, out)):
            self.trained.append(out / "model")

    def train_mapping(self, section: MappingSection) -> None:
        data, out = locate(section.data) if section.data else self.simulated, self.folder(section.out, "mapping")
        if data is None:
            self._waits("train-mapping", "the simulation")
        elif self._is_ready(partial(train_mapping, self.run, open_dataset(data), section, out)):
            self.trained.append(out / "model")

    def bundles(self, stage: str, named: Sequence[str]) -> list[Bundle]:
        if not named and len(self.trained) < bool(self.config.train.recon) + bool(self.config.train.mapping):
            self._waits(stage, "the training")
        return [open_bundle(str(place)) for place in named or self.trained]

    def infer(self, section: InferSection) -> None:
        for bundle in self.bundles("infer", section.model):
            infer(self.run, self.cohorts(section.cohort, section.participant_label)[0], bundle, section, self.run.out)

    def evaluate(self, section: EvaluateSection) -> None:
        data = section.data or (self.config.train.mapping and self.config.train.mapping.data) or self.simulated
        for bundle in self.bundles("evaluate", section.model):
            evaluation = Evaluation(self.run, bundle, self.folder(section.out, "evaluation"))
            if bundle.task == "recon" and (section.cohort or self.config.default_cohort):
                evaluation.on_cohort(self.cohorts(section.cohort, section.participant_label)[0])
            elif bundle.task == "mapping" and data:
                evaluation.on_samples(open_dataset(locate(str(data))))
            else:
                needs = "cohort" if bundle.task == "recon" else "data"
                raise InputError(f"{bundle.location} is a {bundle.task} model, and evaluating it needs --{needs}")
