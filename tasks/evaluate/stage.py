"""The evaluation of a given bundle, always with the baseline beside it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from infra.errors import InputError
from infra.records import digest
from infra.storage import Location, locate
from models.networks.spec import RECON_NETWORKS
from tasks.anatomy.settings import PreprocessSettings
from tasks.bundle import Bundle
from tasks.cohort.scans import Cohort, Exam
from tasks.evaluate.tables import write_map_table, write_recon_tables
from tasks.infer.actors import ModelUser
from tasks.methods.recon.scoring import Case, ScoreExam, lesion_masks
from tasks.preprocess.stage import prepare
from tasks.protocols.comparison import same_timing
from tasks.report import methods
from tasks.runner import Item, Produced, Run, Stage
from tasks.simulated_set import Dataset

VERSION = 1
MAX_SAMPLES = 1000


@dataclass(frozen=True)
class ScoreSamples(ModelUser):
    out: Location
    folder: str = "figures"

    def __call__(self, item: Item[tuple[Dataset, np.ndarray]]) -> Produced:
        from tasks.methods.mapping.scoring import samples_sheet, score_maps

        picture = f"{self.folder}/samples.jpg"
        with self.model() as model:
            (self.out / picture).write(samples_sheet(model, *item.job))
            return Produced([picture], {"rows": score_maps(model, *item.job)})


def cases(run: Run, cohort: Cohort, preprocess: PreprocessSettings, lesions: str | None) -> list[Item[Case]]:
    """The cohort's full exams, preprocessed, with their lesion masks."""
    masks = lesion_masks(locate(lesions) if lesions else cohort.root)
    if lesions and not masks:
        raise InputError(f"{lesions} holds no sub-*_*lesion*.nii[.gz]")
    items = []
    for item in prepare(run, cohort, preprocess, "full"):
        own = masks.get(Exam(item.subject, item.session).name, {})
        key = digest(VERSION, item.key, list(own.values()))
        items.append(Item(item.name, Case(item.job, own), key, own, item.subject, item.session))
    return items


def variant_of(card: dict[str, Any]) -> dict[str, Any]:
    names = (name for name, spec in RECON_NETWORKS.items() if list(spec.widths) == list(card["network"]["widths"]))
    return {
        "network": next(names, card["network"]["kind"]),
        "inputs": card["inputs"],
        "ratio": card["preprocess"]["ratio"],
    }


@dataclass(frozen=True)
class Evaluation:
    run: Run
    bundle: Bundle
    out: Location

    def _rows(self, process: Any, items: list[Item[Any]]) -> list[dict[str, Any]]:
        self.run.describe(methods.model(self.bundle.card))
        stage = Stage(
            "evaluate", process, "ray-gpu", self.out, self.run.records_for(f"evaluate-{self.bundle.task}", self.out)
        )
        records = self.run.execute(stage, [replace(item, key=digest(item.key, self.bundle.key)) for item in items])
        return [row for name in sorted(records) for row in records[name].figures.get("rows", ())]

    def on_cohort(self, cohort: Cohort, lesions: str | None) -> None:
        rows = self._rows(ScoreExam(self.bundle, self.out), cases(self.run, cohort, self.bundle.preprocess, lesions))
        if rows and not self.run.options.dry_run:
            variant = variant_of(self.bundle.card)
            write_recon_tables(self.run, self.out, [row | variant for row in rows], variant)

    def on_samples(self, data: Dataset) -> None:
        """On the samples whose templates the model was not trained on."""
        if not same_timing(data.protocol, self.bundle.protocol):
            raise InputError(f"{data.root} is {data.protocol.name}, and the model is for {self.bundle.protocol.name}")
        trained = self.bundle.card["training"]["template_keys"]
        if not len(indices := data.where(lambda template: template.key not in trained)[:MAX_SAMPLES]):
            raise InputError(f"the model was trained on every template of {data.root}")
        rows = self._rows(
            ScoreSamples(self.bundle, self.out), [Item("samples", (data, indices), digest(VERSION, data.key))]
        )
        if rows and not self.run.options.dry_run:
            write_map_table(self.run, self.out, rows)
            self.run.exhibit("Unseen simulated scans", self.out / "figures/samples.jpg")
