"""The Dense-Unet of Xiang et al. (MICCAI 2018)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

STRIP_VALUES = 2**21
"""A CPU works on strips of about this size, which stay in its cache from the activation to the convolution."""


class DenseBlock(nn.Module):
    """Equation 2: z_l = H_l([z_0, ..., z_(l-1)]), with H as batch norm, ReLU and a 3x3 convolution."""

    def __init__(self, channels: int, growth: int, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(inplace=True), nn.Conv2d(width, growth, 3, padding=1))
            for width in range(channels, channels + growth * layers, growth)
        )

    def forward(self, *parts: Tensor) -> Tensor:
        features = torch.cat(parts, 1)
        for layer in self.layers:
            features = torch.cat([features, layer(features)], 1)
        return features


class _FoldedBlock(nn.Module):
    """A dense block for inference. Features are written once, and each batch norm is one multiply-add."""

    def __init__(self, block: DenseBlock) -> None:
        super().__init__()
        self.convolutions: Any = nn.ModuleList(layer[2] for layer in block.layers)  # type: ignore[index]
        self.norms = nn.ParameterList(_affine(layer[0]) for layer in block.layers)  # type: ignore[index]

    def forward(self, *parts: Tensor) -> Tensor:
        batch, _, height, width = parts[0].shape
        last = self.convolutions[-1]
        features = parts[0].new_empty((batch, height, width, last.in_channels + last.out_channels)).movedim(3, 1)
        filled = 0
        for part in parts:
            features[:, filled : (filled := filled + part.shape[1])] = part
        rows = max(1, STRIP_VALUES // (batch * width * features.shape[1])) if features.is_cpu else height
        for convolution, (scale, shift) in zip(self.convolutions, self.norms, strict=True):
            for top in range(0, height, rows):
                strip = torch.addcmul(shift, features[:, :filled, max(0, top - 1) : top + rows + 1], scale).relu_()
                if any(edges := (int(top == 0), int(top + rows >= height))):
                    strip = functional.pad(strip, (0, 0, *edges))
                added = functional.conv2d(strip, convolution.weight, convolution.bias, padding=(0, 1))
                features[:, filled : filled + added.shape[1], top : top + rows] = added
            filled += convolution.out_channels
        return features


def _affine(norm: nn.BatchNorm2d) -> Tensor:
    """Its scale and shift."""
    assert norm.running_mean is not None and norm.running_var is not None
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return torch.stack([scale, norm.bias - scale * norm.running_mean])[..., None, None].detach()


class DenseUnet(nn.Module):
    def __init__(self, inputs: int, outputs: int, width: int, poolings: int, growth: int, layers: int) -> None:
        super().__init__()
        added = growth * layers
        # What each level hands upwards: the bottom block's features, then those of blocks that joined a skip.
        rising = [width + added, *[2 * (width + added)] * poolings]
        self.first = nn.Conv2d(inputs, width, 3, padding=1)
        self.contracting = nn.ModuleList(DenseBlock(width, growth, layers) for _ in range(poolings))
        self.down = nn.ModuleList(
            nn.Sequential(nn.BatchNorm2d(width + added), nn.Conv2d(width + added, width, 1), nn.AvgPool2d(2))
            for _ in range(poolings)
        )
        self.bottom = DenseBlock(width, growth, layers)
        self.up = nn.ModuleList(
            nn.Sequential(nn.BatchNorm2d(channels), nn.ConvTranspose2d(channels, width, 3, 2, 1, output_padding=1))
            for channels in rising[:-1]
        )
        self.expanding = nn.ModuleList(DenseBlock(2 * width + added, growth, layers) for _ in range(poolings))
        self.last = nn.Conv2d(rising[-1], outputs, 1)

    def fold(self) -> None:
        self.bottom = _FoldedBlock(self.bottom)  # type: ignore[assignment]
        for blocks in (self.contracting, self.expanding):
            for number, block in enumerate(blocks):
                blocks[number] = _FoldedBlock(block)  # type: ignore[arg-type]
        for down in self.down:  # Pooling commutes with what is linear, and leaves it a quarter of the work.
            down.insert(0, down.pop(2))  # type: ignore[operator]

    def forward(self, images: Tensor) -> Tensor:
        features = self.first(images).relu()  # Equation 1.
        skips = []
        for block, down in zip(self.contracting, self.down, strict=True):
            skips.append(block(features))
            features = down(skips[-1])
        features = self.bottom(features)
        for up, block in zip(self.up, self.expanding, strict=True):
            features = block(up(features), skips.pop())
        return self.last(features)  # Equation 3.
