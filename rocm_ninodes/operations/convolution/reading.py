"""A layer's input as the kernels take it. They apply norm, SiLU and padding as they read."""

from typing import Any

import torch
from torch import Tensor

from ...device.halves import Peak, peak_of
from ...kernels.operation import ALIGNMENT
from .description import EDGES, Conv, Layer, too_narrow


def unreadable(conv: Conv) -> str | None:
    """Why no kernel takes a layer."""
    aligned = conv.inputs % ALIGNMENT == conv.outputs % ALIGNMENT == 0
    return too_narrow(conv) or (None if aligned else f"its channels are not multiples of {ALIGNMENT}")


def sources(layer: Layer) -> list[dict[str, Any] | None]:
    """For each of the layer's clips, the arguments with which a kernel reads it. None is one frame of zeros."""
    before, (_, height, width, channels) = layer.before, layer.x.shape
    unused = layer.x.new_empty(channels, dtype=torch.float32)
    common = {"height": height, "width": width, "channels": channels, "edge": EDGES.index(layer.conv.padding.space)}
    scales = unused if before is None else before.scale.float().contiguous()
    shifts = unused if before is None else torch.zeros_like(unused) if before.shift is None else before.shift
    mode = 0 if before is None else 2 if before.shift is None else 1

    def source(clip: Tensor) -> dict[str, Any]:
        factors = before.factors(clip, before.epsilon) if before and mode == 2 else unused
        apart = {"pixel_stride": channels if clip.is_contiguous() else clip.stride(2)}
        return {"x": clip, **apart, "factors": factors, "scales": scales, "shifts": shifts, "mode": mode, **common}

    return [None if clip is None else source(clip) for clip in layer.clips]


def input_peak(layer: Layer) -> Peak:
    """A bound on the layer's fp32 input after its activation. SiLU makes no value larger."""
    before = layer.before
    if before is not None and before.peak is not None:
        return before.peak
    if before is not None and before.shift is None:  # no value is above the length of its pixel
        return Peak(peak_of(before.scale).value, layer.conv.inputs**0.5)
    peak = layer.peak() if layer.peak else peak_of(*(clip for clip in layer.clips if clip is not None))
    if before is None or before.shift is None:
        return peak
    return peak_of(torch.addcmul(before.shift.abs(), before.scale.abs(), peak.value))
