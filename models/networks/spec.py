"""Networks by name. This module imports no torch."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class NetworkSpec:
    kind: Literal["dense-unet", "unet", "compact", "cascade"]
    widths: tuple[int, ...]
    """Channels at each level, from the finest."""
    depth: int
    """Convolutions per dense block, residual blocks per level, or the stages of a cascade."""
    growth: int = 0


RECON_NETWORKS = {
    "cascade": NetworkSpec("cascade", (48, 64, 96), depth=2),
    "compact": NetworkSpec("compact", (48, 64), depth=1),
    "dense-unet": NetworkSpec("dense-unet", (64,) * 4, depth=5, growth=32),
    "dense-unet-small": NetworkSpec("dense-unet", (64,) * 3, depth=5, growth=16),
    "unet": NetworkSpec("unet", (36, 72, 144, 288, 576), depth=2),
}
MAPPING_NETWORKS = {
    "compact": NetworkSpec("compact", (48, 64, 96), depth=1),
    "unet": NetworkSpec("unet", (64, 128, 256, 512, 1024), depth=2),
    "unet-small": NetworkSpec("unet", (16, 32, 64, 96), depth=2),
}
