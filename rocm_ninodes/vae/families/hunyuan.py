"""The video autoencoder of HunyuanVideo 1.5, with ComfyUI's weight names.

Every 3x3x3 convolution is causal and repeats the edges. One attention spans the whole clip, so at the latent's size
the clip is held whole, and it streams on both sides of that.
"""

from collections.abc import Iterator
from functools import partial

from torch import Tensor

from ...operations.context import Cost
from ...operations.convolution.description import Padding
from ..layers import conv1x1, rms_norm, self_attention
from ..shuffling import Shuffle, twice
from ..stream import Stream
from ..workspace import Workspace
from .record import Family, Network, Scales

_SCALES = Scales(16, 4)
_PADDING = Padding("replicate", "replicate")
_SPACE, _SPACE_AND_TIME = Shuffle(1, 2, "tyxc"), Shuffle(2, 2, "tyxc")
_TIME_LEVELS = 2
"""Those nearest the latent."""


def decode(ws: Workspace, z: Tensor) -> Iterator[Tensor]:
    """`[t, h, w, C] -> [4t - 3, 16h, 16w, 3]` in about -1 to 1, a few frames at a time."""

    def entering() -> Iterator[Tensor]:
        for stream, (chunk,) in Stream(ws, first=False).split(2 * ws.tiling.frames, z):
            latent = ws.admit(chunk)
            x = stream.conv("decoder.conv_in.conv", latent, padding=_PADDING)
            ws.perform(partial(_add_repeated, x, latent))
            yield _residual(stream, "decoder.mid.block_1", x)

    def upward(stream: Stream, x: Tensor, level: int) -> Iterator[Tensor]:
        x, name = _blocks(stream, f"decoder.up.{level}.block", x), f"decoder.up.{level}.upsample.conv.conv"
        if f"{name}.weight" not in ws.weights:
            yield stream.conv("decoder.conv_out.conv", x, before=rms_norm(ws, "decoder.norm_out", x), padding=_PADDING)
            return
        shuffle = _SPACE_AND_TIME if level < _TIME_LEVELS else _SPACE
        for part, frames in stream.chunks(name, x, shuffle.frames, ws.shape(f"{name}.weight")[0]):
            y, alone = part.conv(name, frames, padding=_PADDING), shuffle.frames == 2 and name not in started
            started.add(name)
            ws.perform(partial(_add_repeated, y[alone:], frames[alone:]))
            if alone:  # the clip's first frame becomes one only, from the first half of each pixel's channels
                ws.perform(partial(_into_second_frame, y[:1], frames[:1]), Cost(loose=y[0].numel()))
            yield from upward(part, shuffle.spread(ws, y)[alone:], level + 1)

    started: set[str] = set()
    for stream, x in _attended(ws, "decoder.mid", entering(), len(z)):
        yield from upward(stream, x, 0)


def encode(ws: Workspace, clip: Tensor) -> Iterator[Tensor]:
    """`[T, H, W, 3] -> [(T + 3) // 4, h, w, C]`, the mean of the latent's distribution."""
    count, levels = (len(clip) + 3) // _SCALES.frames, ws.count("encoder.down.{}.downsample.conv.conv.weight")

    def downward() -> Iterator[Tensor]:
        for stream, (chunk,) in Stream(ws).split(_SCALES.frames, clip[: _SCALES.frames * count - 3]):
            x = stream.conv("encoder.conv_in.conv", ws.admit(chunk), padding=_PADDING)
            for level in range(levels):
                x = _blocks(stream, f"encoder.down.{level}.block", x)
                y = stream.conv(f"encoder.down.{level}.downsample.conv.conv", x, padding=_PADDING)
                shuffle = _SPACE_AND_TIME if level >= levels - _TIME_LEVELS else _SPACE
                y = shuffle.gather(ws, twice(y) if stream.first and shuffle.frames == 2 else y, x)
                (_SPACE if stream.first else shuffle).add_means(ws, x, y)
                x = y
            yield _residual(stream, "encoder.mid.block_1", _blocks(stream, f"encoder.down.{levels}.block", x))

    for stream, x in _attended(ws, "encoder.mid", downward(), count):
        z = stream.conv("encoder.conv_out.conv", x, before=rms_norm(ws, "encoder.norm_out", x), padding=_PADDING)
        Shuffle(1, 1).add_means(ws, x, z)
        yield z[..., : z.shape[3] // 2]


def _attended(ws: Workspace, name: str, chunks: Iterator[Tensor], count: int) -> Iterator[tuple[Stream, Tensor]]:
    """Collect a clip of `count` frames, attend over all of it, and stream it on through the block that follows."""
    done = 0
    for chunk in chunks:
        whole = ws.buffers.get("whole clip", (count, *chunk.shape[1:]))
        ws.perform(partial(whole[done : done + len(chunk)].copy_, chunk))
        done += len(chunk)
    del chunk
    ws.release_all_but("whole clip")
    whole = self_attention(ws, f"{name}.attn_1", whole, rms_norm(ws, f"{name}.attn_1.norm", whole, silu=False))
    ws.release_all_but("whole clip")
    for stream, (x,) in Stream(ws, first=False).split(ws.tiling.frames, whole):
        yield stream, _residual(stream, f"{name}.block_2", x)


def _blocks(stream: Stream, name: str, x: Tensor) -> Tensor:
    for index in range(stream.ws.count(name + ".{}.conv1.conv.weight")):
        x = _residual(stream, f"{name}.{index}", x)
    return x


def _residual(stream: Stream, name: str, x: Tensor) -> Tensor:
    ws = stream.ws
    h = stream.conv(f"{name}.conv1.conv", x, before=rms_norm(ws, f"{name}.norm1", x), padding=_PADDING)
    if f"{name}.nin_shortcut.conv.weight" in ws.weights:
        x = conv1x1(ws, f"{name}.nin_shortcut.conv", x, keep=[h])
    return stream.conv(f"{name}.conv2.conv", h, before=rms_norm(ws, f"{name}.norm2", h), padding=_PADDING, add_to=x)


def _into_second_frame(y: Tensor, x: Tensor) -> None:
    """Put the first frame with its shortcut where depth to space makes a cell's second frame of it."""
    half = y.unflatten(3, (4, 2, -1))[..., 0, :].flatten(3).clone()
    _add_repeated(half, x)
    y[..., half.shape[3] :] = half


def _add_repeated(out: Tensor, x: Tensor) -> None:
    """A shortcut in which each channel of `x` is added to several neighbouring ones."""
    out.unflatten(3, (x.shape[3], -1)).add_(x.unsqueeze(4))


HUNYUAN_15 = Family(
    name="HunyuanVideo 1.5",
    networks={
        "decode": Network(decode, "decoder.mid.attn_1.norm.gamma", ("decoder.",), unused=("temb_proj",)),
        "encode": Network(encode, "encoder.mid.attn_1.norm.gamma", ("encoder.",), unused=("temb_proj",)),
    },
    scales=lambda names: _SCALES,
    classes={
        "comfy.ldm.models.autoencoder": ("AutoencodingEngine", "DiagonalGaussianRegularizer", "EmptyRegularizer"),
        "comfy.ldm.hunyuan_video.vae_refiner": ("Encoder", "Decoder", "RMS_norm", "UpSmpl", "DnSmpl"),
        "comfy.ldm.modules.diffusionmodules.model": ("ResnetBlock", "AttnBlock", "CarriedConv3d"),
        "comfy.ops": ("Conv3d",),
    },
)
