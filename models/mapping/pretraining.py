"""Masked pre-training on maps, as in the masked U-net."""

import torch
from torch import Tensor, nn

from models.mapping.network import Mapper
from models.networks.backbone import Backbone

MASK_SHARE, MASK_PATCH = 0.5, 4


def patch_mask(shape: torch.Size, generator: torch.Generator) -> Tensor:
    """Return a mask that is true on exactly half of each map's 4x4 patches."""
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
        self.backbone = Backbone(model.spec.network, len(model.maps) + 1, model.outputs)
        for name, layer in model.backbone.layers.named_children():
            if name != "first":
                setattr(self.backbone.layers, name, layer)

    def forward(self, logs: Tensor, weight: Tensor, hidden: Tensor) -> Tensor:
        visible = ~hidden & (weight > 0)
        predicted = self.backbone(torch.cat([logs * visible, visible], 1))[:, : logs.shape[1]]
        scored = weight * hidden
        return ((predicted - logs).abs() * scored).sum() / (scored.sum() * logs.shape[1]).clamp(min=1)
