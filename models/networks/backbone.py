"""Any of the networks, for images of any size."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from models.networks.compact import CompactUnet
from models.networks.dense_unet import DenseUnet
from models.networks.spec import NetworkSpec
from models.networks.unet import Unet


class Backbone(nn.Module):
    """Its output starts at zero, so that training starts from whatever the caller adds it to."""

    def __init__(self, spec: NetworkSpec, inputs: int, outputs: int) -> None:
        super().__init__()
        poolings = len(spec.widths) - 1
        self.multiple = 2 ** (poolings + (spec.kind == "compact"))
        self.layers: DenseUnet | Unet | CompactUnet
        if spec.kind == "dense-unet":
            self.layers = DenseUnet(inputs, outputs, spec.widths[0], poolings, spec.growth, spec.depth)
        elif spec.kind == "unet":
            self.layers = Unet(inputs, outputs, spec.widths)
        else:
            self.layers = CompactUnet(inputs, outputs, spec.widths, spec.depth)
        for parameter in self.layers.last.parameters():
            nn.init.zeros_(parameter)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[-2:]
        padded = functional.pad(images, (0, -width % self.multiple, 0, -height % self.multiple))
        with torch.autocast(images.device.type, torch.bfloat16, enabled=has_bfloat16(images.device)):
            result = self.layers(padded.contiguous(memory_format=torch.channels_last))
        return result[..., :height, :width].float()


def has_bfloat16(device: torch.device) -> bool:
    """In hardware; emulating it is slower than single precision."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()
