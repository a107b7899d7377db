"""The layers that need no halo. Activations are `[T, H, W, C]` and contiguous."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..errors import UnsupportedError
from .conv.choice import choose_backend
from .conv.description import Activation
from .workspace import Workspace

GROUPS = 32
GROUP_EPSILON = 1e-6


def group_norm(ws: Workspace, name: str, x: Tensor, *, silu: bool = True) -> Activation:
    """GroupNorm with statistics from all of `x`, and then SiLU, as a function to apply to any part of `x`."""
    channels = x.shape[3]
    gain, bias = (ws.weight(f"{name}.{part}", torch.float32) for part in ("weight", "bias"))
    if gain.shape != (channels,) or channels % GROUPS:
        raise UnsupportedError(f"{name} has shape {list(gain.shape)}, not {channels} channels in {GROUPS} groups")
    if ws.dry:
        return Activation(gain, bias, silu)

    # Means and variances of parts combine without the cancellation of a sum of squares.
    parts = x.view(-1, channels).split(ws.tiling.pixels(channels))
    moments = []
    for part in parts:
        moments.append(torch.stack(torch.batch_norm_update_stats(part.float(), None, None, 0.0)))
        ws.advance(0)
    means, variances = torch.stack(moments).double().view(len(parts), 2, GROUPS, -1).unbind(1)
    shares = means.new_tensor([len(part) * GROUPS / x.numel() for part in parts])[:, None, None]
    mean = (shares * means).sum((0, 2), keepdim=True)
    variance = (shares * (variances + (means - mean) ** 2)).sum((0, 2), keepdim=True)
    exact = gain.view(GROUPS, -1) * torch.rsqrt(variance + GROUP_EPSILON)
    return Activation(exact.flatten().float(), (bias.view(GROUPS, -1) - mean * exact).flatten().float(), silu)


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
    size = min(len(sources), ws.tiling.pixels(max(inputs, outputs)))
    ws.buffer("ping", (size, outputs))
    if ws.dry:
        ws.reserve(size * outputs)
        ws.advance(2 * weight.numel() * len(sources))
        return out
    product = choose_backend(ws, len(sources))(weight.reshape(1, outputs, inputs, 1))
    for source, target in zip(sources.split(size), targets.split(size), strict=True):
        result = product(source[None, :, None], ws.buffer("ping", (1, len(source), 1, outputs)))
        torch.add(result.view(target.shape), bias, out=target)
        ws.advance(2 * weight.numel() * len(source))
    return out


def add_projection(ws: Workspace, name: str, h: Tensor, x: Tensor) -> Tensor:
    """`x += conv1x1(h)`, which ends an attention block. It overwrites `h`."""
    h = conv1x1(ws, name, h, h)
    return x if ws.dry else x.add_(h)


def activate(ws: Workspace, activation: Activation, x: Tensor) -> Tensor:
    """Apply an activation to all of `x`, into the other activation slot."""
    out, channels = ws.spare(x.shape, x), x.shape[3]
    if not ws.dry:
        size = ws.tiling.pixels(channels)
        for source, target in zip(x.view(-1, channels).split(size), out.view(-1, channels).split(size), strict=True):
            activation(source, target)
    return out


def attend(ws: Workspace, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
    """One head of attention over all pixels, a chunk of queries at a time. Every argument is `[N, C]`.

    Plain products and softmax: SDPA has returned wrong values on ROCm at this head size.
    """
    tokens, channels = q.shape
    size = max(1, min(tokens, ws.tiling.attention_values // tokens, ws.tiling.tile**2))
    ws.buffer("ping", (size, tokens))
    ws.buffer("pong", (size, channels))
    if ws.dry:
        ws.reserve(size * tokens + 4 * tokens * channels)
        ws.advance(4 * tokens**2 * channels)
        return
    backend = choose_backend(ws, tokens)
    with_keys, with_values = backend(k[None, :, :, None]), backend(v.T[None, :, :, None])
    for queries, target in zip(q.split(size), out.split(size), strict=True):
        scaled = (queries * channels**-0.5)[None, :, None]
        scores = with_keys(scaled, ws.buffer("ping", (1, len(queries), 1, tokens)))
        torch.softmax(scores, -1, out=scores)
        target.copy_(with_values(scores, ws.buffer("pong", scaled.shape)).view(target.shape))
        ws.advance(4 * len(queries) * tokens * channels)
