"""The evaluation stage: a table of scores, always with the baseline beside the model."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from infra.errors import InputError
from infra.records import Record, digest
from infra.storage import Location
from infra.tables import write_table
from tasks.bundle import Bundle
from tasks.cohort.scans import Cohort
from tasks.cohort.volumes import read_anatomy
from tasks.infer.actors import ModelUser
from tasks.infer.moled_scan import same_timing
from tasks.preprocess.prepared import PreparedExam
from tasks.preprocess.stage import prepare
from tasks.runner import Item, Produced, Run, Stage
from tasks.simulate.dataset import Dataset

VERSION = 1
MAX_SAMPLES = 1000
RECON_COLUMNS = ("scan", "trained_on", "method", "region", "psnr_db", "normalised_mae", "ssim")
MAP_COLUMNS = ("map", "method", "samples", "voxel_error", "region_error", "bias", "coverage")


class _ScoreExam(ModelUser):
    def __call__(self, item: Item[PreparedExam]) -> Produced:
        from models.metrics import normalised_mae, psnr, ssim

        exam, source = item.job.open(), item.job.pair.t2
        result, zero_filled = self.reconstruct(exam, source)
        if self.bundle.preprocess.recipe == "paper":
            truth = exam.read("t2") * exam.read("gain")
        else:
            truth = read_anatomy(source.location)[0].arranged_like(exam.grid.affine).voxels
        brain, measures = exam.read("mask"), {"psnr_db": psnr, "normalised_mae": normalised_mae, "ssim": ssim}
        trained_on = item.job.key in self.bundle.card["training"]["exam_keys"]
        rows = [
            {"scan": item.name, "trained_on": trained_on, "method": method, "region": region}
            | {name: measure(image, truth, mask) for name, measure in measures.items()}
            for region, mask in (("brain", brain), ("whole", np.ones_like(brain)))
            for method, image in (("network", result), ("zero-filled", zero_filled))
        ]
        return Produced([], {"rows": rows})


class _ScoreSamples(ModelUser):
    def __call__(self, item: Item[tuple[Dataset, np.ndarray]]) -> Produced:
        from tasks.evaluate.maps import score_maps

        return Produced([], {"rows": score_maps(self.model, *item.job)})


@dataclass(frozen=True)
class Evaluation:
    run: Run
    bundle: Bundle
    out: Location

    def _score(self, task: str, process: Any, items: list[Item[Any]], columns: tuple[str, ...]) -> None:
        stage = Stage("evaluate", process, "ray-gpu", self.out, self.run.records_for(f"evaluate-{task}", self.out))
        keyed = [replace(item, key=digest(VERSION, item.key, self.bundle.key)) for item in items]
        records: dict[str, Record] = self.run.execute(stage, keyed)
        if records and not self.run.options.dry_run:
            rows = [row for name in sorted(records) for row in records[name].figures["rows"]]
            write_table(self.out / f"scores-{task}.tsv", columns, rows)

    def on_cohort(self, cohort: Cohort) -> None:
        items = prepare(self.run, cohort, self.bundle.preprocess, "full")
        self._score("recon", _ScoreExam(self.bundle), items, RECON_COLUMNS)

    def on_samples(self, data: Dataset) -> None:
        """On the samples whose templates the model was not trained on."""
        if not same_timing(data.protocol, self.bundle.protocol):
            raise InputError(f"{data.root} is {data.protocol.name}, and the model is for {self.bundle.protocol.name}")
        trained = self.bundle.card["training"]["template_keys"]
        unseen = np.array([key not in trained for key in data.template_keys])
        indices = np.flatnonzero(unseen[np.arange(data.samples) % len(unseen)])[:MAX_SAMPLES]
        if not len(indices):
            raise InputError(f"the model was trained on every template of {data.root}")
        self._score("mapping", _ScoreSamples(self.bundle), [Item("samples", (data, indices), data.key)], MAP_COLUMNS)
