"""Inference on whole volumes, in batches."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import torch

from models.mapping.network import Mapper
from models.recon.network import Reconstructor

BATCH_PIXELS = {"cpu": 2**17, "cuda": 2**22}
"""On a CPU, batches past the cache's size only slow down."""
Model = TypeVar("Model", Reconstructor, Mapper)


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def tuned(model: Model, device: str | None = None) -> Model:
    """For inference alone, on the best device unless one is named. The model cannot be trained or saved afterwards."""
    model.to(device or best_device()).eval().requires_grad_(False)
    model.backbone.freeze()
    return model


def in_batches(device: torch.device, count: int, pixels: int, work: Callable[[slice], None]) -> None:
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
