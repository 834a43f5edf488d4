"""The training stages. A finished training is reused, and an unfinished one resumes."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from infra.errors import InputError
from infra.records import digest
from infra.storage import Location
from models.networks.spec import MAPPING_NETWORKS, RECON_NETWORKS
from models.physics.echoes import encoded_maps, stays_distorted
from tasks.anatomy.prepared import PreparedExam
from tasks.anatomy.settings import PreprocessSettings
from tasks.bundle import CARD, Bundle, open_bundle
from tasks.methods.mapping.settings import MappingSettings
from tasks.methods.recon.settings import ReconSettings
from tasks.report import methods
from tasks.runner import Item, Produced, Run, Stage
from tasks.simulated_set import Dataset

if TYPE_CHECKING:
    from tasks.trainer.loop import Job

VERSION = 2
OUTPUTS = ("model", "training.tsv", "tensorboard", "samples.jpg")
_ARCHITECTURE = ("network", "slices", "inputs", "keeps_band", "features")


@dataclass(frozen=True)
class Plan:
    """A training, described without importing torch: a run with nothing to do should not wait for that."""

    card: dict[str, Any]
    arguments: tuple[Any, ...]
    """Of its task."""
    start: Bundle | None

    @property
    def key(self) -> str:
        return str(self.card["training"]["key"])

    def is_in(self, out: Location) -> bool:
        card = out / "model" / CARD
        return bool(card.identity()) and card.read_json().get("training", {}).get("key") == self.key

    def job(self, out: Location, work: Location) -> "Job":
        from tasks.methods.mapping.training import MappingTask
        from tasks.methods.recon.training import ReconTask
        from tasks.trainer.loop import Job

        task = ReconTask(*self.arguments) if self.card["task"] == "recon" else MappingTask(*self.arguments)
        # Relative to the work area's folder, so that a moved or remounted OUT finds its checkpoint.
        scratch = work / f"training/{digest(self.key, out.url.removeprefix(work.parent.url))}"
        return Job(task, self.card, out, scratch, self.start.weights if self.start else None)


def _plan(card: dict[str, Any], settings: ReconSettings | MappingSettings, *data: Any) -> Plan:
    kind = ReconSettings if card["task"] == "recon" else MappingSettings
    chosen = settings.model_dump(mode="json", include=kind.model_fields.keys() - {"overwrite", "preset", "start_from"})
    if start := open_bundle(settings.start_from) if settings.start_from else None:
        if start.task != card["task"] or start.card.get("maps", []) != list(card.get("maps", [])):
            raise InputError(f"{settings.start_from} gives other results than this training is for")
        card = card | {name: start.card[name] for name in _ARCHITECTURE if name in card}
        # What the first model saw stays marked as seen.
        seen = {
            name: [*keys, *start.card["training"][name]]
            for name, keys in card["training"].items()
            if name.endswith("_keys")
        }
        card["training"] = card["training"] | seen | {"started_from": start.card["weights_sha256"]}
        chosen = {name: value for name, value in chosen.items() if name not in (*_ARCHITECTURE, "keep_band")}
        if "slices" in card:
            settings = settings.model_copy(update={"slices": card["slices"]})
    training = card["training"] | {"key": digest(VERSION, card, chosen), "settings": chosen}
    return Plan(card | {"training": training}, (settings, *data), start)


def _validation_subjects(exams: Sequence[PreparedExam], count: int | None) -> list[str]:
    subjects = sorted({exam.subject for exam in exams}, key=digest)
    if count is None:
        count = max(1, len(subjects) // 10) if len(subjects) >= 5 else 0
    if count >= len(subjects):
        raise InputError(f"holding out {count} of {len(subjects)} subjects for validation leaves none to train on")
    return subjects[:count]


def recon_plan(exams: Sequence[PreparedExam], settings: ReconSettings, preprocess: PreprocessSettings) -> Plan:
    held_out = _validation_subjects(exams, settings.validation_subjects)
    training, validation = ([e for e in exams if (e.subject in held_out) == side] for side in (False, True))
    card = {
        "task": "recon",
        "network": asdict(RECON_NETWORKS[settings.network]),
        "slices": settings.slices,
        "inputs": settings.inputs,
        "keeps_band": settings.keep_band and settings.inputs != "t1",
        "preprocess": preprocess.model_dump(mode="json", exclude={"prefer"}),
        "normalisation": "each input over its 99th percentile in the brain",
        # Bundles get passed around, so they count their exams and do not name them.
        "training": {
            "exams": len(training),
            "validation_exams": len(validation),
            "exam_keys": sorted(exam.pair.fingerprint for exam in training + validation),
            "data_key": digest([[exam.key for exam in part] for part in (training, validation)]),
        },
    }
    return _plan(
        card, settings, preprocess, *(tuple(exam.location for exam in part) for part in (training, validation))
    )


def mapping_plan(data: Dataset, settings: MappingSettings) -> Plan:
    if not encoded_maps(data.protocol):
        raise InputError(f"the echoes of {data.protocol.name} encode neither T2 nor T2*; see `quickmri protocol`")
    if not len(data.indices(held_out=False)):
        raise InputError(f"{data.root} holds only validation samples; simulate more")
    seen = [
        template.key for template in data.templates if not template.validation and template.subject not in data.left_out
    ]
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
    return _plan(card, settings, data)


def train(run: Run, plan: Plan, out: Location, overwrite: bool) -> bool:
    """On Ray Train. Returns whether there is a bundle."""
    if not overwrite and (out / "model" / CARD).identity() and not plan.is_in(out):
        raise InputError(f"{out} holds a model trained with other settings or data; give --overwrite, or another OUT")
    name = f"train-{plan.card['task']}"

    def process(item: Item[None]) -> Produced:
        run.engines.start_ray()
        from tasks.train.launch import launch

        job = plan.job(out, run.work)
        with run.observer.progress(name, 1, counted=False) as show:
            launch(job, run.options.workers, show)
        job.scratch.delete()
        return Produced(OUTPUTS)

    stage = Stage(name, process, "inline", out, run.records_for(name, out), shows_own_progress=True)
    if not run.execute(stage, [Item("model", None, plan.key)]):
        return False
    run.describe(methods.model(plan.card))
    run.exhibit(f"Loss of {name}", out / "training.tsv")
    run.exhibit(f"Samples of {name}", out / "samples.jpg")
    return True
