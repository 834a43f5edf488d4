"""Mapping of all the slices of a scan."""

import numpy as np
import torch

from models.engine import in_batches
from models.mapping.features import has_signal
from models.mapping.network import Mapper

MIN_HEAD_SHARE = 0.05
"""Of a slice's voxels. With fewer, there is too little of a head to judge the scan by."""


@torch.inference_mode()
def map_slices(model: Mapper, kspace: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Maps and their uncertainty, each (slices, maps, readout, phase), and how unfamiliar each slice is.

    All are zero where there is no signal.
    """
    scans, device = torch.from_numpy(kspace), model.backbone.device
    results = torch.empty((2, len(scans), len(model.maps), *scans.shape[-2:]))
    novelty = torch.empty(len(scans))

    def work(batch: slice) -> None:
        results[:, batch] = torch.stack(model(part := scans[batch].to(device)))
        novelty[batch] = model.familiarity(part)

    in_batches(device, len(scans), kspace[0].size, work)
    present = has_signal(scans, model.spec.protocol)
    maps, uncertainty = (results * present).numpy()
    return maps, uncertainty, (novelty * (present.float().mean((1, 2, 3)) > MIN_HEAD_SHARE)).numpy()
