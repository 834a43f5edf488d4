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

VALID_RANGE = (0.005, 0.65)
TYPICAL = 0.07
"""The networks give the logarithm of a time over this."""
TYPICAL_ERROR = 0.1
REGIONAL_WEIGHT = 1.0
COVERAGE = 0.9


@dataclass(frozen=True)
class MappingSpec:
    network: NetworkSpec
    protocol: Protocol
    features: Literal["echoes", "complex"]


def features(kspace: Tensor, spec: MappingSpec) -> Tensor:
    """The network's input. The last channel is how far B0 has moved each voxel, where that is known."""
    if spec.features == "echoes":
        return echo_features(kspace, spec.protocol)
    return functional.pad(complex_features(kspace), (0, 0, 0, 0, 0, 1))


def cropped(images: Tensor, corners: Tensor, shape: Sequence[int]) -> Tensor:
    placed = zip(images, corners.tolist(), strict=True)
    return torch.stack([image[:, x : x + shape[0], y : y + shape[1]] for image, (x, y) in placed])


def to_logs(times: Tensor) -> Tensor:
    return (times.clamp(*VALID_RANGE) / TYPICAL).log()


class Mapper(nn.Module):
    spread_scale: Tensor

    def __init__(self, spec: MappingSpec) -> None:
        super().__init__()
        self.spec, self.maps = spec, varying_decays(spec.protocol)
        blank = torch.ones((1, len(spec.protocol.trains), *spec.protocol.matrix), dtype=torch.complex64)
        self.backbone = Backbone(spec.network, features(blank, spec).shape[1], 2 * len(self.maps))
        self.familiarity = Familiarity(spec.protocol)
        # That of a Laplace distribution, until training ends by measuring it.
        self.register_buffer("spread_scale", torch.full((len(self.maps), 1, 1), -math.log(1 - COVERAGE)))

    def predict(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Log times and the log of their error's scale, moved back to where B0 took them from."""
        logs, log_spread = undistorted(self.backbone(inputs), inputs[:, -1:]).chunk(2, 1)
        return logs, log_spread.clamp(-5, 5)  # Nothing trains the background, where it could overflow.

    def forward(self, kspace: Tensor) -> tuple[Tensor, Tensor]:
        """Maps in seconds, and the half-width of their 90% interval."""
        logs, log_spread = self.predict(features(kspace, self.spec))
        maps = (TYPICAL * logs.exp()).clamp(*VALID_RANGE)
        return maps, maps * (self.spread_scale * TYPICAL_ERROR * log_spread.exp()).clamp(max=2).sinh()


class MappingLoss(nn.Module):
    """L1 on log times, which is the relative error; and a Laplace likelihood that learns the size of that error."""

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
        total = ((error + 0.005 * likelihood) * weight).sum() + REGIONAL_WEIGHT * regional
        return total / (weight.sum() * logs.shape[1]).clamp(min=1)
