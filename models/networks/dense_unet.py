"""The Dense-Unet of Xiang et al. (MICCAI 2018)."""

import torch
from torch import Tensor, nn


class DenseBlock(nn.Module):
    """Computes equation 2, z_l = H_l([z_0, ..., z_(l-1)]), where H is batch norm, ReLU and a 3x3 convolution."""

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


class DenseUnet(nn.Module):
    """A U-net with a dense block at each level, whose `layers` each add `growth` channels to `width`."""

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
        """Rearrange the layers for inference, in place. The output stays the same."""
        from models.networks.dense_inference import FoldedBlock  # Loads the compiler, which no other network needs.

        self.bottom = FoldedBlock(self.bottom)  # type: ignore[assignment]
        for blocks in (self.contracting, self.expanding):
            for number, block in enumerate(blocks):
                blocks[number] = FoldedBlock(block)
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
