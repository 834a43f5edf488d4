"""The samples of a training set. Sample i takes template i modulo their number."""

from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from infra.arrays import Arrays
from infra.storage import Location
from models.physics.protocol import Protocol
from tasks.simulate.settings import SimulateSettings
from tasks.simulated_set import Template
from tasks.synthesis.samples import Anatomy, draw_sample
from tasks.synthesis.scanner import Sample

ORIGIN = ("template", "slice", "lesions", "phantom", "validation")
"""The parameters of a sample that say what was scanned."""
_opened = lru_cache(64)(lambda location, key: Arrays(location))


@dataclass(frozen=True)
class Generator:
    """Makes any sample of the set in `root`, from the templates that are stored there."""

    root: Location
    protocol: Protocol
    settings: SimulateSettings
    templates: tuple[Template, ...]

    def sample(self, index: int) -> Sample:
        number = index % len(self.templates)
        template = self.templates[number]
        arrays = _opened(self.root / f"templates/{template.name}.zarr", template.key)
        anatomy = Anatomy(template.slices, partial(arrays.read, "maps"), np.array(arrays.attributes["spacing_mm"]))
        sample = draw_sample(index, anatomy, self.protocol, self.settings)
        sample.parameters.update(template=number, validation=template.validation)
        return sample
