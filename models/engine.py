"""Inference on whole volumes, in batches."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from models.mapping import Mapper, has_signal
from models.recon import Reconstructor, restore_band

BATCH_PIXELS = {"cpu": 2**17, "cuda": 2**22}
"""On a CPU, batches past the cache's size only slow down."""
Model = TypeVar("Model", bound=nn.Module)


def on_best_device(model: Model) -> Model:
    return model.to("cuda" if torch.cuda.is_available() else "cpu").eval()


def _in_batches(model: nn.Module, count: int, pixels: int, work: Callable[[slice, torch.device], None]) -> None:
    """Halves the batch when the GPU's memory runs out."""
    device = next(model.parameters()).device
    size, start = max(1, BATCH_PIXELS[device.type] // pixels), 0
    while start < count:
        try:
            work(slice(start, min(count, start + size)), device)
            start += size
        except torch.OutOfMemoryError:
            if size == 1:
                raise
            size //= 2


@torch.inference_mode()
def reconstruct(model: Reconstructor, t1: np.ndarray, fast: np.ndarray, lines: int) -> np.ndarray:
    """Run every window of consecutive slices, and average the windows where they overlap."""
    depth = model.spec.slices
    windows = torch.arange(max(1, len(fast) - depth + 1))[:, None] + torch.arange(depth)
    windows = windows.clamp(max=len(fast) - 1)
    counts = torch.bincount(windows.flatten())
    windows = windows[torch.from_numpy(fast.any((1, 2)))[windows].any(1)]
    total = torch.zeros(fast.shape)

    def work(batch: slice, device: torch.device) -> None:
        inputs = [torch.from_numpy(volume)[windows[batch]].to(device) for volume in (t1, fast)]
        total.index_add_(0, windows[batch].flatten(), model(*inputs, lines).flatten(0, 1).cpu())

    _in_batches(model, len(windows), fast[0].size, work)
    return (total / counts[:, None, None]).numpy()


def keep_measured_band(estimate: np.ndarray, fast: np.ndarray, lines: int) -> np.ndarray:
    return restore_band(torch.from_numpy(estimate), torch.from_numpy(fast), lines).numpy()


@torch.inference_mode()
def map_slices(model: Mapper, kspace: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Maps and their uncertainty, each (slices, maps, readout, phase), and zero where there is no signal."""
    scans = torch.from_numpy(kspace)
    results: list[Tensor] = []

    def work(batch: slice, device: torch.device) -> None:
        results.append(torch.stack(model(scans[batch].to(device))).cpu())

    _in_batches(model, len(scans), kspace[0].size, work)
    maps, uncertainty = (torch.cat(results, 1) * has_signal(scans, model.spec.protocol)).numpy()
    return maps, uncertainty
