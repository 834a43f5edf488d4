"""Mapping all the slices of a scan."""

from typing import NamedTuple

import numpy as np
import torch

from models.engine import in_batches
from models.mapping.features import has_signal
from models.mapping.network import Mapper

MIN_HEAD_SHARE = 0.05
"""A slice with signal in less than this share of its voxels shows too little of a head to judge the scan by."""


class MappedSlices(NamedTuple):
    """What a model makes of a scan. All values are zero where there is no signal."""

    maps: np.ndarray
    """The relaxation times in seconds, with shape (slices, maps, readout, phase)."""
    half_widths: np.ndarray
    """Half the width of their 90% intervals, in seconds."""
    distances: np.ndarray
    """Each slice's distance from the training scans, as `Familiarity` measures it."""


@torch.inference_mode()
def map_slices(model: Mapper, kspace: np.ndarray) -> MappedSlices:
    """Map complex k-space of shape (slices, trains, readout, phase)."""
    scans, device = torch.from_numpy(kspace), model.backbone.device
    results = torch.empty((2, len(scans), len(model.maps), *scans.shape[-2:]))
    distances = torch.empty(len(scans))

    def work(batch: slice) -> None:
        results[:, batch] = torch.stack(model(part := scans[batch].to(device)))
        distances[batch] = model.familiarity(part)

    in_batches(device, len(scans), kspace[0].size, work)
    present = has_signal(scans, model.spec.protocol)
    maps, half_widths = (results * present).numpy()
    return MappedSlices(maps, half_widths, (distances * (present.float().mean((1, 2, 3)) > MIN_HEAD_SHARE)).numpy())
