"""Any of the networks, for images of any size."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from models.networks.compact import CompactUnet
from models.networks.dense_unet import DenseUnet
from models.networks.spec import NetworkSpec
from models.networks.unet import Unet


class Backbone(nn.Module):
    """Maps images (batch, inputs, rows, columns) to (batch, outputs, rows, columns), padding them as the layers need.

    Its output starts at zero, so that training starts from whatever the caller adds it to.
    """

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

    @property
    def device(self) -> torch.device:
        return self.layers.last.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.layers.last.weight.dtype

    def freeze(self) -> None:
        """Prepare for inference: fold the batch norms, and convert the weights to the device's fastest precision."""
        if isinstance(self.layers, DenseUnet | Unet):
            self.layers.fold()
        self.to(dtype=_fastest_type(self.device), memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[-2:]
        if height % self.multiple or width % self.multiple:
            images = functional.pad(images, (0, -width % self.multiple, 0, -height % self.multiple))
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.training and has_bfloat16(self.device)):
            result = self.layers(images.to(self.dtype).contiguous(memory_format=torch.channels_last))
        return result[..., :height, :width].float()


def _fastest_type(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if has_bfloat16(device) else torch.float16 if device.type == "cuda" else torch.float32


def has_bfloat16(device: torch.device) -> bool:
    """Return whether the device computes in bfloat16 natively. Emulating it is slower than single precision."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
