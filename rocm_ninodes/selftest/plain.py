"""The Flux VAE's decoder in plain torch convolutions, with seeded weights that are drawn as a layer first asks."""

import math
import zlib

import torch
from torch import Tensor
from torch.nn import functional


def seeded(label: str, *shape: int, scale: float = 1.0) -> Tensor:
    """Normal noise on the CPU, the same for a label on every machine."""
    return scale * torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(label.encode())))


class PlainDecoder:
    """The real one has a width of 128."""

    def __init__(self, width: int, device: torch.device, dtype: torch.dtype) -> None:
        self._width, self._device, self._dtype = width, device, dtype
        self.weights: dict[str, Tensor] = {}

    def __call__(self, latent: Tensor) -> Tensor:
        """`[1, 1, h, w, 16] -> [1, 1, 8h, 8w, 3]` on the CPU, in about -1 to 1."""
        x = latent[0].movedim(3, 1).to(self._device, self._dtype).contiguous()
        x = self._block("mid.block_1", self._conv("conv_in", x, 4 * self._width, 3), 4)
        h = self._norm("mid.attn_1.norm", x)
        q, k, v = (self._conv(f"mid.attn_1.{part}", h, x.shape[1], 1).flatten(2) for part in "qkv")
        h = (v @ (k.mT @ q * x.shape[1] ** -0.5).softmax(1)).view(x.shape)
        x = self._block("mid.block_2", x + self._conv("mid.attn_1.proj_out", h, x.shape[1], 1), 4)
        for level, multiple in ((3, 4), (2, 4), (1, 2), (0, 1)):
            for index in range(3):
                x = self._block(f"up.{level}.block.{index}", x, multiple)
            if level:
                x = self._conv(f"up.{level}.upsample.conv", functional.interpolate(x, scale_factor=2), x.shape[1], 3)
        x = self._conv("conv_out", functional.silu(self._norm("norm_out", x)), 3, 3, gain=0.5)
        return x.movedim(1, 3)[None].float().cpu()

    def _block(self, name: str, x: Tensor, multiple: int) -> Tensor:
        h, outputs = x, multiple * self._width
        for index in (1, 2):
            h = self._conv(f"{name}.conv{index}", functional.silu(self._norm(f"{name}.norm{index}", h)), outputs, 3)
        return h + (x if x.shape[1] == outputs else self._conv(f"{name}.nin_shortcut", x, outputs, 1))

    def _conv(self, name: str, x: Tensor, outputs: int, size: int, gain: float = 1.0) -> Tensor:
        shape = (outputs, x.shape[1], size, size)
        weight = self._weight(f"{name}.weight", shape, gain / math.sqrt(math.prod(shape[1:])))
        return functional.conv2d(x, weight, self._weight(f"{name}.bias", shape[:1]), padding=size // 2)

    def _norm(self, name: str, x: Tensor) -> Tensor:
        gain = self._weight(f"{name}.weight", (x.shape[1],), mean=1)
        return functional.group_norm(x, 32, gain, self._weight(f"{name}.bias", (x.shape[1],)), 1e-6)

    def _weight(self, name: str, shape: tuple[int, ...], scale: float = 0.02, mean: float = 0) -> Tensor:
        name = f"decoder.{name}"
        if name not in self.weights:
            self.weights[name] = (mean + seeded(name, *shape, scale=scale)).to(self._device, self._dtype)
        return self.weights[name]
