"""One random sample: a slice of a template, with a pose, a contrast and lesions of its own, and a scan of it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from models.physics.protocol import Protocol
from tasks.synthesis.scanner import Sample, grid_for, scan
from tasks.synthesis.settings import SampleSettings
from tasks.synthesis.tissue import add_lesions, pose, random_tubes, vary_contrast


@dataclass(frozen=True)
class Anatomy:
    """The slices of one template."""

    slices: int
    read_slice: Callable[[int], np.ndarray]
    """Returns the maps of a slice, as `pose` takes them."""
    spacing_mm: np.ndarray


def draw_sample(index: int, anatomy: Anatomy, protocol: Protocol, settings: SampleSettings) -> Sample:
    """Simulate the sample with an index. Its parameters gain `slice`, `lesions` and `phantom`."""
    # Separate streams keep the anatomy the same when only the scanner's settings change.
    shapes, contrast, scanner = np.random.default_rng([settings.seed, index]).spawn(3)
    level, grid = int(shapes.integers(anatomy.slices)), grid_for(protocol)
    tissue = pose(shapes, anatomy.read_slice(level), anatomy.spacing_mm, grid, np.array(protocol.field_of_view) * 1e3)
    if settings.vary_contrast:
        tissue = vary_contrast(contrast, tissue)
    if lesions := shapes.random() < settings.lesion_share:
        tissue = add_lesions(shapes, tissue)
    if phantom := settings.vary_contrast and shapes.random() < settings.phantom_share:
        tissue = random_tubes(shapes, grid)
    sample = scan(scanner, protocol, tissue, settings.nonidealities)
    sample.parameters.update(slice=level, lesions=lesions, phantom=phantom)
    return sample
