"""Speed of the inference engine, beside the 3 M Dense-Unet in eager single precision."""

import resource
import time
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import torch

from benchmarks.measure import data, main
from infra.environment import keep_freed_memory
from models.engine import reconstruct, tuned
from models.kspace import central_band, under_sampled
from models.metrics import psnr
from models.networks.spec import RECON_NETWORKS
from models.recon import ReconLoss, ReconSpec, Reconstructor
from models.training import Trainer
from tasks.bundle import open_bundle

SHAPE = (260, 336, 336)
SLAB = 7
"""Slices that the Dense-Unet is timed on."""
BAND = central_band(SHAPE, 8, box=False)


def _timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def _slab(suffix: str) -> np.ndarray:
    """Real slices with no empty one, since those are skipped."""
    voxels = nib.load(data() / f"ms-raw/sub-12/ses-1/anat/sub-12_ses-1_{suffix}.nii.gz").get_fdata(dtype=np.float32)
    slab = np.pad(voxels[..., 20 : 20 + SLAB].transpose(2, 0, 1), ((0, 0), (0, 80), (0, 80)))[:, :336, :336]
    return slab / np.percentile(slab, 99)


def volume(out: Path) -> dict[str, Any]:
    t1, t2 = _slab("T1w"), _slab("T2w")
    fast, windows = under_sampled(t2, BAND), SHAPE[0] - 2
    torch.manual_seed(0)
    dense = Reconstructor(ReconSpec(RECON_NETWORKS["dense-unet"], 3, "both", keeps_band=True))
    trainer = Trainer(ReconLoss(dense), "muon", 2e-3, "constant")
    for step in range(25):  # An untrained network gives zero, on which any two engines agree.
        patch = [torch.from_numpy(each[None, :3, 100 + 4 * step :][..., :32, 100:220]) for each in (t1, fast, t2)]
        trainer.step([*patch[:2], torch.tensor([32, 15]), patch[2], torch.ones(())], 0)
    plain = deepcopy(dense).eval().to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    plain.backbone.forward = plain.backbone.layers.forward

    def slab_cost(model: Reconstructor) -> tuple[float, float]:
        reconstruct(model, t1[:3], fast[:3], BAND)
        seconds, result = _timed(lambda: reconstruct(model, t1, fast, BAND))
        return seconds / (SLAB - 2) * windows, psnr(result, t2, t2 > 0.1)

    eager, eager_db = slab_cost(plain)
    keep_freed_memory()
    same, same_db = slab_cost(tuned(dense, "cpu"))
    default, whole = open_bundle("t2-8x").load(), [np.resize(each, SHAPE) for each in (t1, fast)]
    seconds = _timed(lambda: reconstruct(default, whole[0], whole[1], BAND))[0]
    return {
        "eager_seconds": eager,
        "same_weights": {"seconds": same, "times_faster": eager / same, "db_changed": same_db - eager_db},
        "network_db": eager_db - psnr(fast, t2, t2 > 0.1),
        "default": {"seconds": seconds, "times_faster": eager / seconds},
        "peak_gb_of_all": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
    }


if __name__ == "__main__":
    main(volume)
