"""Sample i of a training set."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from infra.arrays import Arrays
from infra.storage import Location
from models.physics.protocol import Protocol
from tasks.simulate.settings import SimulateSettings
from tasks.simulated_set import Template
from tasks.synthesis.scanner import Sample, grid_for, scan
from tasks.synthesis.tissue import add_lesions, pose, random_tubes, vary_contrast

ORIGIN = ("template", "slice", "lesions", "phantom", "validation")
_opened = lru_cache(64)(lambda location, key: Arrays(location))


@dataclass(frozen=True)
class Generator:
    root: Location
    protocol: Protocol
    settings: SimulateSettings
    templates: tuple[Template, ...]

    def sample(self, index: int) -> Sample:
        # Separate streams keep the anatomy the same when only the scanner's settings change.
        anatomy, contrast, scanner = np.random.default_rng([self.settings.seed, index]).spawn(3)
        number = index % len(self.templates)
        template = self.templates[number]
        arrays = _opened(self.root / f"templates/{template.name}.zarr", template.key)
        level = int(anatomy.integers(template.slices))
        spacing, extent = np.array(arrays.attributes["spacing_mm"]), np.array(self.protocol.field_of_view) * 1e3
        tissue = pose(anatomy, arrays.read("maps", level), spacing, grid_for(self.protocol), extent)
        if self.settings.vary_contrast:
            tissue = vary_contrast(contrast, tissue)
        if lesions := anatomy.random() < self.settings.lesion_share:
            tissue = add_lesions(anatomy, tissue)
        if phantom := self.settings.vary_contrast and anatomy.random() < self.settings.phantom_share:
            tissue = random_tubes(anatomy, grid_for(self.protocol))
        sample = scan(scanner, self.protocol, tissue, self.settings.nonidealities)
        sample.parameters.update(zip(ORIGIN, (number, level, lesions, phantom, template.validation), strict=True))
        return sample
