"""The layers that need no halo. Activations are `[T, H, W, C]` and contiguous."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from ..errors import UnsupportedError
from ..operations.context import Cost
from ..operations.convolution.description import Activation
from ..operations.gemm import Shape, bound, choose_backend
from .statistics import GROUPS, choose_statistics
from .workspace import Workspace

GROUP_EPSILON = 1e-6


def group_norm(ws: Workspace, name: str, x: Tensor, *, silu: bool = True) -> Activation:
    """GroupNorm with statistics from all of `x`, and then SiLU, as a function to apply to any part of `x`."""
    channels = x.shape[3]
    gain, bias = (ws.weight(f"{name}.{part}", torch.float32) for part in ("weight", "bias"))
    if gain.shape != (channels,) or channels % GROUPS:
        raise UnsupportedError(f"{name} has shape {list(gain.shape)}, not {channels} channels in {GROUPS} groups")

    def measure() -> Activation:
        rows = x.view(-1, channels)
        return choose_statistics(ws, *rows.shape)(ws, rows, gain, bias, GROUP_EPSILON)

    return replace(ws.perform(measure) or Activation(gain, bias), silu=silu)


def rms_norm(ws: Workspace, name: str, x: Tensor, *, silu: bool = True) -> Activation:
    """RMS norm over each pixel's channels, and then SiLU, as a function to apply to any part of `x`."""
    channels = x.shape[3]
    gamma = ws.weight(f"{name}.gamma").flatten()
    if len(gamma) != channels:
        raise UnsupportedError(f"{name} has {len(gamma)} channels, not {channels}")
    return Activation(gamma, None, silu)


def conv1x1(ws: Workspace, name: str, x: Tensor, out: Tensor | None = None, keep: Sequence[Tensor] = ()) -> Tensor:
    """`[T, H, W, C] -> [T, H, W, K]`, into `out`. Without `out` the result may overwrite `x`, but not `keep`."""
    weight, bias = ws.weight(f"{name}.weight"), ws.weight(f"{name}.bias")
    outputs, inputs = weight.shape[0], x.shape[3]
    if weight.numel() != outputs * inputs or weight.shape[1] != inputs:
        raise UnsupportedError(f"{name} has shape {list(weight.shape)}, not 1x1 over {inputs} channels")
    shape = (*x.shape[:3], outputs)
    if out is None:
        # A narrower result never overtakes the pixels that are still to be read.
        out = x.view(-1)[: math.prod(shape)].view(shape) if outputs <= inputs else ws.spare(shape, x, *keep)
    if out.shape != shape:
        raise UnsupportedError(f"{name} gives {outputs} channels, not {out.shape[3]}")
    sources, targets = x.view(-1, inputs), out.view(-1, outputs)
    size = max(1, min(len(sources), ws.tiling.pixels(max(inputs, outputs))))

    def multiply() -> None:
        product = choose_backend(ws, len(sources), Shape(1, outputs, inputs))(weight.reshape(1, outputs, inputs, 1))
        for source, target in zip(sources.split(size), targets.split(size), strict=True):
            result = product(source[None, :, None], ws.buffers.get("ping", (1, len(source), 1, outputs)))
            torch.add(result.view(target.shape), bias, out=target)
            ws.advance(2 * weight.numel() * len(source))

    if len(sources):
        loose = size * (outputs + ws.halves * inputs)
        ws.perform(multiply, Cost(2 * weight.numel() * len(sources), {"ping": size * outputs}, loose))
    return out


