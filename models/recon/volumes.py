"""Reconstruction of whole volumes, window by window."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from models.engine import in_batches
from models.recon.network import Reconstructor, restore_band
from models.recon.sampling import Band


@torch.inference_mode()
def reconstruct(model: Reconstructor, t1: np.ndarray, fast: np.ndarray, band: Band) -> np.ndarray:
    """Run every window of consecutive slices, and average the windows where they overlap.

    Every other window is mirrored, which averages out some of the network's error at no cost.
    """
    device, depth = model.backbone.device, model.spec.slices
    volumes = [torch.from_numpy(volume).to(device) for volume in (t1, fast)]
    channels = torch.empty((len(fast), model.inputs, *fast.shape[1:]), dtype=model.backbone.dtype, device=device)
    total = torch.zeros(fast.shape, device=device)
    windows = (torch.arange(max(1, len(fast) - depth + 1))[:, None] + torch.arange(depth)).clamp(max=len(fast) - 1)
    counts = torch.bincount(windows.flatten()).to(device)
    windows = windows[torch.from_numpy(fast.any((1, 2)))[windows].any(1)].to(device)

    def prepare(part: slice) -> None:
        channels[part] = torch.stack(model.channels(volumes[0][part], volumes[1][part], band), 1)

    def run(among: Tensor, mirrored: tuple[int, ...], part: slice) -> None:
        chosen = among[part]
        inputs = channels[chosen].transpose(1, 2).flatten(1, 2)
        outputs = model.backbone(inputs.flip(mirrored) if mirrored else inputs)
        total.index_add_(0, chosen.flatten(), (outputs.flip(mirrored) if mirrored else outputs).flatten(0, 1))

    def finish(part: slice) -> None:
        total[part] = model.image(total[part] / counts[part, None, None], volumes[1][part], band)

    in_batches(device, len(fast), fast[0].size, prepare)
    for first in range(apart := depth + depth % 2):  # The windows of one round share no slice.
        among = windows[first::apart]
        in_batches(device, len(among), fast[0].size, partial(run, among, (2,) if first % 2 else ()))
    in_batches(device, len(fast), fast[0].size, finish)
    return total.cpu().numpy()


def keep_measured_band(estimate: np.ndarray, fast: np.ndarray, band: Band) -> None:
    """In place."""
    for plane, measured in zip(torch.from_numpy(estimate), torch.from_numpy(fast), strict=True):
        plane[:] = restore_band(plane, measured, band)
