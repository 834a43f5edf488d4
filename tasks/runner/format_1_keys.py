"""The keys under which format 1 recorded its work. They know an input by its size and date alone."""

from collections.abc import Mapping, Sequence
from typing import Any

from infra.records import digest
from infra.storage import Location

PREPROCESS_SETTINGS = (
    "recipe",
    "ratio",
    "box",
    "denoise",
    "registration",
    "brain_extraction",
    "bias_correction",
    "normalise",
)


def preprocess_settings(settings: Any) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in PREPROCESS_SETTINGS} | {"ratio": float(settings.ratio)}


def prepared_exam(inputs: Mapping[Location, str], settings: Any) -> str:
    return digest(2, [(file.name, identity) for file, identity in inputs.items()], preprocess_settings(settings))


def moled_scan(inputs: Mapping[Location, str], parts: Sequence[str], protocol_is_given: bool) -> str:
    return digest(list(inputs.values()), list(parts), protocol_is_given)


def result(scan_key: str, model_key: str) -> str:
    return digest(1, scan_key, model_key)


def template(route: str, inputs: Mapping[Location, str], echo_times: object) -> str:
    return digest(1, route, list(inputs.values()), echo_times)


def built_in_head(seed: int) -> str:
    return digest(1, seed)
