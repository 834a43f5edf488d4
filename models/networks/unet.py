"""The plain U-net (Ronneberger et al. 2015) that both papers use."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval


def _convolution(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def _double(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(_convolution(inputs, outputs), _convolution(outputs, outputs))


class Unet(nn.Module):
    """A U-net with two convolutions at each level. `widths` are the levels' channels, from the finest."""

    def __init__(self, inputs: int, outputs: int, widths: Sequence[int]) -> None:
        super().__init__()
        steps = list(pairwise(widths))
        self.first = _double(inputs, widths[0])
        self.down = nn.ModuleList(nn.Sequential(nn.MaxPool2d(2), _double(fine, coarse)) for fine, coarse in steps)
        self.up = nn.ModuleList(nn.ConvTranspose2d(coarse, fine, 2, 2) for fine, coarse in reversed(steps))
        self.expanding = nn.ModuleList(_double(2 * fine, fine) for fine, _ in reversed(steps))
        self.last = nn.Conv2d(widths[0], outputs, 1)

    def fold(self) -> None:
        """Merge each batch norm into the convolution before it."""
        for unit in list(self.modules()):
            if isinstance(unit, nn.Sequential) and isinstance(unit[0], nn.Conv2d):
                unit[0] = fuse_conv_bn_eval(unit[0], unit.pop(1))  # type: ignore[arg-type]

    def forward(self, images: Tensor) -> Tensor:
        features = self.first(images)
        skips = []
        for down in self.down:
            skips.append(features)
            features = down(features)
        for up, block in zip(self.up, self.expanding, strict=True):
            features = block(torch.cat([up(features), skips.pop()], 1))
        return self.last(features)
