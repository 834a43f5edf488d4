"""Mapping all the slices of a scan."""

from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from models.engine import BATCH_PIXELS, in_batches
from models.mapping.features import has_signal
from models.mapping.network import Mapper

MIN_HEAD_SHARE = 0.05
"""A slice with signal in less than this share of its voxels shows too little of a head to judge the scan by."""
MIN_BRAIN_LOG_ODDS = -1.5
"""This is below zero because lost cortex costs more than a rim of skull."""


class MappedSlices(NamedTuple):
    """What a model makes of a scan. All values are zero where nothing was mapped."""

    maps: np.ndarray
    """The relaxation times in seconds, with shape (slices, maps, readout, phase)."""
    half_widths: np.ndarray
    """Half the width of their 90% intervals, in seconds."""
    distances: np.ndarray
    """Each slice's distance from the training scans, as `Familiarity` measures it."""
    fields: np.ndarray | None
    """From a refinement: M0 in the scan's units, and B0 in Hz, as (slices, 2, readout, phase)."""


def _where_mapped(model: Mapper, scans: Tensor, log_odds: Tensor) -> Tensor:
    """Mark the voxels that get a value: those with signal, or the whole brain if the model finds it."""
    present = has_signal(scans, model.spec.protocol)
    if not model.spec.finds_brain:
        return present
    brains = (present & (log_odds > MIN_BRAIN_LOG_ODDS))[:, 0].numpy()
    return torch.from_numpy(np.stack([ndimage.binary_fill_holes(brain) for brain in brains]))[:, None]


@torch.inference_mode()
def map_slices(model: Mapper, kspace: np.ndarray) -> MappedSlices:
    """Map complex k-space of shape (slices, trains, readout, phase)."""
    spec, scans, device = model.spec, torch.from_numpy(kspace), model.backbone.device
    outputs, distances = torch.empty((len(scans), model.outputs, *scans.shape[-2:])), torch.empty(len(scans))

    def work(batch: slice) -> None:
        outputs[batch] = torch.cat(model(part := scans[batch].to(device)), 1)
        distances[batch] = model.familiarity(part)

    in_batches(device, len(scans), kspace[0].size, work)
    maps, errors, log_odds = outputs.split([len(model.maps), len(model.maps), int(spec.finds_brain)], 1)
    mapped, fields = _where_mapped(model, scans, log_odds), None
    if spec.refinement_steps:
        from models.mapping.refinement import refine

        fields = torch.zeros((len(scans), 2, *scans.shape[-2:]))

        def refine_slices(batch: slice) -> None:
            for n in range(len(scans))[batch]:
                start = dict(zip(model.maps, maps[n], strict=True))
                refined = refine(scans[n], spec.protocol, start, errors[n], mapped[n, 0], spec.refinement_steps)
                maps[n], fields[n] = refined.maps, refined.fields * mapped[n]

        in_batches(torch.device("cpu"), len(scans), BATCH_PIXELS["cpu"], refine_slices)
    shows_head = mapped.float().mean((1, 2, 3)) > MIN_HEAD_SHARE
    return MappedSlices(
        (maps * mapped).numpy(),
        (model.half_widths(maps, errors) * mapped).numpy(),
        (distances * shows_head).numpy(),
        None if fields is None else fields.numpy(),
    )
