"""Layers with the names and the habits of ComfyUI-GGUF's: a tensor subclass, dequantized and merged on every call.

Q8_0 and Q4_K move 7 and 15 bytes for each weight, as that pack's do. Their blocks are random, not made from weights.
"""

import enum

import torch
from comfy_host import comfy
from torch.utils._python_dispatch import _disable_current_modes


class Type(enum.Enum):
    """The weights and the bytes of a block."""

    Q8_0, Q4_K = (32, 34), (256, 144)


class Packed(torch.Tensor):
    tensor_type, patches = None, ()

    def like(self, other):
        vars(self).update(vars(other))
        return self

    def to(self, *args, **kwargs):
        return torch.Tensor.to(self, *args, **kwargs).as_subclass(Packed).like(self)

    def detach(self):
        return self

    @property
    def shape(self):
        return vars(self).get("tensor_shape") or self.size()


def packed(kind, shape, seed=0, device=None):
    """On a `device` its blocks are not drawn."""
    weights, size = kind.value
    count = shape.numel() // weights
    if device is None:
        blocks = torch.randint(256, (count, size), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
        scales = [1 / 74] if kind is Type.Q8_0 else [1 / 200, 7.5 / 200]
        blocks[:, : 2 * len(scales)] = (torch.tensor(scales) / shape[1] ** 0.5).half().view(torch.uint8)
    else:
        blocks = torch.empty(count, size, dtype=torch.uint8, device=device)
    with _disable_current_modes():
        tensor = blocks.as_subclass(Packed)
    tensor.tensor_type, tensor.tensor_shape = kind, shape
    return tensor


def _dequantize(blocks, kind, dtype):
    def factor(at):
        return blocks[:, at : at + 2].view(torch.float16).to(dtype or torch.float16)

    if kind is Type.Q8_0:
        return factor(0) * blocks[:, 2:].view(torch.int8)
    low, high = blocks[:, 4:12].unflatten(1, (2, 4)), blocks[:, None, 12:16]
    six_bits = torch.cat([low & 63, torch.cat([high & 15, high >> 4], 1) | (low >> 6 << 4)], 2)
    nibbles = (
        blocks[:, 16:].unflatten(1, (4, 1, 32))
        >> torch.arange(0, 8, 4, dtype=torch.uint8, device=blocks.device)[:, None]
    )
    values = (factor(0) * six_bits[:, 0])[..., None] * (nibbles & 15).flatten(1, 2)
    return values - (factor(2) * six_bits[:, 1])[..., None]


class GGMLOps(comfy.ops.manual_cast):
    class Linear(comfy.ops.manual_cast.Linear):
        dequant_dtype = patch_dtype = None
        made = 0

        def get_weight(self, tensor, dtype):
            GGMLOps.Linear.made += 1
            blocks = tensor.as_subclass(torch.Tensor)
            weight = _dequantize(blocks, tensor.tensor_type, self.dequant_dtype).view(tensor.shape).to(dtype)
            for loras, key in tensor.patches:
                weight = comfy.lora.calculate_weight(loras, weight, key)
            return weight

        def cast_bias_weight(self, x):
            return self.get_weight(self.weight.to(x.device), x.dtype), None if self.bias is None else self.bias.to(x)

        def forward_ggml_cast_weights(self, x):
            return torch.nn.functional.linear(x, *self.cast_bias_weight(x))

        def forward_comfy_cast_weights(self, x):
            is_packed = isinstance(self.weight, Packed)
            return self.forward_ggml_cast_weights(x) if is_packed else super().forward_comfy_cast_weights(x)


class Patcher(comfy.model_patcher.ModelPatcher):
    """It hangs a LoRA on a packed weight, and merges nothing."""

    def patch_weight_to_device(self, key, *args, **kwargs):
        weight = comfy.utils.get_attr(self.model, key)
        if not isinstance(weight, Packed):
            return super().patch_weight_to_device(key, *args, **kwargs)
        weight.patches = [(self.patches[key], key)] if key in self.patches else ()
        return None
