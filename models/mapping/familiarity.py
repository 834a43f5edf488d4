"""How well a scan agrees with those that a model was trained on."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from models.mapping.features import scaled
from models.mapping.separation import locate_echoes, power
from models.physics.echoes import main_echoes
from models.physics.protocol import Protocol

CELLS = 8
"""k-space is summarised on a grid of this many cells a side."""
RIDGE = 0.05
"""This is added to each variance, so that traits which the simulation holds unnaturally still do not dominate."""


class Familiarity(nn.Module):
    """Measures a slice's distance from the training slices: the Mahalanobis distance of its k-space traits.

    The distance is scaled so that 99% of the training slices lie under one.
    """

    mean: Tensor
    whitening: Tensor

    def __init__(self, protocol: Protocol) -> None:
        super().__init__()
        self.protocol = protocol
        count = 2 * CELLS**2 * len(protocol.trains) + 2 * len(main_echoes(protocol))
        self.register_buffer("mean", torch.zeros(count))
        self.register_buffer("whitening", torch.zeros(count, count))

    def traits(self, kspace: Tensor) -> Tensor:
        """Return for each slice where its power lies, how peaked it is there, and the places of its echoes."""
        spectrum = power(scaled(kspace))
        spectrum = spectrum / spectrum.mean((1, 2, 3), keepdim=True).clamp(min=1e-30) + 1e-5
        typical = functional.adaptive_avg_pool2d(spectrum.log(), CELLS)
        peaks = functional.adaptive_max_pool2d(spectrum, CELLS).log()
        places = locate_echoes(spectrum, self.protocol)[0]
        return torch.cat([each.flatten(1) for each in (typical, peaks, places)], 1)

    def fit(self, traits: Tensor) -> None:
        """Learn the mean and the covariance of the training slices' traits."""
        self.mean = traits.mean(0)
        centred = traits - self.mean
        values, vectors = torch.linalg.eigh(centred.T @ centred / len(traits))
        whitening = vectors * (values + RIDGE).rsqrt()
        self.whitening = whitening / (centred @ whitening).norm(dim=1).quantile(0.99).clamp(min=1e-6)

    def forward(self, kspace: Tensor) -> Tensor:
        return ((self.traits(kspace) - self.mean) @ self.whitening).norm(dim=1)
