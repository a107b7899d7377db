"""Each network the obvious way: whole, channels first, in torch's own layers. It shares no code with the engine.

It is slow and hungry. `replay` and `selftest` judge the engine by it.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import count, takewhile

import torch
from torch import Tensor
from torch.nn import functional

Weights = Mapping[str, Tensor]
Layer = Callable[[Weights, str, Tensor], Tensor]


def run_plainly(network: str, weights: Weights, clip: Tensor) -> Tensor:
    """`[B, T, H, W, C] -> [B, T', H', W', K]`, in the dtype and on the device of the weights."""
    run = _NETWORKS[network]
    return torch.cat([run(weights, item.movedim(4, 1).contiguous()).movedim(1, 4) for item in clip.split(1)])


def _conv(w: Weights, name: str, x: Tensor, space: str = "constant", time: str = "constant", ahead: int = 0) -> Tensor:
    """`[1, C, T, H, W]` keeps its size. In time it reads `ahead` later frames, and the rest from the past."""
    weight, bias = w[f"{name}.weight"], w[f"{name}.bias"]
    if weight.ndim == 4:
        return _by_frame(partial(functional.conv2d, weight=weight, bias=bias, padding=weight.shape[3] // 2), x)
    x = _by_frame(partial(functional.pad, pad=[weight.shape[4] // 2] * 4, mode=space), x)
    return functional.conv3d(functional.pad(x, (0, 0, 0, 0, weight.shape[2] - 1 - ahead, ahead), time), weight, bias)


def _by_frame(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return function(x[0].transpose(0, 1)).transpose(0, 1)[None]


def _halved(w: Weights, name: str, x: Tensor) -> Tensor:
    return _by_frame(
        lambda y: functional.conv2d(functional.pad(y, (0, 1, 0, 1)), w[f"{name}.weight"], w[f"{name}.bias"], 2), x
    )


def _doubled(w: Weights, name: str, x: Tensor) -> Tensor:
    return _conv(w, name, _by_frame(partial(functional.interpolate, scale_factor=2), x))


def _spread(x: Tensor, frames: int, pixels: int, order: str = "ctyx") -> Tensor:
    sizes = {"c": -1, "t": frames, "y": pixels, "x": pixels}
    cells = torch.einsum(f"b{order}THW->bcTtHyWx", x.unflatten(1, [sizes[axis] for axis in order]))
    return cells.flatten(6).flatten(4, 5).flatten(2, 3)


def _gathered(x: Tensor, frames: int, pixels: int, order: str = "ctyx") -> Tensor:
    cells = x.unflatten(4, (-1, pixels)).unflatten(3, (-1, pixels)).unflatten(2, (-1, frames))
    return torch.einsum(f"bcTtHyWx->b{order}THW", cells).flatten(1, 4)


def _plus_means(y: Tensor, x: Tensor) -> Tensor:
    return y + torch.unflatten(x, 1, (y.shape[1], -1)).mean(2)


def _plus_repeats(y: Tensor, x: Tensor) -> Tensor:
    return y + x.repeat_interleave(y.shape[1] // x.shape[1], 1)


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = k.flatten(2).mT @ q.flatten(2) / math.sqrt(q.shape[1])
    return (v.flatten(2) @ scores.softmax(1)).view(q.shape)


def _rms(w: Weights, name: str, x: Tensor) -> Tensor:
    return functional.normalize(x, dim=1) * math.sqrt(x.shape[1]) * w[f"{name}.gamma"].view(-1, 1, 1, 1)


def _listed(w: Weights, pattern: str) -> Iterator[str]:
    """`pattern.format(0)`, `pattern.format(1)` and so on, while there are weights under that name."""
    return takewhile(lambda name: any(key.startswith(f"{name}.") for key in w), map(pattern.format, count()))


def _kl_norm(w: Weights, name: str, x: Tensor) -> Tensor:
    return functional.group_norm(x, 32, w[f"{name}.weight"], w[f"{name}.bias"], 1e-6)


def _block(conv: Layer, norm: Layer, w: Weights, name: str, x: Tensor) -> Tensor:
    """KL's and Hunyuan's, which differ in their convolution and their norm."""
    h = conv(w, f"{name}.conv1", functional.silu(norm(w, f"{name}.norm1", x)))
    h = conv(w, f"{name}.conv2", functional.silu(norm(w, f"{name}.norm2", h)))
    shortcut = f"{name}.nin_shortcut"
    return h + (conv(w, shortcut, x) if any(key.startswith(f"{shortcut}.") for key in w) else x)


def _middle(conv: Layer, norm: Layer, w: Weights, name: str, x: Tensor) -> Tensor:
    x = _block(conv, norm, w, f"{name}.block_1", x)
    h = norm(w, f"{name}.attn_1.norm", x)
    h = _attend(*(_conv(w, f"{name}.attn_1.{part}", h) for part in "qkv"))
    return _block(conv, norm, w, f"{name}.block_2", x + _conv(w, f"{name}.attn_1.proj_out", h))


_kl_block, _kl_middle = partial(_block, _conv, _kl_norm), partial(_middle, _conv, _kl_norm)


def _kl_statistics(w: Weights) -> tuple[Tensor, Tensor]:
    return w["bn.running_mean"].view(-1, 1, 1, 1), (w["bn.running_var"] + 1e-4).sqrt().view(-1, 1, 1, 1)


def _kl_decode(w: Weights, x: Tensor) -> Tensor:
    if "bn.running_mean" in w:
        mean, deviation = _kl_statistics(w)
        x = _spread(x * deviation + mean, 1, 2)
    if "post_quant_conv.weight" in w:
        x = _conv(w, "post_quant_conv", x)
    x = _kl_middle(w, "decoder.mid", _conv(w, "decoder.conv_in", x))
    for level in reversed(list(_listed(w, "decoder.up.{}"))):
        for block in _listed(w, level + ".block.{}"):
            x = _kl_block(w, block, x)
        if f"{level}.upsample.conv.weight" in w:
            x = _doubled(w, f"{level}.upsample.conv", x)
    return _conv(w, "decoder.conv_out", functional.silu(_kl_norm(w, "decoder.norm_out", x)))


def _kl_encode(w: Weights, x: Tensor) -> Tensor:
    x = _conv(w, "encoder.conv_in", x)
    for level in _listed(w, "encoder.down.{}"):
        for block in _listed(w, level + ".block.{}"):
            x = _kl_block(w, block, x)
        if f"{level}.downsample.conv.weight" in w:
            x = _halved(w, f"{level}.downsample.conv", x)
    x = _conv(w, "encoder.conv_out", functional.silu(_kl_norm(w, "encoder.norm_out", _kl_middle(w, "encoder.mid", x))))
    z = (_conv(w, "quant_conv", x) if "quant_conv.weight" in w else x).chunk(2, 1)[0]
    if "bn.running_mean" not in w:
        return z
    mean, deviation = _kl_statistics(w)
    return (_gathered(z, 1, 2) - mean) / deviation


def _wan_layer(w: Weights, name: str, x: Tensor) -> Tensor:
    """A residual block, an attention, a resampling, or a whole level of WAN 2.2."""
    decoding, first, later = name.startswith("decoder"), x[:, :, :1], x[:, :, 1:]
    if f"{name}.residual.2.weight" in w:
        h = _conv(w, f"{name}.residual.2", functional.silu(_rms(w, f"{name}.residual.0", x)))
        h = _conv(w, f"{name}.residual.6", functional.silu(_rms(w, f"{name}.residual.3", h)))
        return h + (_conv(w, f"{name}.shortcut", x) if f"{name}.shortcut.weight" in w else x)
    if f"{name}.to_qkv.weight" in w:
        qkv = _conv(w, f"{name}.to_qkv", _rms(w, f"{name}.norm", x))
        return x + _conv(w, f"{name}.proj", _by_frame(lambda qkv: _attend(*qkv.chunk(3, 1)), qkv))
    if f"{name}.resample.1.weight" not in w:
        return _wan_level(w, list(_listed(w, name + (".upsamples.{}" if decoding else ".downsamples.{}"))), x)
    in_time = f"{name}.time_conv.weight" in w and later.numel()
    if decoding:
        if in_time:
            x = torch.cat([first, _spread(_conv(w, f"{name}.time_conv", later), 2, 1, "tyxc")], 2)
        return _doubled(w, f"{name}.resample.1", x)
    x = _halved(w, f"{name}.resample.1", x)
    if in_time:
        later = functional.conv3d(x, w[f"{name}.time_conv.weight"], w[f"{name}.time_conv.bias"], (2, 1, 1))
        return torch.cat([x[:, :, :1], later], 2)
    return x


def _wan_level(w: Weights, layers: list[str], x: Tensor) -> Tensor:
    still = w[f"{layers[0]}.residual.2.weight"].shape[2] == 1  # Qwen-Image 2.1, whose layers in time never run
    depth = int(layers[0].split(".")[2]) - layers[0].startswith("encoder")
    frames = 2 if (depth in range(3) if still else f"{layers[-1]}.time_conv.weight" in w) else 1
    pixels, y = 2 if f"{layers[-1]}.resample.1.weight" in w else 1, x
    for layer in layers:
        y = _wan_layer(w, layer, y)
    if layers[0].startswith("encoder"):
        return _plus_means(y, _gathered(functional.pad(x, (0, 0, 0, 0, frames - 1, 0)), frames, pixels))
    if pixels == 1:
        return y
    return y + _spread(x.repeat_interleave(y.shape[1] * frames * 4 // x.shape[1], 1), frames, 2)[:, :, frames - 1 :]


def _wan_decode(patch: int, w: Weights, x: Tensor) -> Tensor:
    x = _conv(w, "decoder.conv1", _conv(w, "conv2", x))
    for layer in (*_listed(w, "decoder.middle.{}"), *_listed(w, "decoder.upsamples.{}")):
        x = _wan_layer(w, layer, x)
    return _spread(_conv(w, "decoder.head.2", functional.silu(_rms(w, "decoder.head.0", x))), 1, patch, "ctxy")


def _wan_encode(patch: int, w: Weights, x: Tensor) -> Tensor:
    x = _conv(w, "encoder.conv1", _gathered(_whole_groups(x, 4), 1, patch, "ctxy"))
    for layer in (*_listed(w, "encoder.downsamples.{}"), *_listed(w, "encoder.middle.{}")):
        x = _wan_layer(w, layer, x)
    return _conv(w, "conv1", _conv(w, "encoder.head.2", functional.silu(_rms(w, "encoder.head.0", x)))).chunk(2, 1)[0]


def _whole_groups(x: Tensor, frames: int) -> Tensor:
    return x[:, :, : x.shape[2] - (x.shape[2] - 1) % frames]


def _first_twice(x: Tensor) -> Tensor:
    return torch.cat([x[:, :, :1], x], 2)


def _ltx_activated(x: Tensor) -> Tensor:
    return functional.silu(x / (x.square().mean(1, keepdim=True) + 1e-8).sqrt())


def _ltx_blocks(w: Weights, conv: Callable[[str, Tensor], Tensor], name: str, x: Tensor) -> Tensor:
    for block in _listed(w, name + ".res_blocks.{}"):
        x = x + conv(f"{block}.conv2.conv", _ltx_activated(conv(f"{block}.conv1.conv", _ltx_activated(x))))
    return x


def _ltx_statistics(w: Weights) -> list[Tensor]:
    return [w[f"per_channel_statistics.{name}-of-means"].view(-1, 1, 1, 1) for name in ("mean", "std")]


_LTX_CELLS = {8: (2, 2), 4: (1, 2), 2: (2, 1)}


def _ltx_decode(space: str, shortcuts: bool, w: Weights, x: Tensor) -> Tensor:
    conv, (mean, deviation) = partial(_conv, w, space=space, time="replicate", ahead=1), _ltx_statistics(w)
    names = list(_listed(w, "decoder.up_blocks.{}"))
    x = _ltx_blocks(w, conv, names[0], conv("decoder.conv_in.conv", x * deviation + mean))
    for name, blocks in zip(names[1::2], names[2::2], strict=True):
        y = conv(f"{name}.conv.conv", x)
        if shortcuts:
            y = y + x.repeat(1, y.shape[1] // x.shape[1], 1, 1, 1)
        frames, pixels = _LTX_CELLS[y.shape[1] // len(w[f"{blocks}.res_blocks.0.conv1.conv.bias"])]
        x = _ltx_blocks(w, conv, blocks, _spread(y, frames, pixels)[:, :, frames - 1 :])
    return _spread(conv("decoder.conv_out.conv", _ltx_activated(x)), 1, 4, "ctxy")


def _ltx_encode(w: Weights, x: Tensor) -> Tensor:
    conv, (mean, deviation) = partial(_conv, w, time="replicate"), _ltx_statistics(w)
    names = list(_listed(w, "encoder.down_blocks.{}"))
    x = _ltx_blocks(w, conv, names[0], conv("encoder.conv_in.conv", _gathered(_whole_groups(x, 8), 1, 4, "ctxy")))
    for name, blocks in zip(names[1::2], names[2::2], strict=True):
        frames, pixels = _LTX_CELLS[
            len(w[f"{blocks}.res_blocks.0.conv1.conv.bias"]) // len(w[f"{name}.conv.conv.bias"])
        ]
        x = _first_twice(x) if frames == 2 else x
        x = _plus_means(_gathered(conv(f"{name}.conv.conv", x), frames, pixels), _gathered(x, frames, pixels))
        x = _ltx_blocks(w, conv, blocks, x)
    return (conv("encoder.conv_out.conv", _ltx_activated(x))[:, : len(mean)] - mean) / deviation


def _hunyuan_conv(w: Weights, name: str, x: Tensor) -> Tensor:
    return _conv(w, f"{name}.conv", x, "replicate", "replicate")


_hunyuan_block, _hunyuan_middle = partial(_block, _hunyuan_conv, _rms), partial(_middle, _hunyuan_conv, _rms)


def _hunyuan_decode(w: Weights, x: Tensor) -> Tensor:
    x = _hunyuan_middle(w, "decoder.mid", _plus_repeats(_hunyuan_conv(w, "decoder.conv_in", x), x))
    for index, level in enumerate(_listed(w, "decoder.up.{}")):
        for block in _listed(w, level + ".block.{}"):
            x = _hunyuan_block(w, block, x)
        if f"{level}.upsample.conv.conv.weight" not in w:
            break
        y = _hunyuan_conv(w, f"{level}.upsample.conv", x)
        if index < 2:  # the first frame becomes one only, from the first half of each pixel's channels
            half = y[:, :, :1].unflatten(1, (4, 2, -1))[:, :, 0].flatten(1, 2)
            first = _spread(_plus_repeats(half, x[:, :, :1]), 1, 2, "tyxc")
            x = torch.cat([first, _spread(_plus_repeats(y, x), 2, 2, "tyxc")[:, :, 2:]], 2)
        else:
            x = _spread(_plus_repeats(y, x), 1, 2, "tyxc")
    return _hunyuan_conv(w, "decoder.conv_out", functional.silu(_rms(w, "decoder.norm_out", x)))


def _hunyuan_encode(w: Weights, x: Tensor) -> Tensor:
    x, levels = _hunyuan_conv(w, "encoder.conv_in", _whole_groups(x, 4)), list(_listed(w, "encoder.down.{}"))
    for level in levels:
        for block in _listed(w, level + ".block.{}"):
            x = _hunyuan_block(w, block, x)
        if level == levels[-1]:
            break
        y = _hunyuan_conv(w, f"{level}.downsample.conv", x)
        if level in levels[-3:]:
            y = _gathered(_first_twice(y), 2, 2, "tyxc")
            first = _plus_means(y[:, :, :1], _gathered(x[:, :, :1], 1, 2, "tyxc"))
            x = torch.cat([first, _plus_means(y, _gathered(_first_twice(x), 2, 2, "tyxc"))[:, :, 1:]], 2)
        else:
            x = _plus_means(_gathered(y, 1, 2, "tyxc"), _gathered(x, 1, 2, "tyxc"))
    x = _hunyuan_middle(w, "encoder.mid", x)
    return _plus_means(_hunyuan_conv(w, "encoder.conv_out", functional.silu(_rms(w, "encoder.norm_out", x))), x).chunk(
        2, 1
    )[0]


_NETWORKS: dict[str, Callable[[Weights, Tensor], Tensor]] = {
    "KL decode": _kl_decode,
    "KL encode": _kl_encode,
    "WAN 2.1 decode": partial(_wan_decode, 1),
    "WAN 2.1 encode": partial(_wan_encode, 1),
    "WAN 2.2 decode": partial(_wan_decode, 2),
    "WAN 2.2 encode": partial(_wan_encode, 2),
    "Qwen-Image 2.1 decode": partial(_wan_decode, 1),
    "Qwen-Image 2.1 encode": partial(_wan_encode, 1),
    "LTX-2 decode": partial(_ltx_decode, "reflect", True),
    "LTX-2.3 decode": partial(_ltx_decode, "constant", False),
    "LTX-2 encode": _ltx_encode,
    "HunyuanVideo 1.5 decode": _hunyuan_decode,
    "HunyuanVideo 1.5 encode": _hunyuan_encode,
}
