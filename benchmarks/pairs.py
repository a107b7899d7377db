"""For each measured entry of the ledger: the same work done as stock does it, and as we do."""

import json
import math
import os
import runpy
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._python_dispatch import _get_current_dispatch_mode

from rocm_ninodes.bench.gauges import unfolding
from rocm_ninodes.hardware import describe
from rocm_ninodes.layout import PACK
from rocm_ninodes.ledger.tracer import Tracer
from rocm_ninodes.loading.header import read_header
from rocm_ninodes.loading.lazy import lazy_state_dict
from rocm_ninodes.loading.reader import Reader
from rocm_ninodes.operations.attention.rewrites import collapsed_padding
from rocm_ninodes.operations.context import Tiling
from rocm_ninodes.policy import policy_for
from rocm_ninodes.sampling.prompt import PromptMemo, shared_pass
from rocm_ninodes.vae.conv3x3 import conv3x3
from rocm_ninodes.vae.engine import run_plan
from rocm_ninodes.vae.layers import group_norm
from rocm_ninodes.vae.plan import Job, make_plan, weight_shapes
from rocm_ninodes.vae.workspace import Workspace

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Pair:
    """Each side returns its result. `metrics` are those of the catalog that no operation shows."""

    description: str
    baseline: Callable[[], Tensor]
    optimized: Callable[[], Tensor]
    metrics: dict[str, float] = field(default_factory=dict)
    before_each: Callable[[], None] = lambda: None


def _noise(*shape: int, scale: float = 1.0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))) * scale


def layer_pair(
    description: str, edge: int, inputs: int, outputs: int, algorithm: str, scale: int = 1, block: int = 3 << 18
) -> Pair:
    """One layer of the image decoder: whole in torch, and in blocks of `block` values with one algorithm."""
    weights = {"c.weight": _noise(outputs, inputs, 3, 3, scale=(9 * inputs) ** -0.5), "c.bias": _noise(outputs)}
    weights |= {"n.weight": 1 + _noise(inputs, scale=0.02), "n.bias": _noise(inputs, scale=0.02)}
    x = _noise(1, inputs, edge, edge)
    channels_last = x.permute(0, 2, 3, 1).contiguous()

    def baseline() -> Tensor:
        if scale == 2:
            h = functional.interpolate(x, scale_factor=2)
        else:
            h = functional.silu(
                functional.group_norm(x, 32, weights["n.weight"], weights["n.bias"], 1e-6), inplace=True
            )
        return functional.conv2d(h, weights["c.weight"], weights["c.bias"], padding=1)

    def optimized() -> Tensor:
        ws = Workspace(CPU, torch.float32, Tiling(1024, block, 1), weights, algorithm=algorithm)
        before = None if scale == 2 else group_norm(ws, "n", channels_last)
        return conv3x3(ws, "c", channels_last, before=before, scale=scale).permute(0, 3, 1, 2)

    return Pair(description, baseline, optimized)


@contextmanager
def _winograd() -> Iterator[Pair]:
    text = "GroupNorm, SiLU and a 3x3 convolution of 256 channels at 384x384: whole in oneDNN, and Winograd in blocks."
    yield layer_pair(text, 384, 256, 256, "winograd-grouped")


@contextmanager
def _blocks() -> Iterator[Pair]:
    text = "GroupNorm, SiLU and an unfolded 3x3 convolution of 128 channels at 384x384: whole, and in blocks."
    with unfolding():
        yield layer_pair(text, 384, 128, 128, "direct")


@contextmanager
def _upsampling() -> Iterator[Pair]:
    text = "2x upsampling and a 3x3 convolution of 256 channels from 192x192: in turn, and folded into 2x2 filters."
    yield layer_pair(text, 192, 256, 256, "direct", 2)


@contextmanager
def _narrow_output() -> Iterator[Pair]:
    text = "The last layer, 128 channels to 3 at 384x384, in one block as on a GPU: unfolded, and as shifted sums."
    with unfolding():
        yield layer_pair(text, 384, 128, 3, "shifted", block=32 << 20)


