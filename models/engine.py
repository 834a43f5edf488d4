"""Running a model for inference: on which device, in which precision, and in batches of what size."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import nn

from models.networks.backbone import Backbone

BATCH_PIXELS = {"cpu": 2**17, "cuda": 2**22}
"""The pixels of one batch. On a CPU, batches that outgrow the cache are slower. When a device's memory runs out,
its entry is lowered for the rest of the process."""
Model = TypeVar("Model", bound=nn.Module)


def best_device() -> torch.device:
    """Return the GPU if torch can use CUDA here, and otherwise the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def tuned(model: Model, device: str | None = None) -> Model:
    """Prepare a model in place for inference, on the best device unless one is named.

    Afterwards it can be neither trained nor saved.
    """
    model.to(device or best_device()).eval().requires_grad_(False)
    for backbone in [module for module in model.modules() if isinstance(module, Backbone)]:
        backbone.freeze()
    return model


def in_batches(device: torch.device, count: int, pixels: int, work: Callable[[slice], None]) -> None:
    """Call `work` with slices that together cover `count` images of `pixels` pixels each.

    A batch that runs out of memory is halved, and so are all later ones. On a CPU each core takes batches of its own,
    since threads that share a batch wait for each other after every layer. Batches must therefore write to different
    places.
    """

    def batch_size() -> int:
        return max(1, BATCH_PIXELS[device.type] // pixels)

    @torch.inference_mode()
    def run(start: int, end: int) -> None:
        while start < end:
            size = min(batch_size(), end - start)
            try:
                work(slice(start, start + size))
                start += size
            except torch.OutOfMemoryError:
                if size == 1:
                    raise
                BATCH_PIXELS[device.type] = size // 2 * pixels

    size, threads = batch_size(), torch.get_num_threads()
    if device.type != "cpu" or threads == 1 or count <= size:
        run(0, count)
        return
    try:
        with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            list(pool.map(lambda start: run(start, min(count, start + size)), range(0, count, size)))
    finally:
        torch.set_num_threads(threads)
