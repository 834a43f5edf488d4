"""Relaxation maps from MOLED k-space, and the masked pre-training that comes first."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from models.moled.echoes import encoded_maps, main_echoes
from models.moled.protocol import Protocol
from models.moled.separation import separate, to_image
from models.networks.backbone import Backbone
from models.networks.spec import NetworkSpec

VALID_RANGE = (0.005, 0.65)
TYPICAL = 0.07
"""The networks give the logarithm of a time over this."""
TYPICAL_ERROR = 0.1
MASK_SHARE, MASK_PATCH = 0.5, 4
BACKGROUND = 0.05
"""Where the echoes are weaker than this share of the tissue's, there is nothing to map."""


@dataclass(frozen=True)
class MappingSpec:
    network: NetworkSpec
    protocol: Protocol
    features: Literal["echoes", "complex"]


def _unit(values: Tensor) -> Tensor:
    return values / values.abs().clamp(min=1e-12)


def _level(magnitudes: Tensor) -> Tensor:
    """The brightness of a slice's tissue: the mean of its magnitudes, weighted by their squares."""
    weights = magnitudes.square()
    return (weights * magnitudes).sum((1, 2, 3), keepdim=True) / weights.sum((1, 2, 3), keepdim=True).clamp(min=1e-30)


def _scaled(kspace: Tensor) -> Tensor:
    """Without the outermost lines, which scanners often skip, and with a peak of one."""
    inner = functional.pad(kspace[..., 1:, 2:], (2, 0, 1, 0))
    return inner / inner.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-30)


def echo_features(kspace: Tensor, protocol: Protocol) -> Tensor:
    """Channels that change with neither the scan's scale nor any echo's constant phase.

    They are each echo's log magnitude, the phase between successive echoes, and the fine detail
    that the echoes' windows leave out, in each echo's own phase.
    """
    parts = separate(_scaled(kspace), protocol)
    magnitudes = parts.echoes.abs()
    local = magnitudes.square().mean(1, keepdim=True).sqrt()
    level = _level(local).clamp(min=1e-12)
    floor = 0.02 * level
    common = (local / level + 0.02).log()
    steps = parts.echoes[:, 1:] * parts.echoes[:, :-1].conj()
    steps = steps * _unit(steps.sum((2, 3), keepdim=True)).conj() / (steps.abs() + floor**2)
    detail = 2 * parts.rest * _unit(parts.echoes).conj() / (local + 5 * floor)
    decay = 2 * ((magnitudes + floor) / (local + floor)).log()
    return torch.cat([common, decay, steps.real, steps.imag, detail.real, detail.imag], 1)


def complex_features(kspace: Tensor) -> Tensor:
    """The papers' input: the real and imaginary image over its peak."""
    image = to_image(_scaled(kspace))
    image = image / image.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-30)
    return torch.cat([image.real, image.imag], 1)


def features(kspace: Tensor, spec: MappingSpec) -> Tensor:
    return echo_features(kspace, spec.protocol) if spec.features == "echoes" else complex_features(kspace)


def has_signal(kspace: Tensor, protocol: Protocol) -> Tensor:
    """Shape (batch, 1, readout, phase). The level is that of all slices, so that an empty one stays empty."""
    scaled = kspace / kspace.abs().max().clamp(min=1e-30)
    local = separate(scaled, protocol).echoes.abs().square().mean(1, keepdim=True).sqrt()
    return local > BACKGROUND * _level(local.transpose(0, 1))


def to_logs(times: Tensor) -> Tensor:
    return (times.clamp(*VALID_RANGE) / TYPICAL).log()


class Mapper(nn.Module):
    def __init__(self, spec: MappingSpec) -> None:
        super().__init__()
        self.spec, self.maps = spec, encoded_maps(spec.protocol)
        count = len(main_echoes(spec.protocol))
        channels = 5 * count - 1 if spec.features == "echoes" else 2 * len(spec.protocol.trains)
        self.backbone = Backbone(spec.network, channels, 2 * len(self.maps))

    def forward(self, kspace: Tensor) -> tuple[Tensor, Tensor]:
        """Maps in seconds, and the half-width of their 90% interval."""
        logs, log_spread = self.backbone(features(kspace, self.spec)).chunk(2, 1)
        maps = (TYPICAL * logs.exp()).clamp(*VALID_RANGE)
        # Nine tenths of a Laplace distribution lie within ln(10) times its scale.
        return maps, maps * (math.log(10) * TYPICAL_ERROR * log_spread.exp()).clamp(max=2).sinh()


class MappingLoss(nn.Module):
    """L1 on log times, which is the relative error; and a Laplace likelihood that learns the size of that error."""

    def __init__(self, model: Mapper) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor, logs: Tensor, weight: Tensor) -> Tensor:
        predicted, log_spread = self.model.backbone(inputs).chunk(2, 1)
        error = (predicted - logs).abs()
        likelihood = error.detach() / TYPICAL_ERROR * (-log_spread).exp() + log_spread
        return ((error + 0.005 * likelihood) * weight).sum() / (weight.sum() * logs.shape[1]).clamp(min=1)


def patch_mask(shape: torch.Size, generator: torch.Generator) -> Tensor:
    """True on exactly half of each map's 4x4 patches."""
    batch, _, height, width = shape
    rows, columns = -(-height // MASK_PATCH), -(-width // MASK_PATCH)
    ranks = torch.rand(batch, rows * columns, generator=generator).argsort(1)
    patches = (ranks < MASK_SHARE * rows * columns).view(batch, 1, rows, columns)
    return patches.repeat_interleave(MASK_PATCH, 2).repeat_interleave(MASK_PATCH, 3)[..., :height, :width]


class MaskedPretraining(nn.Module):
    """Predict a map from half of its patches, with the mean absolute error on the hidden patches only.

    It shares every layer with the mapper but the first, whose input here is the masked map and its mask.
    """

    def __init__(self, model: Mapper) -> None:
        super().__init__()
        self.backbone = Backbone(model.spec.network, len(model.maps) + 1, 2 * len(model.maps))
        for name, layer in model.backbone.layers.named_children():
            if name != "first":
                setattr(self.backbone.layers, name, layer)

    def forward(self, logs: Tensor, weight: Tensor, hidden: Tensor) -> Tensor:
        visible = ~hidden & (weight > 0)
        predicted = self.backbone(torch.cat([logs * visible, visible], 1)).chunk(2, 1)[0]
        scored = weight * hidden
        return ((predicted - logs).abs() * scored).sum() / (scored.sum() * logs.shape[1]).clamp(min=1)
