"""A simulated training set as it is stored: `samples.zarr`, and the manifest that says it is complete."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from infra.errors import InputError
from infra.records import require_format
from infra.storage import Location, size_of
from models.physics.protocol import Protocol

if TYPE_CHECKING:
    from infra.arrays import Arrays

FORMAT = 2
SHARD = 50
STORE = "samples.zarr"
MANIFEST = "simulation.json"


@dataclass(frozen=True)
class Template:
    name: str
    subject: str
    key: str
    slices: int
    validation: bool
    format_1_key: str = ""
    """The key by which a bundle of format 1 knows this template, if that is another."""


@dataclass(frozen=True)
class SimulatedSet:
    root: Location
    key: str
    samples: int
    protocol: Protocol
    templates: tuple[Template, ...]
    """Sample i takes template i modulo their number."""
    description: dict[str, Any]
    manifest_file: dict[Location, str]
    """The manifest with its identity, by which a training notices that the set was replaced meanwhile."""
    left_out: frozenset[str] = frozenset()
    """Subjects that are for neither training nor validation."""

    @cached_property
    def arrays(self) -> "Arrays":
        from infra.arrays import Arrays  # A run with nothing to do need not load zarr.

        return Arrays(self.root / STORE)

    def where(self, chosen: Callable[[Template], bool]) -> np.ndarray:
        """The samples of the chosen templates."""
        return np.flatnonzero(np.resize([chosen(template) for template in self.templates], self.samples))

    def indices(self, held_out: bool) -> np.ndarray:
        return self.where(lambda template: template.validation == held_out and template.subject not in self.left_out)

    def read(self, name: str, indices: np.ndarray) -> np.ndarray:
        return self.arrays.read(name, indices)


def open_simulated_set(root: Location) -> SimulatedSet:
    if not (identity := (root / MANIFEST).identity()):
        raise InputError(f"{root} holds no finished simulation; run `quickmri simulate` on it to the end")
    manifest, manifest_file = (root / MANIFEST).read_json(), {root / MANIFEST: identity}
    require_format(manifest.get("format"), FORMAT, root / MANIFEST)
    # A missing chunk would read as zeros. Sizes, unlike identities, survive a copy to another place.
    stored = {path: str(size_of(found)) for path, found in (root / STORE).files().items()}
    for path, size in manifest["files"].items():
        if stored.get(path) != size:
            raise InputError(f"{root / STORE / path} is missing or damaged; run `quickmri simulate` again")
    templates = tuple(Template(**template) for template in manifest["templates"])
    description = {"samples": manifest["samples"], "templates": len(templates), "settings": manifest["settings"]}
    protocol = Protocol.from_json(manifest["protocol"])
    return SimulatedSet(root, manifest["key"], manifest["samples"], protocol, templates, description, manifest_file)
