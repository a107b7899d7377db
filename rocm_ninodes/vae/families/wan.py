"""The causal video autoencoders of WAN 2.1 (also Qwen-Image's) and WAN 2.2, with ComfyUI's weight names.

Qwen-Image 2.1's is WAN 2.2's for one frame, with a fifth level in place of the patches. Its shortcuts still spread and
gather the frames that it never has.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import torch
from torch import Tensor

from ...errors import UnsupportedError
from ..conv3x3 import conv3x3
from ..layers import activate, add_projection, attend, conv1x1, rms_norm
from ..shuffling import Shuffle, patches
from ..stream import Stream
from ..workspace import Workspace
from .record import Family, Network, Scales

_FRAMES_PER_LATENT = 4


@dataclass(frozen=True)
class _Level:
    """The residual blocks at one resolution, and the layer that leads to the next."""

    blocks: Sequence[str]
    resample: str | None
    changes_time: bool


def decode(ws: Workspace, z: Tensor, still: bool = False) -> Iterator[Tensor]:
    """`[t, h, w, C] -> [4t - 3, H, W, K]` in about -1 to 1, a few frames at a time. `still` is Qwen-Image 2.1."""
    nested = "decoder.upsamples.0.upsamples.0.residual.2.weight" in ws.weights  # WAN 2.2
    if nested:
        count = ws.count("decoder.upsamples.{}.upsamples.0.residual.2.weight")
        levels = [_levels(ws, f"decoder.upsamples.{index}.upsamples")[0] for index in range(count)]
    else:
        levels = _levels(ws, "decoder.upsamples")
    if still:
        levels = _for_one_frame(levels, range(3), z)

    def upward(stream: Stream, x: Tensor, depth: int) -> Iterator[Tensor]:
        level = levels[depth]
        skip = [stream.hold(f"skip {depth}", x)] if nested and level.resample else []
        for block in level.blocks:
            x = _residual(stream, block, x)
        if level.resample is None:
            x = stream.conv("decoder.head.2", x, before=rms_norm(ws, "decoder.head.0", x))
            yield patches(2).spread(ws, x) if nested and not still else x
            return

        # The small levels have large weights, so more frames share the cost of preparing them.
        size = ws.tiling.frames if depth == 0 or not level.changes_time else max(1, ws.tiling.frames // 2)
        if len(x) > size:
            x = stream.hold(f"level {depth}", x)
        for part, (frames, *skipped) in stream.split(size, x, *skip):
            if level.changes_time:
                frames = part.double_frames(f"{level.resample}.time_conv", frames)
            frames = conv3x3(ws, f"{level.resample}.resample.1", frames, scale=2)
            if skipped:
                ws.perform(partial(_add_repeated, frames, skipped[0], 2 if level.changes_time else 1))
            yield from upward(part, frames, depth + 1)

    for stream, (chunk,) in Stream(ws).split(ws.tiling.frames, z):
        x = stream.conv("decoder.conv1", conv1x1(ws, "conv2", ws.admit(chunk)))
        yield from upward(stream, _middle(stream, "decoder.middle", x), 0)


def encode(ws: Workspace, clip: Tensor, still: bool = False) -> Iterator[Tensor]:
    """`[T, H, W, K] -> [(T + 3) // 4, h, w, C]`, the mean of the latent's distribution."""
    count = ws.count("encoder.downsamples.{}.downsamples.0.residual.2.weight")  # WAN 2.2 nests its levels
    levels = [_levels(ws, f"encoder.downsamples.{index}.downsamples")[0] for index in range(count)]
    levels = levels or _levels(ws, "encoder.downsamples")
    if still:
        levels = _for_one_frame(levels, range(1, 4), clip)
    usable = len(clip) - (len(clip) - 1) % _FRAMES_PER_LATENT
    for stream, (chunk,) in Stream(ws).split(_FRAMES_PER_LATENT, clip[:usable]):
        x = ws.admit(chunk)
        x = stream.conv("encoder.conv1", patches(2).gather(ws, x) if count and not still else x)
        for level in levels:
            skip = _shortcut_input(stream, x, level) if count else None
            for block in level.blocks:
                x = _residual(stream, block, x)
            if level.resample:
                x = conv3x3(ws, f"{level.resample}.resample.1", x, scale=0.5)
            if level.changes_time:
                x = stream.halve_frames(f"{level.resample}.time_conv", x)
            if skip is not None:
                Shuffle(1 + level.changes_time, 1 + bool(level.resample)).add_means(ws, skip, x)
        x = _middle(stream, "encoder.middle", x)
        x = conv1x1(ws, "conv1", stream.conv("encoder.head.2", x, before=rms_norm(ws, "encoder.head.0", x)))
        yield x[..., : x.shape[3] // 2]


def _for_one_frame(levels: Sequence[_Level], in_time: range, clip: Tensor) -> list[_Level]:
    """Its layers in time never run, so their weights are not there to say which levels have them."""
    if len(clip) > 1:
        raise UnsupportedError(f"it is for single pictures, and was given {len(clip)} frames")
    return [replace(level, changes_time=depth in in_time) for depth, level in enumerate(levels)]


def _shortcut_input(stream: Stream, x: Tensor, level: _Level) -> Tensor:
    """A copy of `x`. Where frames are halved, the clip's first has one of zeros before it."""
    if not (stream.first and level.changes_time):
        return stream.hold("skip", x)
    skip = stream.ws.buffers.get("skip", (2, *x.shape[1:]))
    stream.ws.perform(lambda: (skip[0].zero_(), skip[1:].copy_(x)))
    return skip


def _levels(ws: Workspace, name: str) -> list[_Level]:
    levels: list[_Level] = []
    blocks: list[str] = []
    for layer in (f"{name}.{index}" for index in range(len(ws.weights))):
        if f"{layer}.residual.2.weight" in ws.weights:
            blocks.append(layer)
        elif f"{layer}.resample.1.weight" in ws.weights:
            levels.append(_Level(blocks, layer, f"{layer}.time_conv.weight" in ws.weights))
            blocks = []
        else:
            break
    return [*levels, _Level(blocks, None, False)]


def _middle(stream: Stream, name: str, x: Tensor) -> Tensor:
    x = _residual(stream, f"{name}.0", x)
    x = _attention(stream.ws, f"{name}.1", x)
    return _residual(stream, f"{name}.2", x)


def _residual(stream: Stream, name: str, x: Tensor) -> Tensor:
    ws = stream.ws
    h = stream.conv(f"{name}.residual.2", x, before=rms_norm(ws, f"{name}.residual.0", x))
    if f"{name}.shortcut.weight" in ws.weights:
        x = conv1x1(ws, f"{name}.shortcut", x, keep=[h])
    return stream.conv(f"{name}.residual.6", h, before=rms_norm(ws, f"{name}.residual.3", h), add_to=x)


def _attention(ws: Workspace, name: str, x: Tensor) -> Tensor:
    """Each frame attends to itself alone."""
    h = activate(ws, rms_norm(ws, f"{name}.norm", x, silu=False), x)
    for frame in h.split(1):
        qkv = conv1x1(ws, f"{name}.to_qkv", frame, ws.buffers.get("attention", (*frame.shape[:3], 3 * x.shape[3])))
        q, k, v = qkv.flatten(0, 2).chunk(3, dim=1)
        attend(ws, q, k, v, frame.flatten(0, 2))
    return add_projection(ws, f"{name}.proj", h, x)


def _add_repeated(out: Tensor, x: Tensor, steps: int) -> None:
    """WAN 2.2's shortcut: repeat the channels of `x`, and spread them over `steps` frames and 2x2 pixels."""
    spread = out.shape[3] * steps * 4
    sources = (torch.arange(spread, device=x.device) // (spread // x.shape[3])).view(-1, steps, 2, 2)
    targets = out.unflatten(0, (len(x), -1))
    made = targets.shape[1]  # the clip's first frame becomes one frame only, the last of its steps
    for frame, step, row, column in product(range(len(x)), range(made), range(2), range(2)):
        targets[frame, step, row::2, column::2] += x[frame].index_select(
            2, sources[:, steps - made + step, row, column]
        )


_SHARED = ("WanVAE", "Encoder3d", "Decoder3d", "ResidualBlock", "Resample")
_CLASSES = {"comfy.ldm.wan.vae": (*_SHARED, "AttentionBlock", "CausalConv3d", "RMS_norm"), "comfy.ops": ("Conv2d",)}

WAN_21 = Family(
    name="WAN 2.1",
    networks={
        "decode": Network(decode, "decoder.upsamples.0.residual.0.gamma", ("decoder.", "conv2.")),
        "encode": Network(encode, "encoder.downsamples.0.residual.0.gamma", ("encoder.", "conv1.")),
    },
    scales=lambda names: Scales(8, _FRAMES_PER_LATENT),
    classes=_CLASSES,
)
WAN_22 = Family(
    name="WAN 2.2",
    networks={
        "decode": Network(decode, "decoder.upsamples.0.upsamples.0.residual.0.gamma", ("decoder.", "conv2.")),
        "encode": Network(encode, "encoder.downsamples.0.downsamples.0.residual.0.gamma", ("encoder.", "conv1.")),
    },
    scales=lambda names: Scales(16, _FRAMES_PER_LATENT),
    classes={
        **_CLASSES,
        "comfy.ldm.wan.vae2_2": (*_SHARED, "Up_ResidualBlock", "DupUp3D", "Down_ResidualBlock", "AvgDown3D"),
    },
)
QWEN_IMAGE_21 = Family(
    name="Qwen-Image 2.1",
    networks={
        way: Network(partial(run, still=True), f"{levels}.residual.0.gamma", prefixes, unused=("time_conv",))
        for way, run, levels, prefixes in (
            ("decode", decode, "decoder.upsamples.4.upsamples.0", ("decoder.", "conv2.")),
            ("encode", encode, "encoder.downsamples.4.downsamples.0", ("encoder.", "conv1.")),
        )
    },
    scales=lambda names: Scales(16),
    classes=WAN_22.classes,
)
