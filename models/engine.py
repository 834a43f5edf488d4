"""Inference on whole volumes, in batches."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from models.kspace import Band
from models.mapping import Mapper
from models.moled.features import has_signal
from models.recon import Reconstructor, restore_band

BATCH_PIXELS = {"cpu": 2**17, "cuda": 2**22}
"""On a CPU, batches past the cache's size only slow down."""
MIN_HEAD_SHARE = 0.05
"""Of a slice's voxels. With fewer, there is too little of a head to judge the scan by."""
Model = TypeVar("Model", Reconstructor, Mapper)


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def tuned(model: Model, device: str | None = None) -> Model:
    """For inference alone, on the best device unless one is named. The model cannot be trained or saved afterwards."""
    model.to(device or best_device()).eval().requires_grad_(False)
    model.backbone.freeze()
    return model


def _in_batches(device: torch.device, count: int, pixels: int, work: Callable[[slice], None]) -> None:
    """A batch is halved when the GPU's memory runs out. On a CPU each core takes batches of its own, since threads
    that share one wait for each other after every layer; so batches must write to different places.
    """

    @torch.inference_mode()
    def run(start: int, size: int) -> None:
        end = min(count, start + size)
        while start < end:
            try:
                work(slice(start, min(end, start + size)))
                start += size
            except torch.OutOfMemoryError:
                if size == 1:
                    raise
                size //= 2

    size, threads = max(1, BATCH_PIXELS[device.type] // pixels), torch.get_num_threads()
    if device.type != "cpu" or threads == 1 or count <= size:
        for start in range(0, count, size):
            run(start, size)
        return
    try:
        with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            list(pool.map(partial(run, size=size), range(0, count, size)))
    finally:
        torch.set_num_threads(threads)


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

    _in_batches(device, len(fast), fast[0].size, prepare)
    for first in range(apart := depth + depth % 2):  # The windows of one round share no slice.
        among = windows[first::apart]
        _in_batches(device, len(among), fast[0].size, partial(run, among, (2,) if first % 2 else ()))
    _in_batches(device, len(fast), fast[0].size, finish)
    return total.cpu().numpy()


def keep_measured_band(estimate: np.ndarray, fast: np.ndarray, band: Band) -> None:
    """In place."""
    for plane, measured in zip(torch.from_numpy(estimate), torch.from_numpy(fast), strict=True):
        plane[:] = restore_band(plane, measured, band)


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

    _in_batches(device, len(scans), kspace[0].size, work)
    present = has_signal(scans, model.spec.protocol)
    maps, uncertainty = (results * present).numpy()
    return maps, uncertainty, (novelty * (present.float().mean((1, 2, 3)) > MIN_HEAD_SHARE)).numpy()
