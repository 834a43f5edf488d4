"""The training stages. A finished training is reused, and an unfinished one resumes."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from infra.errors import InputError
from infra.records import digest
from infra.storage import Location
from models.moled.echoes import encoded_maps, stays_distorted
from models.networks.spec import MAPPING_NETWORKS, RECON_NETWORKS
from tasks.bundle import CARD
from tasks.cohort.scans import Cohort
from tasks.preprocess.settings import PreprocessSettings
from tasks.preprocess.stage import prepare
from tasks.runner import Item, Produced, Run, Stage
from tasks.simulate.dataset import Dataset
from tasks.train.settings import MappingSettings, ReconSettings, TrainSettings

if TYPE_CHECKING:
    from tasks.train.phase import Task

VERSION = 1


@dataclass(frozen=True)
class _Training:
    run: Run
    out: Location
    card: dict[str, Any]
    task: Callable[[], "Task"]
    """Built late, since a run with nothing to do should not import torch."""

    def __call__(self, item: Item[None]) -> Produced:
        self.run.start_ray()
        from tasks.train.launch import launch

        scratch = self.run.work / f"training/{digest(item.key, self.out.url)}"
        launch(f"train {self.card['task']}", self.task(), self.card, self.out, scratch, self.run.options.workers)
        scratch.delete()
        return Produced(["model", "training.tsv"])


def _train(run: Run, out: Location, settings: TrainSettings, card: dict[str, Any], task: Callable[[], "Task"]) -> bool:
    kind = ReconSettings if card["task"] == "recon" else MappingSettings
    chosen = settings.model_dump(mode="json", include=kind.model_fields.keys() - {"overwrite"})
    key = digest(VERSION, card, chosen)
    earlier = out / "model" / CARD
    if not settings.overwrite and earlier.identity() and earlier.read_json().get("training", {}).get("key") != key:
        raise InputError(f"{out} holds a model trained with other settings or data; give --overwrite, or another OUT")
    card = card | {"training": card["training"] | {"key": key, "settings": chosen}}
    name = f"train-{card['task']}"
    stage = Stage(
        name, _Training(run, out, card, task), "inline", out, run.records_for(name, out), shows_own_progress=True
    )
    return bool(run.execute(stage, [Item("model", None, key)]))


def train_recon(
    run: Run, cohorts: Sequence[Cohort], settings: ReconSettings, preprocess: PreprocessSettings, out: Location
) -> bool:
    """Returns whether there is a bundle."""
    exams = [item.job for cohort in cohorts for item in prepare(run, cohort, preprocess, "full")]
    if not exams:
        return False
    card = {
        "task": "recon",
        "network": asdict(RECON_NETWORKS[settings.network]),
        "slices": settings.slices,
        "inputs": settings.inputs,
        "keeps_band": settings.keep_band and settings.inputs != "t1",
        "preprocess": preprocess.model_dump(mode="json", exclude={"prefer"}),
        "normalisation": "each input over its 99th percentile in the brain",
        # Bundles get passed around, so they count their exams and do not name them.
        "training": {"exams": len(exams), "exam_keys": sorted(exam.key for exam in exams)},
    }

    def task() -> "Task":
        from tasks.train.recon_data import ReconTask

        return ReconTask(settings, tuple(exam.location for exam in exams), preprocess.ratio)

    return _train(run, out, settings, card, task)


def train_mapping(run: Run, data: Dataset, settings: MappingSettings, out: Location) -> bool:
    """Returns whether there is a bundle."""
    if not encoded_maps(data.protocol):
        raise InputError(f"the echoes of {data.protocol.name} encode neither T2 nor T2*; see `quickmri protocol`")
    if all(data.validation_templates[: data.samples]):
        raise InputError(f"{data.root} holds only validation samples; simulate more")
    seen = [key for key, held_out in zip(data.template_keys, data.validation_templates, strict=True) if not held_out]
    card = {
        "task": "mapping",
        "network": asdict(MAPPING_NETWORKS[settings.network]),
        "features": settings.features,
        "maps": encoded_maps(data.protocol),
        "geometry": "distorted" if stays_distorted(data.protocol) else "undistorted",
        "normalisation": "each slice over its own brightness",
        "valid_range_s": [0.015, 0.3],
        "training": {"data": data.description, "data_key": data.key, "template_keys": seen},
        "protocol": asdict(data.protocol),
    }

    def task() -> "Task":
        from tasks.train.mapping_data import MappingTask

        return MappingTask(settings, data)

    return _train(run, out, settings, card, task)
