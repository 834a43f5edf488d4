"""A residual U-net that works at half resolution, with each 2x2 cell of pixels stacked as channels."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.inner, self.outer = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))

    def forward(self, features: Tensor) -> Tensor:
        return self.outer(functional.silu(self.inner(features), inplace=True)).add_(features)


def _blocks(width: int, depth: int) -> nn.Sequential:
    return nn.Sequential(*(ResidualBlock(width) for _ in range(depth)))


class CompactUnet(nn.Module):
    """It has `depth` residual blocks at each level. `widths` are the levels' channels, from the finest."""

    def __init__(self, inputs: int, outputs: int, widths: Sequence[int], depth: int) -> None:
        super().__init__()
        steps = list(pairwise(widths))
        self.first = nn.Conv2d(inputs, widths[0], 4, stride=2, padding=1)
        self.contracting = nn.ModuleList(_blocks(fine, depth) for fine, _ in steps)
        self.down = nn.ModuleList(nn.Conv2d(fine, coarse, 2, stride=2) for fine, coarse in steps)
        self.bottom = _blocks(widths[-1], 2 * depth)
        self.up = nn.ModuleList(nn.ConvTranspose2d(coarse, fine, 2, 2) for fine, coarse in reversed(steps))
        self.expanding = nn.ModuleList(_blocks(fine, depth) for fine, _ in reversed(steps))
        self.last = nn.Conv2d(widths[0], 4 * outputs, 3, padding=1)

    def forward(self, images: Tensor) -> Tensor:
        features = self.first(images)
        skips = []
        for block, down in zip(self.contracting, self.down, strict=True):
            skips.append(block(features))
            features = down(skips[-1])
        features = self.bottom(features)
        for up, block in zip(self.up, self.expanding, strict=True):
            features = block(up(features).add_(skips.pop()))
        return functional.pixel_shuffle(self.last(features), 2)
