"""The video autoencoders of LTX-2 and LTX-2.3, with ComfyUI's weight names.

Every convolution is 3x3x3 and repeats a clip's end frames. In the decoder it looks one frame ahead.
The older LTX-Video decoders draw noise, so they cannot be exact and stay with stock.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ...errors import UnsupportedError
from ...operations.convolution.description import Activation, Padding
from ..shuffling import Shuffle, patches, twice
from ..stream import Stream
from ..workspace import Workspace
from .record import Family, Network, Scales

_SCALES = Scales(32, 8)
_PATCH, _NORM_EPSILON = 4, 1e-8
_SHUFFLES = {8: Shuffle(2, 2), 4: Shuffle(1, 2), 2: Shuffle(2, 1)}
_ENCODING = Padding("zeros", "replicate")


def decode(padding: Padding, shortcuts: bool, ws: Workspace, z: Tensor) -> Iterator[Tensor]:
    """`[t, h, w, C] -> [8t - 7, 32h, 32w, 3]` in about -1 to 1. With `shortcuts`, an upsampling adds its input."""
    levels = ws.count("decoder.up_blocks.{}.conv.conv.weight", 1, 2)
    started: set[str] = set()

    def upward(stream: Stream, x: Tensor, level: int) -> Iterator[Tensor]:
        x = _blocks(stream, f"decoder.up_blocks.{2 * level}", x, padding)
        if level == levels:
            x = stream.conv("decoder.conv_out.conv", x, before=_pixel_norm(x), padding=padding)
            yield from [patches(_PATCH).spread(ws, x)] if len(x) else []
            return
        name = f"decoder.up_blocks.{2 * level + 1}.conv.conv"
        shuffle = _shuffle(name, ws.shape(f"{name}.weight")[0], _width(ws, f"decoder.up_blocks.{2 * level + 2}"))
        for part, frames in stream.chunks(name, x, shuffle.frames, ws.shape(f"{name}.weight")[0]):
            y = part.conv(name, frames, padding=padding)
            if shortcuts:  # the input's channels, again and again
                skip = part.delay(f"{name} shortcut", frames, padding.ahead, y)
                ws.perform(partial(y.unflatten(3, (y.shape[3] // skip.shape[3], -1)).add_, skip.unsqueeze(3)))
            y = shuffle.spread(ws, y)
            if len(y) and shuffle.frames == 2 and name not in started:  # the clip's first frame becomes one only
                y = y[1:]
                started.add(name)
            if len(y) or part.last:
                yield from upward(part, y, level + 1)

    mean, deviation = _statistics(ws)
    for stream, (chunk,) in Stream(ws, first=False).split(2 * ws.tiling.frames, z):
        x = ws.admit(chunk)
        ws.perform(partial(torch.addcmul, mean, x, deviation, out=x))
        yield from upward(stream, stream.conv("decoder.conv_in.conv", x, padding=padding), 0)


def encode(ws: Workspace, clip: Tensor) -> Iterator[Tensor]:
    """`[T, H, W, 3] -> [(T + 7) // 8, h, w, C]`, the mean of the latent's distribution."""
    levels, (mean, deviation) = ws.count("encoder.down_blocks.{}.conv.conv.weight", 1, 2), _statistics(ws)
    usable = len(clip) - (len(clip) - 1) % _SCALES.frames
    for stream, (chunk,) in Stream(ws).split(_SCALES.frames, clip[:usable]):
        x = stream.conv("encoder.conv_in.conv", patches(_PATCH).gather(ws, ws.admit(chunk)), padding=_ENCODING)
        for level in range(levels):
            x = _blocks(stream, f"encoder.down_blocks.{2 * level}", x, _ENCODING)
            name = f"encoder.down_blocks.{2 * level + 1}.conv.conv"
            y = stream.conv(name, x, padding=_ENCODING)
            shuffle = _shuffle(name, _width(ws, f"encoder.down_blocks.{2 * level + 2}"), y.shape[3])
            if stream.first and shuffle.frames == 2:
                x, y = twice(x), twice(y)
            y = shuffle.gather(ws, y, x)
            shuffle.add_means(ws, x, y)
            x = y
        x = _blocks(stream, f"encoder.down_blocks.{2 * levels}", x, _ENCODING)
        z = stream.conv("encoder.conv_out.conv", x, before=_pixel_norm(x), padding=_ENCODING)[..., : len(mean)]
        ws.perform(partial(torch.addcmul, -mean / deviation, z, 1 / deviation, out=z))
        yield z


def _blocks(stream: Stream, name: str, x: Tensor, padding: Padding) -> Tensor:
    for block in (
        f"{name}.res_blocks.{index}" for index in range(stream.ws.count(name + ".res_blocks.{}.conv1.conv.weight"))
    ):
        h = stream.conv(f"{block}.conv1.conv", x, before=_pixel_norm(x), padding=padding)
        if padding.ahead:
            x = stream.delay(block, x, 2 * padding.ahead, h)
        x = stream.conv(f"{block}.conv2.conv", h, before=_pixel_norm(h), padding=padding, add_to=x)
    return x


def _pixel_norm(x: Tensor) -> Activation:
    return Activation(x.new_ones(x.shape[3]), None, epsilon=_NORM_EPSILON)


def _statistics(ws: Workspace) -> tuple[Tensor, Tensor]:
    return ws.weight("per_channel_statistics.mean-of-means"), ws.weight("per_channel_statistics.std-of-means")


def _width(ws: Workspace, name: str) -> int:
    return ws.shape(f"{name}.res_blocks.0.conv1.conv.weight")[1]


def _shuffle(name: str, coarse: int, fine: int) -> Shuffle:
    """The channels on both sides tell whether a layer changes time, space or both."""
    if coarse % fine or coarse // fine not in _SHUFFLES:
        raise UnsupportedError(f"{name} does not trade {coarse} channels for pixels of {fine}")
    return _SHUFFLES[coarse // fine]


def _family(name: str, marker: str, space: str, shortcuts: bool, encoder: dict[str, Network]) -> Family:
    padding, prefixes = Padding(space, "replicate", 1), ("decoder.", "per_channel_statistics.")
    return Family(
        name=name,
        networks={"decode": Network(partial(decode, padding, shortcuts), marker, prefixes, space), **encoder},
        scales=lambda names: _SCALES,
        classes={
            "comfy.ldm.lightricks.vae.causal_video_autoencoder": (
                *("VideoVAE", "Encoder", "Decoder", "UNetMidBlock3D", "ResnetBlock3D"),
                *("DepthToSpaceUpsample", "SpaceToDepthDownsample", "processor"),
            ),
            "comfy.ldm.lightricks.vae.causal_conv3d": ("CausalConv3d",),
            "comfy.ldm.lightricks.vae.pixel_norm": ("PixelNorm",),
            "comfy.ops": ("Conv3d",),
        },
    )


_ENCODER = Network(encode, "encoder.down_blocks.7.conv.conv.weight", ("encoder.", "per_channel_statistics."))
"""Both have the same one, but for its sizes."""
LTX_23 = _family("LTX-2.3", "decoder.up_blocks.7.conv.conv.weight", "zeros", False, {})
LTX_2 = _family("LTX-2", "decoder.up_blocks.5.conv.conv.weight", "reflect", True, {"encode": _ENCODER})
