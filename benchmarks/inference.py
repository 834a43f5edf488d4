"""Speed of the inference engine, beside the 3 M Dense-Unet in eager single precision."""

import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import torch

from benchmarks.measure import data, main
from infra.environment import cores, keep_freed_memory, variables
from models.engine import tuned
from models.networks.spec import RECON_NETWORKS
from models.recon.network import ReconSpec, Reconstructor
from models.recon.sampling import Sampling
from models.recon.volumes import reconstruct
from tasks.methods.bundle import open_bundle

SHAPE = (260, 336, 336)
SAMPLING = Sampling.at_ratio(SHAPE, 8)


def _slices(suffix: str, count: int) -> np.ndarray:
    """Return real slices, none of them empty, since inference skips empty ones."""
    image = nib.load(data() / f"ms-raw/sub-12/ses-1/anat/sub-12_ses-1_{suffix}.nii.gz")
    slab = np.pad(image.get_fdata(dtype=np.float32)[..., 20:30].transpose(2, 0, 1), ((0, 0), (0, 80), (0, 80)))
    return np.resize(slab[:, :336, :336] / np.percentile(slab, 99), (count, *SHAPE[1:]))


def _cost(network: str, own_allocation: bool) -> dict[str, float]:
    """Return the seconds and the memory of one volume. The Dense-Unet is timed on four windows for each core."""
    if own_allocation:
        keep_freed_memory()
    count = SHAPE[0] if network == "t2-8x" else 4 * cores() + 2
    t1, fast = _slices("T1w", count), SAMPLING.zero_filled(_slices("T2w", count))
    model: Any = Reconstructor(ReconSpec(RECON_NETWORKS["dense-unet"], 3, "both", keeps_band=True)).eval()
    if network == "eager":
        model.to(memory_format=torch.contiguous_format).backbone.forward = model.backbone.layers.forward
    else:
        model = tuned(open_bundle(network).load() if network == "t2-8x" else model, "cpu")
    reconstruct(model, t1[:3], fast[:3], SAMPLING)
    start = time.perf_counter()
    reconstruct(model, t1, fast, SAMPLING)
    seconds = (time.perf_counter() - start) / (count - 2) * (SHAPE[0] - 2)
    return {"seconds": seconds, "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9}


def volume(out: Path) -> dict[str, Any]:
    """Each case has a process of its own, with torch's memory settings or with quickmri's."""
    cases = {
        "eager": ("eager", False),
        "eager_with_our_allocation": ("eager", True),
        "same_weights": ("dense-unet", True),
        "default": ("t2-8x", True),
    }
    figures = {}
    for name, (network, ours) in cases.items():
        with variables({"THP_MEM_ALLOC_ENABLE": str(int(ours))}), ProcessPoolExecutor(1, get_context("spawn")) as pool:
            figures[name] = pool.submit(_cost, network, ours).result()
        figures[name]["times_faster"] = figures["eager"]["seconds"] / figures[name]["seconds"]
    return figures


if __name__ == "__main__":
    main(volume)
