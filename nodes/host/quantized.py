"""Which linear layers make their weight anew on every call, and what that weight depends on."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ...rocm_ninodes.operations.linear.routing import Quantized
from ...rocm_ninodes.sampling.weight_cache import Format
from . import needs
from .checks import inside
from .foreign import home_of, is_foreign, reachable, replaced, swapped_in_class

METHOD = "forward_comfy_cast_weights"
"""It makes the weight and multiplies. Input scales, hooks and bypass LoRAs are all outside it."""
_STOCK_METHODS = (METHOD, "_forward")
_GGUF_METHODS = (METHOD, "forward_ggml_cast_weights", "cast_bias_weight", "get_weight")
_EMULATED = {"float8_e4m3fn": "fp8", "float8_e5m2": "fp8", "mxfp8": "mxfp8", "nvfp4": "nvfp4"}
"""By ComfyUI's `quant_format`. Any other has a kernel of its own."""
_DEQUANTIZED_LAYOUTS = tuple(f"TensorCore{name}Layout" for name in ("FP8", "FP8E4M3", "FP8E5M2", "MXFP8", "NVFP4"))
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def is_quantized(tensor: object) -> bool:
    """Whether it is one of ComfyUI's quantized tensors, which carry their scales."""
    return isinstance(tensor, inside("comfy.quant_ops").QuantizedTensor)


def dequantized_by_stock(weight: Any) -> Quantized | None:
    """A weight that `F.linear` dequantizes for a plain input. None for any other, such as one in int8."""
    if needs.QUANTIZED.lack or not is_quantized(weight) or not has_dequantized_layout(weight):
        return None
    parts = weight.state_dict()
    values, scale = parts.get(""), parts.get("_scale")
    is_e4m3 = len(parts) == 2 and values is not None and values.dtype == torch.float8_e4m3fn
    has_one_scale = is_e4m3 and (scale.numel(), scale.dtype, scale.device) == (1, torch.float32, values.device)
    return Quantized(weight.dequantize, (values, scale) if has_one_scale and values.is_contiguous() else None)


def has_dequantized_layout(weight: Any) -> bool:
    """Such a weight is also dequantized for any operator that ComfyUI does not know."""
    return getattr(weight, "_layout_cls", None) in _DEQUANTIZED_LAYOUTS


def known_quantizations() -> Any:
    """The names of the formats that this ComfyUI reads."""
    return inside("comfy.quant_ops").QUANT_ALGOS


def remade_layers(model: nn.Module) -> dict[str, tuple[Any, Format]]:
    """By name: each such layer of stock's or of ComfyUI-GGUF's, with its format."""
    linears = (
        (name, layer)
        for name, layer in model.named_modules()
        if type(layer).__name__ == "Linear" and hasattr(layer, METHOD) and layer.weight is not None
    )
    formats = ((name, layer, _gguf_format(layer) or _stock_format(layer)) for name, layer in linears)
    return {name: (layer, found) for name, layer, found in formats if found}


def _stock_format(layer: Any) -> Format | None:
    if is_quantized(layer.weight):
        emulated = layer._full_precision_mm or getattr(layer, "comfy_force_cast_weights", False)
        name = _EMULATED.get(layer.quant_format) if emulated else None
    else:
        name = "fp8" if layer.weight.dtype in _FP8 else None
    if name is None or is_foreign(type(layer)) or vars(layer).keys() & _STOCK_METHODS:
        return None
    changed = swapped_in_class(type(layer), _STOCK_METHODS) or replaced(["comfy.ops:cast_bias_weight"])
    return None if changed else Format(name)


def _gguf_format(layer: Any) -> Format | None:
    kind = type(layer)
    if kind.__qualname__ != "GGMLOps.Linear" or vars(layer).keys() & _GGUF_METHODS:
        return None
    name = getattr(getattr(layer.weight, "tensor_type", None), "name", None)
    if name in (None, "F16", "F32") or any(
        home_of(getattr(kind, method, None)) != kind.__module__ for method in _GGUF_METHODS
    ):
        return None
    loras = _loras_of(layer)
    # Another pack's patch may give something else each time that it is merged.
    if loras and (any(map(is_foreign, reachable(loras))) or replaced(["comfy.lora:calculate_weight"])):
        return None
    return Format(name, len(loras))


def state_of(model: Any, layer: Any) -> Hashable:
    """None while a function changes the weight on each call."""
    if layer.weight_function or layer.bias_function:
        return None
    gguf_settings = getattr(layer, "dequant_dtype", None), getattr(layer, "patch_dtype", None)
    return model.current_weight_patches_uuid, id(layer.weight), id(layer.bias), gguf_settings


def sources_of(layer: Any) -> list[Tensor]:
    """The stored tensors that a layer's weight and bias are made from. The numbers of GGUF's LoRAs come as one more."""
    loras = [vars(part) if hasattr(part, "weights") else part for part in reachable(_loras_of(layer))]
    tensors, numbers = [], []
    parts: Iterable[Any] = reachable([layer.weight, layer.bias, loras])
    for part in parts:
        if is_quantized(part):
            tensors += part.state_dict("weight").values()
        elif isinstance(part, Tensor):
            tensors.append(part.as_subclass(Tensor))
        elif isinstance(part, int | float):
            numbers.append(part)
    return [*tensors, torch.tensor(numbers, dtype=torch.float64, device="cpu")] if numbers else tensors


def is_ggufs(kind: type) -> bool:
    """Whether it is one of ComfyUI-GGUF's layers, which write into no weight."""
    return kind.__qualname__.startswith("GGMLOps.")


def _loras_of(layer: Any) -> list[Any]:
    return [lora for listed, _ in getattr(layer.weight, "patches", ()) for lora in listed]


class Operands(TorchFunctionMode):
    """Notes what a layer's own code gives to `F.linear`, so that no second way of making a weight exists."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self._x = x
        self.products: list[tuple[Tensor, Tensor | None, Tensor]] = []
        """The weight, the bias and the result of each product with `x`."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not functional.linear or kwargs or len(args) != 3 or args[0] is not self._x:
            return func(*args, **kwargs or {})
        x, weight, bias = args
        if is_quantized(weight):  # as the product with a plain input does itself
            weight = weight.dequantize()
        self.products.append((weight, bias, func(x, weight, bias)))
        return self.products[-1][2]
