"""What a benchmark runs: each case is a few workflows that should give the same result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from ..commands.server import Workflow
from ..records.outcome import OURS, STOCK
from ..workflows.building import node, probe_node
from .case import Case, CaseVariant
from .forecasting import with_forecast
from .workflows import image_workflow, sampler_node, video_workflow, with_ours

SIZES = ("full", "small", "tiny")
"""Small suits a CPU. Tiny only shows that a case runs."""
H3 = "h3-decode"
ATTENTION_TOKENS, ATTENTION_HEADS = 33_600, 40
"""Of WAN 2.2 14B at 640x640x81."""
_FLUX_VAE = "seeded_flux_vae.safetensors"
_UNFOLDING = ("stock, unfolding", "ours, unfolding")
_TODAY = ("today's attention",)
"""Targets are set against today's stock, which an older host would flatter."""
_Variants = dict[str, CaseVariant]
_Choice = TypeVar("_Choice")


@dataclass(frozen=True)
class Setup:
    """What the built-in cases depend on."""

    size: str
    """One of SIZES."""
    cpu: bool
    stock_vae_dtype: str = "fp32"
    checkpoint: str | None = None
    wan_model: str | None = None

    def pick(self, full: _Choice, small: _Choice, tiny: _Choice) -> _Choice:
        """The one for this size."""
        return (full, small, tiny)[SIZES.index(self.size)]


def _sides(stock: Workflow, keys: Sequence[str] | None = None, on_stock: tuple[str, ...] = ()) -> _Variants:
    """Stock under the conditions `on_stock`, and ours with our twins in place of all nodes or of those in `keys`."""
    return {STOCK: CaseVariant(stock, on_stock), OURS: CaseVariant(with_ours(stock, keys))}


def _pair(setup: Setup, stock: Workflow, keys: Sequence[str] | None = None) -> _Variants:
    """Stock and ours; and where stock decodes in 16 bits, ours in that dtype too."""
    variants = _sides(stock, keys)
    ours = variants[OURS].workflow
    if setup.stock_vae_dtype != "fp32":
        for label, precision in ((OURS, "fp32"), (f"{OURS}, {setup.stock_vae_dtype}", setup.stock_vae_dtype)):
            decode = node(ours["decode"]["class_type"], **ours["decode"]["inputs"], precision=precision)
            variants[label] = CaseVariant({**ours, "decode": decode})
    return variants


def _decode(setup: Setup, vae: str, shape: list[int], title: str, baselines: Sequence[str] = ()) -> Case:
    links = {"samples": ["latent", 0], "vae": ["vae", 0]}
    stock = {
        "vae": node("VAELoader", vae_name=vae),
        "latent": probe_node("Noise", shape=shape),
        "decode": node("VAEDecode", **links),
    }
    variants = _pair(setup, stock, ["decode"])
    for label in (STOCK, OURS):
        if setup.cpu and f"{label}, unfolding" in baselines:
            variants[f"{label}, unfolding"] = CaseVariant(variants[label].workflow, ("unfolding",))
    if "stock, tiled" in baselines:
        sizes = {"tile_size": max(64, shape[-1] * 4), "overlap": 64, "temporal_size": 64, "temporal_overlap": 8}
        variants["stock, tiled"] = CaseVariant(
            {**stock, "decode": node("VAEDecodeTiled", **links, **sizes)}, comparable=False
        )
    return Case(title, "seeded, full-size", variants, ["decode"])


