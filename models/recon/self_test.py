"""A test, without any truth, of whether an exam's T1w helps its reconstruction.

A fast scan is sharp along the readout. It can therefore be cut to as few frequencies along that axis as it has along
phase encoding, reconstructed with and without the T1w, and compared with what it really measured.
"""

from typing import NamedTuple

import numpy as np
import torch

from models.recon.cascade import Cascade
from models.recon.sampling import Sampling, central_lines

BRAIN_QUANTILES = (0.25, 0.5, 0.75)
"""One window is tested at each of these heights in the brain."""
STRIP_ROWS = 96


class SelfTest(NamedTuple):
    benefit_db: float
    """How much the T1w raised the PSNR in the brain."""
    best_share: float
    """The share of the guided result, from zero to one, in the best mixture with the unguided result."""


@torch.inference_mode()
def readout_self_test(
    model: Cascade, t1: np.ndarray, fast: np.ndarray, brain: np.ndarray, sampling: Sampling
) -> SelfTest:
    """Run the test on a few windows of volumes of shape (slices, readout, phase), with the brain near one."""
    heights = brain.sum((1, 2)).cumsum()
    centres = np.searchsorted(heights, heights[-1] * np.array(BRAIN_QUANTILES))
    windows = (centres[:, None] + np.arange(model.slices) - model.slices // 2).clip(0, len(fast) - 1)
    # The T1w gets the blur of the fast scan, so that the two differ only along the axis that is tested.
    volumes = np.stack([sampling.zero_filled(t1[windows]), fast[windows], brain[windows]]).swapaxes(-2, -1)
    first_row = max(0, int(np.median(volumes[2].nonzero()[2])) - STRIP_ROWS // 2)
    guide, truth, inside = torch.from_numpy(volumes[..., first_row : first_row + STRIP_ROWS, :]).to(model.device)
    ratio = sampling.shape[1] / len(sampling.lines) * sampling.shape[0] / len(sampling.samples)
    turned = Sampling.central(truth.shape, central_lines(truth.shape[-1], ratio))
    cut = turned.zero_filled(truth)
    guided, unguided = ((model(each, cut, turned).image - truth)[inside > 0] for each in (guide, 0 * guide))
    benefit = (unguided.square().mean() + 1e-12) / (guided.square().mean() + 1e-12)
    change = guided - unguided
    share = -(unguided @ change) / (change @ change + 1e-12)
    return SelfTest(float(10 * benefit.log10()), float(share.clamp(0, 1)))
