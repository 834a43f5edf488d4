"""Simulated sets of format 1. They are used as they are. They cannot grow, since the simulator has changed since."""

from collections.abc import Mapping
from typing import Any

from infra.storage import Location
from models.physics.protocol import Protocol
from tasks.simulated_set import MANIFEST

_DEFAULTS = {"lesion_share": 0.5, "phantom_share": 0.1, "vary_contrast": True, "seed": 0}
_DEFAULT_NONIDEALITIES = {
    "noise": [0.001, 0.05],
    "b1": [0.7, 1.3],
    "b0_hz": [-100, 100],
    "b0_texture_hz": [0, 2],
    "pulse_phase_deg": [-30, 30],
    "shift_error": [-0.05, 0.05],
    "echo_offset": [-3, 3],
    "velocity_cm_s": [-10, 10],
    "rotation_deg_s": [-50, 50],
    "translating_share": 0.3,
    "rotating_share": 0.1,
    "time_bandwidth": [2, 8],
    "through_slice_hz": [-15, 15],
    "receive_phase_rad": [0, 2],
    "shading": [0, 0.5],
    "ghost_samples": [-0.7, 0.7],
    "ghost_share": 0.3,
    "fat": [0, 0.15],
    "fat_hz": -440,
    "repetition_s": [2, 10],
}


def was_made_by(root: Location, protocol: Protocol, given: Mapping[str, Any], template_keys: Mapping[str, str]) -> bool:
    """Return whether the same command made the finished set in `root`, and that set has enough samples.

    `given` holds only the settings that the user gave, as JSON values, since the defaults may have changed.
    """
    manifest = (root / MANIFEST).read_json()
    settings = {name: given.get(name, default) for name, default in _DEFAULTS.items()}
    settings["nonidealities"] = _DEFAULT_NONIDEALITIES | given.get("nonidealities", {})
    return (
        manifest["settings"] == settings
        and manifest["samples"] >= given["samples"]
        and Protocol.from_json(manifest["protocol"]) == protocol
        and all(template_keys.get(each["name"]) == each["key"] for each in manifest["templates"])
        and len(manifest["templates"]) == len(template_keys)
    )
