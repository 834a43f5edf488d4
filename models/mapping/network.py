"""Relaxation maps from MOLED k-space."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from models.mapping.familiarity import Familiarity
from models.mapping.features import complex_features, echo_features
from models.mapping.field_map import undistorted
from models.networks.backbone import Backbone
from models.networks.spec import NetworkSpec
from models.physics.echoes import varying_decays
from models.physics.protocol import Protocol

TIME_RANGE = (0.005, 0.65)
"""Maps are limited to these seconds."""
TYPICAL = 0.07
"""The networks give the logarithm of a time over this."""
TYPICAL_ERROR = 0.1
"""The networks give the logarithm of their relative error over this."""
COVERAGE = 0.9
"""An interval holds the truth this often."""


@dataclass(frozen=True)
class MappingSpec:
    network: NetworkSpec
    protocol: Protocol
    features: Literal["echoes", "complex"]
    maps: tuple[str, ...] = ()
    """The maps to give. Default: those whose decay differs between the protocol's echoes."""


def features(kspace: Tensor, spec: MappingSpec) -> Tensor:
    """Return the network's input. Its last channel is how far B0 has moved each voxel, where that is known."""
    if spec.features == "echoes":
        return echo_features(kspace, spec.protocol)
    return functional.pad(complex_features(kspace), (0, 0, 0, 0, 0, 1))


def cropped(images: Tensor, corners: Tensor, shape: Sequence[int]) -> Tensor:
    """Cut a window of one shape from each (channels, x, y) image, starting at that image's corner."""
    placed = zip(images, corners.tolist(), strict=True)
    return torch.stack([image[:, x : x + shape[0], y : y + shape[1]] for image, (x, y) in placed])


def to_logs(times: Tensor) -> Tensor:
    """Turn seconds into the logarithms that the networks give."""
    return (times.clamp(*TIME_RANGE) / TYPICAL).log()


class Mapper(nn.Module):
    """A network from k-space of shape (batch, trains, readout, phase) to maps and their uncertainty."""

    spread_scale: Tensor
    """For each map, the factor from the predicted size of the error to half the width of the interval."""

    def __init__(self, spec: MappingSpec) -> None:
        super().__init__()
        self.spec, self.maps = spec, spec.maps or varying_decays(spec.protocol)
        blank = torch.ones((1, len(spec.protocol.trains), *spec.protocol.matrix), dtype=torch.complex64)
        self.backbone = Backbone(spec.network, features(blank, spec).shape[1], 2 * len(self.maps))
        self.familiarity = Familiarity(spec.protocol)
        # This is the factor of a Laplace distribution. Training ends by measuring the real one.
        self.register_buffer("spread_scale", torch.full((len(self.maps), 1, 1), -math.log(1 - COVERAGE)))

    def predict(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return log times and the log size of their error, both moved back to where B0 took them from."""
        logs, log_spread = undistorted(self.backbone(inputs), inputs[:, -1:]).chunk(2, 1)
        return logs, log_spread.clamp(-5, 5)  # Nothing trains the background, where it could overflow.

    def forward(self, kspace: Tensor) -> tuple[Tensor, Tensor]:
        """Return maps in seconds and half the width of their 90% intervals, each (batch, maps, readout, phase)."""
        logs, log_spread = self.predict(features(kspace, self.spec))
        maps = (TYPICAL * logs.exp()).clamp(*TIME_RANGE)
        return maps, maps * (self.spread_scale * TYPICAL_ERROR * log_spread.exp()).clamp(max=2).sinh()


class MappingLoss(nn.Module):
    """The absolute error of log times, which is the relative error, and a Laplace likelihood that learns its size."""

    def __init__(self, model: Mapper) -> None:
        super().__init__()
        self.model = model

    def forward(self, kspace: Tensor, corners: Tensor, logs: Tensor, weight: Tensor) -> Tensor:
        """`logs` and `weight` cover the window of each scan's image that starts at its corner."""
        predicted, log_spread = self.model.predict(cropped(features(kspace, self.model.spec), corners, logs.shape[-2:]))
        residual = (predicted - logs) * weight
        error = (predicted - logs).abs()
        likelihood = error.detach() / TYPICAL_ERROR * (-log_spread).exp() + log_spread
        # Fine detail that no echo resolves dominates the voxels' error, and would drown that of regions.
        regional = 16 * functional.avg_pool2d(residual, 4).abs().sum()
        total = ((error + 0.005 * likelihood) * weight).sum() + regional
        return total / (weight.sum() * logs.shape[1]).clamp(min=1)
