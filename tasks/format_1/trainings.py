"""The key that format 1 gave a training. It marks a finished model, and names the folder of an unfinished one."""

from dataclasses import dataclass
from typing import Any

from infra.records import digest
from infra.storage import Location, size_of
from models.networks.spec import MAPPING_NETWORKS, RECON_NETWORKS
from models.physics.echoes import stays_distorted, varying_decays
from tasks.runner import format_1_keys
from tasks.simulated_set import MANIFEST

_ANY_TRAINING = {"steps": None, "minutes": None, "epochs": None, "seed": 0, "batch": 8, "network": "compact"} | {
    "optimiser": "muon",
    "learning_rate": 0.004,
    "schedule": "decay",
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "recon": _ANY_TRAINING
    | {"slices": 3, "inputs": "both", "keep_band": True, "augment": True, "caution": 10.0, "validation_subjects": None},
    "mapping": _ANY_TRAINING | {"features": "echoes", "pretrain": False, "pretrain_share": 0.1},
}
_ARCHITECTURE = ("network", "slices", "inputs", "keeps_band", "features")


@dataclass(frozen=True)
class EarlierTraining:
    key: str
    settings: dict[str, Any]
    """All settings, with the defaults of that release."""

    def scratch(self, out: Location, work: Location) -> str:
        return f"training/{digest(self.key, out.url.removeprefix(work.parent.url))}"


def _network(spec: Any) -> dict[str, Any]:
    return {name: getattr(spec, name) for name in ("kind", "widths", "depth", "growth")}


def exam_key(t2: Any) -> str:
    """Return the key by which a card of format 1 knows a T2w that it was trained on: its name and its size."""
    return digest(t2.stem(), str(size_of(t2.identity)))


def _recon_card(chosen: dict[str, Any], data: Any, needs: Any) -> dict[str, Any]:
    subjects, count = sorted({need.subject for need in needs}, key=digest), chosen["validation_subjects"]
    held_out = subjects[: (max(1, len(subjects) // 10) if len(subjects) >= 5 else 0) if count is None else count]
    parts = [[need.format_1_key for need in needs if (need.subject in held_out) == side] for side in (False, True)]
    return {
        "task": "recon",
        "network": _network(RECON_NETWORKS[chosen["network"]]),
        "slices": chosen["slices"],
        "inputs": chosen["inputs"],
        "keeps_band": chosen["keep_band"] and chosen["inputs"] != "t1",
        "preprocess": format_1_keys.preprocess_settings(data.preprocess),
        "normalisation": "each input over its 99th percentile in the brain",
        "training": {
            "exams": len(parts[0]),
            "validation_exams": len(parts[1]),
            "exam_keys": sorted(exam_key(need.job.pair.t2) for need in needs),
            "data_key": digest(parts),
        },
    }


def _mapping_card(chosen: dict[str, Any], data: Any, _: Any) -> dict[str, Any]:
    seen = [each.key for each in data.templates if not each.validation and each.subject not in data.left_out]
    return {
        "task": "mapping",
        "network": _network(MAPPING_NETWORKS[chosen["network"]]),
        "features": chosen["features"],
        "maps": varying_decays(data.protocol),
        "geometry": "distorted" if stays_distorted(data.protocol) else "undistorted",
        "normalisation": "each slice over its own brightness",
        "valid_range_s": [0.015, 0.3],
        "training": {"data": data.description, "data_key": data.key, "template_keys": seen},
        "protocol": (data.root / MANIFEST).read_json()["protocol"],
    }


def earlier_training(
    method: str, settings: Any, data: Any, needs: Any, start: Location | None
) -> EarlierTraining | None:
    """Return what format 1 made of the same command, or None if it had no such command."""
    given = settings.model_dump(mode="json", exclude_unset=True, exclude={"overwrite", "preset", "start_from"})
    if method not in _DEFAULTS or not given.keys() <= _DEFAULTS[method].keys():
        return None
    chosen = every_setting = _DEFAULTS[method] | given
    card = (_recon_card if method == "recon" else _mapping_card)(chosen, data, needs)
    if start:
        first = (start / "bundle.json").read_json()
        if first["format"] != 1 or first["task"] != method:
            return None
        card |= {name: first[name] for name in _ARCHITECTURE if name in card}
        own = card["training"]
        seen = {name: [*own[name], *first["training"][name]] for name in own if name.endswith("_keys")}
        card["training"] = own | seen | {"started_from": first["weights_sha256"]}
        chosen = {name: value for name, value in chosen.items() if name not in (*_ARCHITECTURE, "keep_band")}
    return EarlierTraining(digest(2, card, chosen), every_setting)
