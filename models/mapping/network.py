"""Relaxation maps from MOLED k-space."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from models.mapping.familiarity import Familiarity
from models.mapping.features import aligned_features, complex_features, echo_features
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
FLUID_WEIGHT, SCALP_WEIGHT = 0.4, 0.1
"""Errors in fluid and in the scalp count this much in the loss, where those in brain tissue count one."""
COVERAGE = 0.9
"""An interval holds the truth this often."""


@dataclass(frozen=True)
class MappingSpec:
    network: NetworkSpec
    protocol: Protocol
    features: Literal["aligned", "echoes", "complex"]
    maps: tuple[str, ...] = ()
    """The maps to give. Default: those whose decay differs between the protocol's echoes."""
    finds_brain: bool = False
    """Whether the network has a further output that marks the brain."""
    refinement_steps: int = 0
    """The steps with which `map_slices` fits the network's maps to the scan."""


def features(kspace: Tensor, spec: MappingSpec) -> Tensor:
    """Return the network's input. Its last channel is how far each voxel of the output is still to be moved back."""
    if spec.features == "echoes":
        return echo_features(kspace, spec.protocol)
    channels = aligned_features(kspace, spec.protocol) if spec.features == "aligned" else complex_features(kspace)
    return functional.pad(channels, (0, 0, 0, 0, 0, 1))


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
        self.outputs = 2 * len(self.maps) + spec.finds_brain
        self.backbone = Backbone(spec.network, features(blank, spec).shape[1], self.outputs)
        self.familiarity = Familiarity(spec.protocol)
        # This is the factor of a Laplace distribution. Training ends by measuring the real one.
        self.register_buffer("spread_scale", torch.full((len(self.maps), 1, 1), -math.log(1 - COVERAGE)))

    def predict(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return log times, the log size of their error, and the log odds of brain if the network finds it."""
        count, outputs = len(self.maps), undistorted(self.backbone(inputs), inputs[:, -1:])
        logs, log_spread, brain = outputs.split([count, count, self.outputs - 2 * count], 1)
        return logs, log_spread.clamp(-5, 5), brain  # Nothing trains the background, where it could overflow.

    def forward(self, kspace: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return maps in seconds, the relative size of their error, and the log odds of brain as `predict` does."""
        logs, log_spread, brain = self.predict(features(kspace, self.spec))
        return (TYPICAL * logs.exp()).clamp(*TIME_RANGE), TYPICAL_ERROR * log_spread.exp(), brain

    def half_widths(self, maps: Tensor, errors: Tensor) -> Tensor:
        """Return half the width of the 90% intervals in seconds, for maps and the relative size of their error."""
        return maps * (self.spread_scale.to(maps.device) * errors).clamp(max=2).sinh()


class MappingLoss(nn.Module):
    """The absolute error of log times, which is the relative error, and a Laplace likelihood that learns its size."""

    def __init__(self, model: Mapper) -> None:
        super().__init__()
        self.model = model

    def forward(self, kspace: Tensor, corners: Tensor, logs: Tensor, weight: Tensor) -> Tensor:
        """`logs` and `weight` cover the window of each scan's image that starts at its corner."""
        inputs = cropped(features(kspace, self.model.spec), corners, logs.shape[-2:])
        predicted, log_spread, brain = self.model.predict(inputs)
        residual = (predicted - logs) * weight
        error = (predicted - logs).abs()
        likelihood = error.detach() / TYPICAL_ERROR * (-log_spread).exp() + log_spread
        # Fine detail that no echo resolves dominates the voxels' error, and would drown that of regions.
        regional = 16 * functional.avg_pool2d(residual, 4).abs().sum()
        total = ((error + 0.005 * likelihood) * weight).sum() + regional
        if self.model.spec.finds_brain:
            is_brain = (weight > SCALP_WEIGHT).float()
            total = total + 0.2 * functional.binary_cross_entropy_with_logits(brain, is_brain, reduction="sum")
        return total / (weight.sum() * logs.shape[1]).clamp(min=1)