def _video_pair(
    name: str, description: str, network: str, build: Callable[[], Any], latent: Tensor, frames: int
) -> Iterator[Pair]:
    """Only the baseline needs ComfyUI, once the shapes of its model are on file."""
    file = PACK / "benchmarks" / "fixtures" / name / "shapes.json"
    if not file.is_file():
        shapes = {key: tensor.shape for key, tensor in build().state_dict().items() if not key.startswith("encoder.")}
        file.write_text(json.dumps(shapes) + "\n", encoding="ascii")
    weights = {}
    for key, shape in json.loads(file.read_bytes()).items():
        scale = math.prod(shape[1:]) ** -0.5 if key.endswith(".weight") else 0.02
        weights[key] = _noise(*shape, scale=scale) + key.endswith((".gamma", "std-of-means"))

    @cache
    def model() -> Any:
        built = build()
        built.load_state_dict(weights, strict=False)
        return built

    job = Job(network, weight_shapes(weights), tuple(latent.shape), torch.float32, torch.float32, "cpu")
    plan = make_plan(job, policy_for(describe(CPU), {}))
    with unfolding():
        yield Pair(
            f"{description}, both sides unfolding: ComfyUI's, and ours without Winograd.",
            lambda: model().decode(latent.movedim(4, 1)),
            lambda: run_plan(plan, weights, latent, CPU, algorithm="direct").output.movedim(4, 1),
            {"frames": frames},
        )


def _seeded() -> Any:
    """The file that describes the test models. Its package has the name of ComfyUI's `nodes`."""
    return runpy.run_path(str(PACK / "nodes" / "probe" / "seeded.py"))


@contextmanager
def _streaming() -> Iterator[Pair]:
    def build() -> Any:
        from comfy.ldm.wan.vae import WanVAE

        return WanVAE(dim=24, z_dim=16, temperal_downsample=[False, True, True])

    text = "A WAN 2.1 decoder of width 24 at 96x96x17"
    yield from _video_pair("streamed-video", text, "WAN 2.1 decode", build, _noise(1, 5, 12, 12, 16), 17)


@contextmanager
def _looking_ahead() -> Iterator[Pair]:
    def build() -> Any:
        from comfy.ldm.lightricks.vae.causal_video_autoencoder import VideoVAE

        return VideoVAE(config=_seeded()["ltx_config"]("2.3", 32))

    text = "An LTX-2.3 decoder of width 32 at 256x256x17"
    yield from _video_pair("look-ahead-video", text, "LTX-2.3 decode", build, _noise(1, 3, 8, 8, 128), 17)


@contextmanager
def _whole_attention() -> Iterator[Pair]:
    build = partial(_seeded()["hunyuan_model"], (32, 64, 128, 256, 256))
    text = "A HunyuanVideo 1.5 decoder of width 32 at 128x128x5"
    yield from _video_pair("attended-video", text, "HunyuanVideo 1.5 decode", build, _noise(1, 2, 8, 8, 32), 5)


@contextmanager
def _heavy() -> Iterator[Pair]:
    weights, x = {"c.weight": _noise(1024, 1024, 3, 3, 3, scale=0.006), "c.bias": _noise(1024)}, _noise(3, 24, 24, 1024)
    padded = functional.pad(x.movedim(3, 0)[None], (1, 1, 1, 1, 2, 0))
    yield Pair(
        "A causal 3x3x3 convolution of 1,024 channels on 3 frames of 24x24: in oneDNN, and with streamed filters.",
        lambda: functional.conv3d(padded, weights["c.weight"], weights["c.bias"])[0].movedim(0, 3),
        lambda: conv3x3(Workspace(CPU, torch.float32, Tiling(1024, 3 << 18, 1), weights), "c", x),
    )


