"""Checks training and inference on a GPU against the CPU, and times them: [DEVICE]. It needs only `models/`."""

import json
import sys
import time
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
import torch

from models.engine import tuned
from models.mapping.network import Mapper, MappingLoss, MappingSpec
from models.mapping.slices import map_slices
from models.networks.spec import MAPPING_NETWORKS, RECON_NETWORKS
from models.physics.protocol import Gradient, Protocol, Pulse, Train
from models.physics.signal import Phantom, simulate
from models.recon.cascade import Cascade
from models.recon.losses import SliceLoss
from models.recon.network import ReconSpec, Reconstructor
from models.recon.sampling import Sampling
from models.recon.volumes import reconstruct
from models.training.trainer import Trainer

TOLERANCE = 0.03
"""Half precision may differ from the CPU's single by this share of what the network adds to the result."""


def _protocol() -> Protocol:
    """Return a MOLED protocol with four gradient echoes."""
    step, times, directions = 1 / 0.22, (0, 0.009, 0.018, 0.027), (1, -1) * 64
    shifts = ((-22, -31), (11, -32), (-22, -32), (-48, -16))
    gradients = tuple(
        Gradient(t + 0.002, read * step, phase * step) for t, (read, phase) in zip(times, shifts, strict=True)
    )
    train = Train(0.031, 3e-4, 2e-6, 128, step, step, directions, (0.0, 127 * step) * 64, (0.0,) * 128)
    return Protocol("check", (0.22, 0.22), 0.004, tuple(Pulse(t, np.pi / 6) for t in times), gradients, (train,))


def _seconds(work: Callable[[], object]) -> float:
    work()
    start = time.perf_counter()
    work()  # Results come back as numpy arrays, which waits for the device.
    return time.perf_counter() - start


def _check(
    loss: Any, batch: list[Any], apply: Callable[[Any], np.ndarray], device: str
) -> tuple[Any, dict[str, float]]:
    """Train a model for 20 steps and compare its result with the CPU's. Return it, tuned, with the figures."""
    untrained = apply(loss.model.eval())
    trainer = Trainer(loss.to(device).train(), "muon", 1e-3, "constant")
    batch = [each.to(device) if torch.is_tensor(each) else each for each in batch]
    losses = [float(trainer.step(batch, 0)) for _ in range(20)]
    expected, model = apply(deepcopy(loss.model).cpu().eval()), tuned(loss.model, device)
    difference = float(np.linalg.norm(apply(model) - expected) / np.linalg.norm(expected - untrained))
    if not (losses[-1] < losses[0] and difference < TOLERANCE):
        raise SystemExit(f"failed: loss {losses[0]:.3g} to {losses[-1]:.3g}, difference from the CPU {difference:.3g}")
    return model, {"loss_ratio": losses[-1] / losses[0], "difference": difference}


def main(device: str = "cuda") -> None:
    if device == "cuda" and not torch.cuda.is_available():
        raise SystemExit(f"No GPU was checked: torch {torch.__version__} finds none here that it can use.")
    torch.manual_seed(0)
    on_gpu, rng, figures = device != "cpu", np.random.default_rng(0), {}
    t1 = 0.5 + rng.random((3, 32, 64), np.float32)
    large = rng.random((260, 336, 336) if on_gpu else (3, 48, 48), np.float32)
    sampling, wide = (Sampling.at_ratio(each.shape, 8) for each in (t1, large))
    fast, window = sampling.zero_filled(t1), torch.from_numpy(t1)[None]
    dense = ReconSpec(RECON_NETWORKS["dense-unet" if on_gpu else "dense-unet-small"], 3, "both", keeps_band=True)
    for name, network in {"cascade": Cascade(RECON_NETWORKS["cascade"], 3), "dense-unet": Reconstructor(dense)}.items():
        model, figures[name] = _check(
            SliceLoss(network),
            [window, window, sampling],
            lambda model: reconstruct(model, t1, fast, sampling).image,
            device,
        )
        figures[name]["seconds_per_volume"] = _seconds(lambda: reconstruct(model, large, large, wide))  # noqa: B023

    protocol, disc = _protocol(), np.hypot(*np.ogrid[-128:128, -128:128]) < 80
    kspace = (
        protocol.trains[0].in_k_order(simulate(protocol, Phantom(disc * 1.0, 1.5, 0.08, 0.1))[0])[None, None].copy()
    )
    batch = [
        torch.from_numpy(kspace),
        torch.tensor([[48, 48]]),
        torch.full((1, 1, 32, 32), -0.45),
        torch.ones(1, 1, 32, 32),
    ]
    mapping = MappingLoss(Mapper(MappingSpec(MAPPING_NETWORKS["compact"], protocol, "echoes")))
    mapper, figures["mapping"] = _check(mapping, batch, lambda model: map_slices(model, kspace)[0], device)
    figures["mapping"]["seconds_per_21_slices"] = _seconds(lambda: map_slices(mapper, kspace.repeat(21, 0)))
    print(
        json.dumps(
            {"device": torch.cuda.get_device_name() if on_gpu else "cpu", "volume": large.shape, **figures}, indent=2
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