def conv_in_time(ws: Workspace, name: str, windows: Sequence[Sequence[Tensor | None]], out: Tensor) -> None:
    """Each window of three frames (None is zeros) into its frames of `out`, `[windows, parts, H, W, C]`."""
    weight, bias = ws.weight(f"{name}.weight"), ws.weight(f"{name}.bias")
    _, parts, height, width, channels = out.shape
    if weight.shape != (parts * channels, channels, 3, 1, 1):
        raise UnsupportedError(f"{name} has shape {list(weight.shape)}, not 3x1x1 over {channels} channels")
    pixels, shape = height * width, Shape(1, len(weight), 3 * channels)
    size = min(pixels, ws.tiling.pixels(shape.inputs))

    def multiply() -> None:
        product = choose_backend(ws, pixels * len(windows), shape)(weight.transpose(1, 2).reshape(shape))
        for window, frames in zip(windows, out.flatten(2, 3), strict=True):
            for start in range(0, pixels, size):
                target = frames[:, start : start + size].transpose(0, 1)
                rows = ws.buffers.get("ping", (len(target), 3, channels))
                for part, frame in zip(rows.unbind(1), window, strict=True):
                    if frame is None:
                        part.zero_()
                    else:
                        part.copy_(frame.view(pixels, channels)[start : start + size])
                result = product(rows.view(1, len(rows), 1, -1), ws.buffers.get("pong", (1, len(rows), 1, len(weight))))
                torch.add(result.view(target.shape), bias.view(parts, channels), out=target)
                ws.advance(2 * weight.numel() * len(rows))

    slots = {"ping": size * shape.inputs, "pong": size * shape.outputs}
    loose = size * (shape.outputs + ws.halves * shape.inputs) + (2 + ws.halves) * weight.numel()
    ws.perform(multiply, Cost(2 * weight.numel() * pixels * len(windows), slots, loose))


def add_projection(ws: Workspace, name: str, h: Tensor, x: Tensor) -> Tensor:
    """`x += conv1x1(h)`, which ends an attention block. It overwrites `h`."""
    h = conv1x1(ws, name, h, h)
    ws.perform(lambda: x.add_(h))
    return x


def activate(ws: Workspace, activation: Activation, x: Tensor) -> Tensor:
    """Apply an activation to all of `x`, into the other activation slot."""
    out, channels = ws.spare(x.shape, x), x.shape[3]

    def apply() -> None:
        size = ws.tiling.pixels(channels)
        for source, target in zip(x.view(-1, channels).split(size), out.view(-1, channels).split(size), strict=True):
            activation(source, target)

    ws.perform(apply)
    return out


def attend(ws: Workspace, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
    """One head of attention over all pixels, a chunk of queries at a time. Every argument is `[N, C]`.

    Plain products and softmax: SDPA has returned wrong values on ROCm at this head size.
    """
    tokens, channels = q.shape
    size = max(1, min(tokens, ws.tiling.attention_values // tokens, ws.tiling.tile**2))

    def multiply() -> None:
        with_keys = choose_backend(ws, tokens, Shape(1, tokens, channels))(k[None, :, :, None])
        with_values = choose_backend(ws, tokens, Shape(1, channels, tokens))(v.T[None, :, :, None])
        share = cache(partial(bound, 1, q))
        for queries, target in zip(q.split(size), out.split(size), strict=True):
            scaled = (queries * channels**-0.5)[None, :, None]
            scores = with_keys(scaled, ws.buffers.get("ping", (1, len(queries), 1, tokens)))
            torch.softmax(scores, -1, out=scores)
            target.copy_(with_values(scores, ws.buffers.get("pong", scaled.shape), share).view(target.shape))
            ws.advance(4 * len(queries) * tokens * channels)

    loose = max(1, ws.halves) * size * tokens + 4 * tokens * channels
    ws.perform(multiply, Cost(4 * tokens**2 * channels, {"ping": size * tokens, "pong": size * channels}, loose))


def self_attention(ws: Workspace, name: str, x: Tensor, norm: Activation) -> Tensor:
    """A residual attention block over all frames of `x`, in place, with layers `q`, `k`, `v` and `proj_out`."""
    h = activate(ws, norm, x)
    parts = ws.buffers.get("attention", (3, *x.shape))
    q, k, v = (conv1x1(ws, f"{name}.{part}", h, out).flatten(0, 2) for part, out in zip("qkv", parts, strict=True))
    attend(ws, q, k, v, h.flatten(0, 2))
    ws.buffers.release("attention", "ping")
    return add_projection(ws, f"{name}.proj_out", h, x)
