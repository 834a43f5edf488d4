"""The layers of a cascade: small U-nets at half resolution that hand their features on from one to the next."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional

LEAK = 0.1


class LeakyBlock(nn.Module):
    """A residual block without biases. With SiLU and biases, the coarsest blocks of a cascade fall silent."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.inner, self.outer = (nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(2))

    def forward(self, features: Tensor) -> Tensor:
        return self.outer(functional.leaky_relu(self.inner(features), LEAK, inplace=True)).add_(features)


class Stage(nn.Module):
    """One U-net of a cascade. It adds what it sees in some images to the features of the stage before it."""

    def __init__(self, inputs: int, outputs: int, widths: Sequence[int], is_first: bool) -> None:
        super().__init__()
        steps = list(pairwise(widths))
        self.first = nn.Conv2d(inputs, widths[0], 4, stride=2, padding=1)
        self.stem = LeakyBlock(widths[0]) if is_first else nn.Identity()
        self.down = nn.ModuleList(
            nn.Sequential(nn.Conv2d(fine, coarse, 2, stride=2), LeakyBlock(coarse)) for fine, coarse in steps
        )
        self.bottom = LeakyBlock(widths[-1])
        self.up = nn.ModuleList(nn.ConvTranspose2d(coarse, fine, 2, 2) for fine, coarse in reversed(steps))
        self.expanding = nn.ModuleList(LeakyBlock(fine) for fine, _ in reversed(steps))
        self.last = nn.Conv2d(widths[0], 4 * outputs, 3, padding=1)
        for parameter in self.last.parameters():
            nn.init.zeros_(parameter)

    def forward(self, images: Tensor, earlier: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the output images at full resolution, and the features for the next stage at half of it."""
        features = self.first(images)
        features = self.stem(features if earlier is None else features.add_(earlier))
        skips = []
        for down in self.down:
            skips.append(features)
            features = down(features)
        features = self.bottom(features)
        for up, block in zip(self.up, self.expanding, strict=True):
            features = block(up(features).add_(skips.pop()))
        return functional.pixel_shuffle(self.last(features), 2), features


class SpreadHead(nn.Module):
    """Reads from the last features how large the error is likely to be. Its output is smooth, at half resolution."""

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.hidden = nn.Conv2d(width, 16, 3, padding=1)
        self.last = nn.Conv2d(16, outputs, 3, padding=1)
        for parameter in self.last.parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor) -> Tensor:
        return self.last(functional.silu(self.hidden(features)))