def _image_decode(edge: int, baselines: Sequence[str], setup: Setup) -> Case:
    edge = setup.pick(edge, edge * 3 // 4, edge // 8)
    shape = [1, 16, edge // 8, edge // 8]
    return _decode(setup, _FLUX_VAE, shape, f"Flux VAE decode, {edge}x{edge}", baselines)


def _video_decode(setup: Setup) -> Case:
    edge, frames = setup.pick((320, 17), (160, 9), (32, 5))
    shape, title = [1, 16, (frames + 3) // 4, edge // 8, edge // 8], f"WAN 2.1 VAE decode, {edge}x{edge}x{frames}"
    return _decode(setup, "seeded_wan_vae.safetensors", shape, title, _UNFOLDING)


def _other_video(
    name: str, vae: str, channels: int, scales: tuple[int, int], edge: int, frames: int, setup: Setup
) -> Case:
    """A CPU gets a clip that it can decode in about a minute."""
    edge, frames = setup.pick((edge, frames) if setup.cpu else (3 * edge, 49), (edge // 2, 9), (64, 1))
    shape = [1, channels, (frames - 1) // scales[1] + 1, edge // scales[0], edge // scales[0]]
    return _decode(setup, vae, shape, f"{name} VAE decode, {edge}x{edge}x{frames}", _UNFOLDING)


def _small_pictures(edge: int, batch: int, setup: Setup) -> Case:
    shape = [batch, 16, edge // 8, edge // 8]
    return _decode(setup, _FLUX_VAE, shape, f"Flux VAE decode, {batch} of {edge}x{edge}")


def _video_length(setup: Setup) -> Case:
    edge = setup.pick(320, 96, 16)
    shapes = ([1, 16, frames, edge // 8, edge // 8] for frames in (5, 43))
    short, long = (_decode(setup, "seeded_wan_vae_narrow.safetensors", shape, "").variants for shape in shapes)
    variants = {STOCK: short[STOCK], OURS: short[OURS], "ours, 169 frames": replace(long[OURS], comparable=False)}
    return Case(f"WAN 2.1 VAE decode, {edge}x{edge}, 17 and 169 frames", "seeded, width 24", variants, ["decode"])


def _encode(vae: str, name: str, frames: int, edge: int, setup: Setup) -> Case:
    edge, frames = setup.pick((edge, frames), (edge // 2, min(frames, 9)), (32, min(frames, 5)))
    stock = {
        "vae": node("VAELoader", vae_name=vae),
        "pixels": probe_node("Noise", shape=[frames, edge, edge, 3]),
        "encode": node("VAEEncode", pixels=["pixels", 1], vae=["vae", 0]),
    }
    title = f"{name} VAE encode, {edge}x{edge}" + (f"x{frames}" if frames > 1 else "")
    return Case(title, "seeded, full-size", _sides(stock, ["encode"]), ["encode"])


def _upscale(setup: Setup) -> Case:
    edge, name = setup.pick(256 if setup.cpu else 1024, 128, 48), setup.pick("", "", "_shallow")
    stock = {
        "load": node("UpscaleModelLoader", model_name=f"seeded_esrgan{name}.safetensors"),
        "pixels": probe_node("Noise", shape=[1, edge, edge, 3]),
        "upscale": node("ImageUpscaleWithModel", upscale_model=["load", 0], image=["pixels", 1]),
    }
    variants = _sides(stock)
    ours = variants[OURS].workflow
    if setup.cpu:
        variants |= {f"{label}, unfolding": CaseVariant(variants[label].workflow, ("unfolding",)) for label in variants}
    else:
        mixed = node(ours["upscale"]["class_type"], **ours["upscale"]["inputs"], precision="mixed")
        variants[f"{OURS}, mixed"] = CaseVariant({**ours, "upscale": mixed})
    return Case(f"ESRGAN 4x, {edge}x{edge}", "seeded, 1 block" if name else "seeded, full-size", variants, ["upscale"])


def _load(setup: Setup) -> Case:
    dtype, blocks = ("fp32", 3) if setup.cpu else ("bf16", 6)  # the dtype that ComfyUI keeps a model in there
    large = f"seeded_flux_{dtype}.safetensors", f"seeded, {blocks} blocks of Flux's width in {dtype}"
    name, weights = setup.pick(large, large, ("seeded_flux.safetensors", "seeded, tiny"))
    stock = {"load": node("UNETLoader", unet_name=name, weight_dtype="default")}
    variants = {
        STOCK: CaseVariant(stock, ("cold",)),
        OURS: CaseVariant(with_ours(stock), ("cold",)),
        "stock, no mmap": CaseVariant(stock, ("cold", "no mmap")),
        "plain read": CaseVariant({"load": probe_node("PlainRead", unet_name=name)}, ("cold",), comparable=False),
    }
    return Case("Diffusion model load, cold file cache", weights, variants, ["load"])


def _load_small(setup: Setup) -> Case:
    stock = {"load": node("CheckpointLoaderSimple", ckpt_name="seeded_flux.safetensors")}
    return Case("Checkpoint load, 163 MB, cached", "seeded: a tiny Flux, and a full-size VAE", _sides(stock), ["load"])


def _flux(setup: Setup) -> Case:
    edge, steps = setup.pick((1024, 20), (512, 4), (64, 2))
    stock = image_workflow(setup.checkpoint or "seeded_flux.safetensors", edge, steps)
    weights = setup.checkpoint or "seeded: a tiny Flux, and a full-size VAE"
    return Case(
        f"Image workflow, {edge}x{edge}, {steps} steps",
        weights,
        _pair(setup, stock),
        ["load", "sample", "decode"],
        setup.size != "small",
    )


def _wan(setup: Setup) -> Case:
    edge, frames, steps = setup.pick((320, 17, 20), (160, 9, 4), (32, 5, 2))
    tiny = "seeded_wan.safetensors", "a tiny WAN"
    seeded, size = setup.pick(("seeded_wan_wide.safetensors", "1 layer of WAN 1.3B's width"), tiny, tiny)
    stock = video_workflow(setup.wan_model or seeded, "seeded_wan_vae.safetensors", edge, frames, steps)
    weights = f"{setup.wan_model}, and a seeded VAE" if setup.wan_model else f"seeded: {size}, and a full-size VAE"
    title = f"WAN workflow, {edge}x{edge}x{frames}, {steps} steps"
    return Case(title, weights, _pair(setup, stock), ["load", "load vae", "sample", "decode"], setup.size != "small")


def _wan_sampling(setup: Setup) -> Case:
    whole = _wan(setup)
    stock = {key: entry for key, entry in whole.variants[STOCK].workflow.items() if key not in ("load vae", "decode")}
    title = whole.title.replace("workflow", "sampling")
    return Case(title, whole.weights.partition(", and")[0], _sides(stock, ["sample"]), ["sample"], counted=True)


def _attention(setup: Setup) -> Case:
    tokens, heads = setup.pick((ATTENTION_TOKENS, ATTENTION_HEADS), (2048, 2), (64, 1))
    given = {"heads": probe_node("Heads", tokens=tokens, heads=heads)}
    stock, ours = (given | {"attend": probe_node("Attention", qkv=["heads", 0], ours=each)} for each in (False, True))
    variants = {STOCK: CaseVariant(stock, _TODAY), OURS: CaseVariant(ours)}
    return Case(f"Attention, {heads} heads of 128 on {tokens:,} tokens", "none: seeded noise", variants, ["attend"])


def _wan_step(setup: Setup) -> Case:
    edge, frames = setup.pick((640, 81), (160, 9), (32, 5))
    tiny = "seeded_wan.safetensors", "a tiny WAN"
    seeded, size = setup.pick(("seeded_wan_14b.safetensors", "2 layers of WAN 14B's width"), tiny, tiny)
    stock = video_workflow(setup.wan_model or seeded, "", edge, frames, 1)
    del stock["load vae"], stock["decode"]
    variants = _sides(stock, ["sample"], _TODAY)
    return Case(f"One WAN step, {edge}x{edge}x{frames}", setup.wan_model or f"seeded: {size}", variants, ["sample"])


def _fp8_sampling(setup: Setup) -> Case:
    edge = setup.pick(256 if setup.cpu else 1024, 128, 32)
    wide = "seeded_flux_fp8.safetensors", "3 blocks of Flux's width"
    name, size = setup.pick(wide, wide, ("seeded_flux_fp8_tiny.safetensors", "a tiny Flux"))
    stock = {
        "load": node("UNETLoader", unet_name=name, weight_dtype="default"),
        **{key: probe_node("Prompt", model=["load", 0], text=key) for key in ("positive", "negative")},
        "empty": node("EmptyLatentImage", width=edge, height=edge, batch_size=1),
        "sample": sampler_node(4, 1.0),
    }
    variants = _sides(stock, ["sample"], _TODAY)
    return Case(f"Sampling in fp8, {edge}x{edge}, 4 steps", f"seeded: {size}, in scaled fp8", variants, ["sample"])


def _h3_decode(setup: Setup) -> Case:
    heads, layers, shape = setup.pick((32, 12, (12, 30, 54)), (4, 2, (2, 16, 24)), (1, 1, (1, 2, 17)))
    stock = {
        "vae": probe_node("H3", heads=heads, layers=layers),
        "latent": probe_node("Noise", shape=[1, 24, *shape]),
        "decode": node("VAEDecode", samples=["latent", 0], vae=["vae", 0]),
    }
    title = (
        f"MiniMax H3 decode, {16 * shape[2]}x{16 * shape[1]}x{max(1, shape[0] // 5 * 17 + 5) if shape[0] > 1 else 1}"
    )
    weights = f"seeded: {layers} of its 36 layers, at width {64 * heads} of 2048"
    return Case(title, weights, _sides(stock, None, _TODAY), ["decode"])


def _forecast(setup: Setup) -> Case:
    """Both sides keep stock's loader, so that they share one model in memory."""
    edge = setup.pick(256 if setup.cpu else 1024, 128, 32)
    stock, weights = image_workflow(setup.checkpoint or "seeded_flux_narrow.safetensors", edge, 20), setup.checkpoint
    if not weights and setup.size == "full":
        weights = "seeded: 12 blocks of Flux's width, and a full-size VAE"
        stock["load"] = node("UNETLoader", unet_name="seeded_flux_deep.safetensors", weight_dtype="default")
        stock["load vae"] = node("VAELoader", vae_name=_FLUX_VAE)
        stock["decode"] = node("VAEDecode", samples=["sample", 0], vae=["load vae", 0])
        stock |= {key: probe_node("Prompt", model=["load", 0], text=key) for key in ("positive", "negative")}
    measured = ["sample", "decode"]
    variants = {STOCK: CaseVariant(stock), OURS: CaseVariant(with_forecast(with_ours(stock, measured), 5))}
    title = f"Image workflow, {edge}x{edge}, 20 steps, forecast at speed 5"
    return Case(title, weights or "seeded, tiny", variants, measured)


def trained_node(count: int = 3) -> dict[str, Any]:
    """The node that loads the small trained model, after downloading it if need be."""
    return probe_node("Trained", count=count)


def _trained(setup: Setup) -> Case:
    links = {"positive": ["load", 1], "negative": ["load", 1], "latent_image": ["load", 2]}
    stock = {
        "load": trained_node(setup.pick(6, 6, 3)),
        "sample": node("KSampler", **sampler_node(20, 1.0)["inputs"] | links),
        "sheet": probe_node("Sheet", samples=["sample", 0]),
    }
    return Case("Pictures of 32x32, 20 steps", "trained: google/ddpm-cifar10-32", _sides(stock), ["sample", "sheet"])


TRAINED = "trained"
"""This case downloads its model, so it runs only if it is named."""
CASES: dict[str, Callable[[Setup], Case]] = {
    "decode-512": partial(_image_decode, 512, [*_UNFOLDING, "stock, tiled"]),
    "decode-1024": partial(_image_decode, 1024, []),
    "decode-2048": partial(_image_decode, 2048, []),
    "encode": partial(_encode, _FLUX_VAE, "Flux", 1, 512),
    "video-decode": _video_decode,
    "decode-64": partial(_small_pictures, 64, 8),
    "decode-256": partial(_small_pictures, 256, 1),
    "ltx-decode": partial(_other_video, "LTX-2.3", "seeded_ltx23_vae.safetensors", 128, (32, 8), 320, 17),
    "hunyuan-decode": partial(
        _other_video, "HunyuanVideo 1.5", "seeded_hunyuan15_vae.safetensors", 32, (16, 4), 160, 5
    ),
    "video-length": _video_length,
    "video-encode": partial(_encode, "seeded_wan_vae.safetensors", "WAN 2.1", 17, 320),
    "upscale": _upscale,
    "load": _load,
    "load-small": _load_small,
    "flux": _flux,
    "wan": _wan,
    "wan-sampling": _wan_sampling,
    "attention": _attention,
    "wan-step": _wan_step,
    "fp8-sampling": _fp8_sampling,
    H3: _h3_decode,
    "forecast": _forecast,
    TRAINED: _trained,
}
