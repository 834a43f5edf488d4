"""A dense block for inference. Features are written once, and read in strips of rows that stay in a CPU's cache."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from models.compiled import compiled

STRIP_VALUES = 2**22


@compiled(fastmath=True)
def _activate_bfloat16(bits: np.ndarray, top: int, scale: np.ndarray, shift: np.ndarray, strip: np.ndarray) -> None:
    """Fill a strip with max(0, scale x + shift) from the row above `top` onwards, in one pass where torch takes two.

    numpy has no bfloat16, so both arrays hold the upper 16 bits of single-precision numbers.
    """
    for image in range(len(strip)):
        for row in range(top - 1, top - 1 + strip.shape[1]):
            if not 0 <= row < bits.shape[1]:
                strip[image, row - top + 1] = 0
                continue
            for column in range(strip.shape[2]):
                pixel, activated = bits[image, row, column], strip[image, row - top + 1, column]
                for channel in range(len(scale)):
                    value = np.uint32(pixel[channel] << 16).view(np.float32) * scale[channel] + shift[channel]
                    activated[channel] = (np.float32(max(value, np.float32(0))).view(np.uint32) + 0x8000) >> 16


class _FoldedLayer(nn.Module):
    """Batch norm as one multiply-add, ReLU and the convolution, on features (batch, rows, columns, channels)."""

    def __init__(self, norm: Any, convolution: Any) -> None:
        super().__init__()
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        self.affine = nn.Parameter(torch.stack([scale, norm.bias - scale * norm.running_mean]), requires_grad=False)
        self.convolution = convolution

    def _activated(self, features: Tensor, top: int, bottom: int) -> Tensor:
        """Return the activations of some rows and of one more on either side, which are zero beyond the image."""
        scale, shift = self.affine
        if features.is_cpu and features.dtype == torch.bfloat16:
            strip = features.new_empty((len(features), bottom - top + 2, features.shape[2], len(scale)))
            bits, strip_bits = (each.view(torch.uint16).numpy() for each in (features, strip))
            _activate_bfloat16(bits, top, scale.float().numpy(), shift.float().numpy(), strip_bits)
            return strip
        strip = torch.addcmul(shift, features[:, max(0, top - 1) : bottom + 1, :, : len(scale)], scale).relu_()
        edges = int(top == 0), int(bottom == features.shape[1])
        return functional.pad(strip, (0, 0, 0, 0, *edges)) if any(edges) else strip

    def forward(self, features: Tensor, top: int, bottom: int) -> Tensor:
        strip = self._activated(features, top, bottom).movedim(3, 1)
        return functional.conv2d(strip, self.convolution.weight, self.convolution.bias, padding=(0, 1))


class FoldedBlock(nn.Module):
    """Gives what a `DenseBlock` gives in evaluation mode, without concatenating the features at each layer."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        last = block.layers[-1][2]
        self.layers = nn.ModuleList(_FoldedLayer(norm, convolution) for norm, _, convolution in block.layers)
        self.growth, self.channels = last.out_channels, last.in_channels + last.out_channels

    def forward(self, *parts: Tensor) -> Tensor:
        batch, _, height, width = parts[0].shape
        features, filled = parts[0].new_empty((batch, height, width, self.channels)), 0
        for part in parts:
            features[..., filled : (filled := filled + part.shape[1])] = part.movedim(1, 3)
        for layer in self.layers:
            rows = max(1, STRIP_VALUES // (batch * width * filled)) if features.is_cpu else height
            for top in range(0, height, rows):
                added = layer(features, top, min(height, top + rows))
                features[:, top : top + rows, :, filled : filled + self.growth] = added.movedim(1, 3)
            filled += self.growth
        return features.movedim(3, 1)
