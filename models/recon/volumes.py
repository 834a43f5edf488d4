"""Reconstruction of whole volumes, window by window. Volumes have the shape (slices, readout, phase)."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from models.engine import in_batches
from models.recon.cascade import Cascade
from models.recon.consistency import measured_band, missing_band, restore_band
from models.recon.network import Reconstructor
from models.recon.sampling import Sampling

ReconModel = Cascade | Reconstructor
STRIDE = 2
"""The cascade's windows start this many slices apart."""
EMPTY_MARGIN = 8
"""The cascade skips rows that lie further than this from any signal."""


class VolumeEstimate(NamedTuple):
    image: np.ndarray
    half_width: np.ndarray | None
    """Half the width of the 90% interval. Only the cascade estimates it."""


def _windows(fast: Tensor, depth: int, stride: int) -> tuple[Tensor, Tensor]:
    """Return the slices of each window that has signal, and the number of windows that hold each slice."""
    last = max(0, len(fast) - depth)
    firsts = torch.tensor([*range(0, last, stride), last], device=fast.device)
    windows = (firsts[:, None] + torch.arange(depth, device=fast.device)).clamp(max=len(fast) - 1)
    return windows[(fast.amax((1, 2)) > 0)[windows].any(1)], torch.bincount(windows.flatten())[:, None, None]


def _in_one_pass(model: Reconstructor, t1: Tensor, fast: Tensor, sampling: Sampling) -> VolumeEstimate:
    device, pixels = model.device, fast[0].numel()
    channels = torch.empty((len(fast), model.inputs, *fast.shape[1:]), dtype=model.backbone.dtype, device=device)
    total = torch.zeros_like(fast)
    windows, counts = _windows(fast, model.slices, 1)

    def prepare(part: slice) -> None:
        channels[part] = torch.stack(model.channels(t1[part], fast[part], sampling), 1)

    def run(among: Tensor, mirrored: tuple[int, ...], part: slice) -> None:
        inputs = channels[among[part]].transpose(1, 2).flatten(1, 2)
        outputs = model.backbone(inputs.flip(mirrored) if mirrored else inputs)
        total.index_add_(0, among[part].flatten(), (outputs.flip(mirrored) if mirrored else outputs).flatten(0, 1))

    def finish(part: slice) -> None:
        total[part] = model.image(total[part] / counts[part], fast[part], sampling)

    in_batches(device, len(fast), pixels, prepare)
    for first in range(apart := model.slices + model.slices % 2):  # The windows of one round share no slice.
        among = windows[first::apart]
        in_batches(device, len(among), pixels, partial(run, among, (2,) if first % 2 else ()))
    in_batches(device, len(fast), pixels, finish)
    return VolumeEstimate(total.cpu().numpy(), None)


def _rows_with_signal(windows: Tensor, sampling: Sampling) -> tuple[slice, Sampling]:
    """Return the part of the readout that is worth computing. With whole lines, any part is a scan of its own."""
    if sampling.is_box:
        return slice(None), sampling
    filled = windows.amax((0, 1, 3)).nonzero()
    start = max(0, int(filled[0]) - EMPTY_MARGIN)
    # Few different heights keep the convolutions' compiled kernels few.
    stop = min(windows.shape[2], start + (int(filled[-1]) + EMPTY_MARGIN - start + 16) // 16 * 16)
    return slice(start, stop), Sampling.central((stop - start, windows.shape[3]), len(sampling.lines))


def _in_cascade(model: Cascade, t1: Tensor, fast: Tensor, sampling: Sampling) -> VolumeEstimate:
    device, pixels = model.device, fast[0].numel()
    image, half_width = torch.zeros_like(fast), torch.zeros_like(fast)
    windows, counts = _windows(fast, model.slices, STRIDE)

    def run(among: Tensor, mirrored: tuple[int, ...], part: slice) -> None:
        guides, scans = t1[among[part]], fast[among[part]]
        rows, cropped = _rows_with_signal(scans, sampling)
        estimate = model(guides[:, :, rows].flip(mirrored), scans[:, :, rows].flip(mirrored), cropped)
        for total, values in zip((image, half_width), estimate, strict=True):
            total[:, rows].index_add_(0, among[part].flatten(), values.flip(mirrored).flatten(0, 1))

    def finish(part: slice) -> None:
        detail = missing_band(image[part] / counts[part], sampling)
        image[part] = detail + measured_band(fast[part], detail, sampling)
        half_width[part] /= counts[part]

    for first in range(apart := model.slices + model.slices % 2):  # The windows of one round share no slice.
        among = windows[first::apart]
        in_batches(device, len(among), pixels, partial(run, among, (2, 3) if first % 2 else ()))
    in_batches(device, len(fast), pixels, finish)
    return VolumeEstimate(image.cpu().numpy(), half_width.cpu().numpy())


@torch.inference_mode()
def reconstruct(model: ReconModel, t1: np.ndarray, fast: np.ndarray, sampling: Sampling) -> VolumeEstimate:
    """Run overlapping windows of consecutive slices, and average them where they overlap.

    Every other window is mirrored, which averages out some of the network's error at no cost.
    """
    guide, scan = (torch.from_numpy(volume).to(model.device) for volume in (t1, fast))
    if isinstance(model, Cascade):
        return _in_cascade(model, guide, scan, sampling)
    return _in_one_pass(model, guide, scan, sampling)


def keep_measured_band(model: ReconModel, estimate: np.ndarray, fast: np.ndarray, sampling: Sampling) -> None:
    """Replace, in place, the estimate's measured band by the scan's."""
    for plane, measured in zip(torch.from_numpy(estimate), torch.from_numpy(fast), strict=True):
        plane[:] = restore_band(plane, measured, sampling, whole=isinstance(model, Cascade))