@contextmanager
def _loading() -> Iterator[Pair]:
    shape, names = (4096, 4096), [f"layer{index}" for index in range(12)]

    def fill(tensors: dict[str, Tensor]) -> Tensor:
        weights = [torch.empty(shape).copy_(tensors[name]) for name in names]
        return torch.stack([weight.diagonal() for weight in weights])

    def on_read(count: int) -> None:
        if isinstance(tracer := _get_current_dispatch_mode(), Tracer):  # torch does not see a read from a file
            tracer.as_one("read", count, lambda: None)

    def optimized() -> Tensor:
        with path.open("rb", buffering=0) as file:
            reader = Reader(path.name, file, on_read)
            with lazy_state_dict(reader, read_header(path.name, file, path.stat().st_size).entries) as tensors:
                result = fill(tensors)
            reader.close()
        return result

    def drop_pages() -> None:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.safetensors"
        safetensors.torch.save_file({name: _noise(*shape) + index for index, name in enumerate(names)}, path)
        text = "768 MB of fp32 weights from a cold file into fresh tensors: mapped and copied, and read in place."
        yield Pair(text, lambda: fill(safetensors.torch.load_file(path)), optimized, before_each=drop_pages)


def _filled(layer: torch.nn.Linear, gain: float = 1.0) -> torch.nn.Linear:
    layer.weight.copy_(_noise(*layer.weight.shape, scale=gain * (3 * layer.in_features) ** -0.5))
    layer.bias.copy_(_noise(layer.out_features, scale=0.02))
    return layer


def _padded(*shape: int) -> Tensor:
    """`[..., 512, C]`, with 60 rows of prompt."""
    rows = _noise(*shape[:-1], 61, shape[-1])
    return rows.index_select(-2, torch.arange(512).clamp_max(60))


def _attention(q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Tensor | None = None) -> Tensor:
    q, k, v = (tensor.unflatten(2, (heads, -1)).transpose(1, 2) for tensor in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)


@contextmanager
def _prompt_reuse() -> Iterator[Pair]:
    layers, context = [_filled(torch.nn.Linear(1536, 1536), gain) for gain in (1, 0.5)], _padded(2, 1536)

    def baseline() -> Tensor:
        for _ in range(20):
            step = context.clone()
            result: Tensor = layers[0](step) + layers[1](step)
        return result

    def optimized() -> Tensor:
        with PromptMemo(1 << 30, Counter()).attached(layers):
            return baseline()

    text = "The keys and values of one WAN 1.3B block for two 60-token prompts over 20 steps: every time, and once."
    yield Pair(text, baseline, optimized, {"repeated_row_share": 451 / 512})


@contextmanager
def _collapsing() -> Iterator[Pair]:
    arguments = (_noise(2, 2000, 1536), _padded(2, 1536), _padded(2, 1536).flip(2), 12)
    text = (
        "One cross-attention of WAN 1.3B at 320x320x17, two 60-token prompts: over 512 keys, and over 61 with a bias."
    )
    optimized = partial(collapsed_padding, 61, _attention, *arguments)
    yield Pair(
        text, partial(_attention, *arguments), optimized, {"repeated_row_share": 451 / 512, "attention_tokens": 2000}
    )


@contextmanager
def _sharing() -> Iterator[Pair]:
    class SelfAttention(torch.nn.Linear):
        def forward(self, x: Tensor) -> Tensor:
            q, k, v = super().forward(x).chunk(3, 2)
            return _attention(q, k, v, 12)

    layer, x = _filled(SelfAttention(1536, 3 * 1536)), _noise(1, 2000, 1536).repeat(2, 1, 1)

    def optimized() -> Any:
        with shared_pass(layer, Counter()):
            return layer(x)

    text = "A self-attention of WAN 1.3B's width on 2,000 tokens, for two equal passes: both, and one."
    yield Pair(text, partial(layer, x), optimized, {"attention_tokens": 2000})


PAIRS = {
    "winograd-convolution": _winograd,
    "layers-in-blocks": _blocks,
    "folded-upsampling": _upsampling,
    "narrow-output": _narrow_output,
    "streamed-video": _streaming,
    "look-ahead-video": _looking_ahead,
    "attended-video": _whole_attention,
    "streamed-filters": _heavy,
    "one-copy-load": _loading,
    "prompt-reuse": _prompt_reuse,
    "collapsed-padding": _collapsing,
    "shared-first-attention": _sharing,
}
