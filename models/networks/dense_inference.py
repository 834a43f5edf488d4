"""A dense block for inference. Features are written once, and read in strips of rows that stay in a CPU's cache."""

from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor, nn
from torch.nn import functional

STRIP_VALUES = 2**21


class _Layer(nn.Module):
    """Batch norm as one multiply-add, ReLU and the convolution, on features (batch, rows, columns, channels)."""

    def __init__(self, norm: Any, convolution: Any) -> None:
        super().__init__()
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        self.affine = nn.Parameter(torch.stack([scale, norm.bias - scale * norm.running_mean]), requires_grad=False)
        self.convolution = convolution

    def forward(self, features: Tensor, top: int, bottom: int) -> Tensor:
        scale, shift = self.affine
        strip = torch.addcmul(shift, features[:, max(0, top - 1) : bottom + 1, :, : len(scale)], scale).relu_()
        if any(edges := (int(top == 0), int(bottom == features.shape[1]))):
            strip = functional.pad(strip, (0, 0, 0, 0, *edges))
        return functional.conv2d(strip.movedim(3, 1), self.convolution.weight, self.convolution.bias, padding=(0, 1))


@njit(cache=True, nogil=True, fastmath=True)
def _activations_as_bytes(
    bits: np.ndarray, top: int, bottom: int, scale: np.ndarray, shift: np.ndarray
) -> tuple[np.ndarray, float]:
    """From the bits of bfloat16 features, with a row more on either side. The step fits the peak, so nothing clips."""
    batch, height, width, _ = bits.shape
    rows, peaks = range(max(0, top - 1), min(height, bottom + 1)), np.zeros_like(scale)
    strip = np.zeros((batch, bottom - top + 2, width, len(scale)), np.uint8)
    for image in range(batch):
        for row in rows:
            for pixel in bits[image, row]:
                for c in range(len(scale)):
                    peaks[c] = max(peaks[c], np.uint32(pixel[c] << 16).view(np.float32) * scale[c] + shift[c])
    step = max(peaks.max(), 1e-20) / 255
    scale, shift = (scale / step).astype(np.float32), (shift / step + 0.5).astype(np.float32)
    for image in range(batch):
        for row in rows:
            for column in range(width):
                pixel, into = bits[image, row, column], strip[image, row - top + 1, column]
                for c in range(len(scale)):
                    into[c] = max(0, np.int32(np.uint32(pixel[c] << 16).view(np.float32) * scale[c] + shift[c]))
    return strip, step


class _IntegerLayer(_Layer):
    """The convolution in eight bits, at which a CPU with bfloat16 is twice as fast again."""

    def __init__(self, norm: Any, convolution: Any) -> None:
        super().__init__(norm, convolution)
        weight = convolution.weight.detach()
        self._affine, self._bias = self.affine.numpy().copy(), convolution.bias.detach().clone()
        self._steps = weight.abs().amax((1, 2, 3)).clamp(min=1e-20) / 127
        self._zeros = torch.zeros(len(weight), dtype=torch.int64)
        self._geometry = [1, 1], [0, 1], [1, 1], 1  # Stride, padding, dilation and groups.
        rounded = (weight / self._steps.view(-1, 1, 1, 1)).round().to(torch.int8).contiguous()
        self._packed = torch.ops.onednn.qconv_prepack(rounded, self._steps, 1.0, 0, *self._geometry, None)

    def forward(self, features: Tensor, top: int, bottom: int) -> Tensor:
        strip, step = _activations_as_bytes(features.view(torch.uint16).numpy(), top, bottom, *self._affine)
        inputs = torch.from_numpy(strip).movedim(3, 1), step, 0
        weights, outputs = (self._packed, self._steps, self._zeros, self._bias), (1.0, 0, torch.bfloat16)
        return torch.ops.onednn.qconv2d_pointwise(*inputs, *weights, *self._geometry, *outputs, "none", [], "")


class FoldedBlock(nn.Module):
    def __init__(self, block: Any, in_integers: bool) -> None:
        super().__init__()
        kind, last = _IntegerLayer if in_integers else _Layer, block.layers[-1][2]
        self.layers = nn.ModuleList(kind(norm, convolution) for norm, _, convolution in block.layers)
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
