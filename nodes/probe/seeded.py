"""Model files with seeded random weights that ComfyUI's real loaders accept.

They show speed, memory and exactness, not picture quality. ComfyUI's classes only list the names and shapes, on the
meta device, and each tensor is drawn from its own name, so a file is the same on every machine.

    python seeded.py COMFYUI_DIR MODELS_DIR FILE...
"""

import hashlib
import json
import math
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

Weights = dict[str, Tensor]
_LAST_LAYERS = ("decoder.conv_out.weight", "decoder.head.2.weight", "decoder.conv_out.conv.weight")


def draw(label: str, build: Callable[[], Any], prefix: str = "", dtype: torch.dtype = torch.float16) -> Weights:
    """Weights for the module that `build` makes: matrices that keep the variance, gains near 1, small biases."""
    with torch.device("meta"):
        layout = {prefix + name: tensor.shape for name, tensor in build().state_dict().items()}
    weights = {}
    for name, shape in layout.items():
        seed = int.from_bytes(hashlib.sha256(f"{label}/{name}".encode()).digest()[:7], "big")
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
        if name.endswith((".bias", "modulation", "running_mean", "mean-of-means")):
            noise *= 0.02
        elif name.endswith(".gamma") or len(shape) < 2:
            noise = 1 + 0.02 * noise
        else:  # a smaller last layer keeps the pixels off the clamp
            noise *= (0.5 if name.endswith(_LAST_LAYERS) else 1) / math.sqrt(math.prod(shape[1:]))
        weights[name] = noise.to(dtype)
    return weights


def image_vae(channels: int, width: int = 128, prefix: str = "") -> Weights:
    """The KL VAE of SD1.5 (4 channels), Flux.1 (16) or Flux.2 (32). Only newer hosts load a `width` below 128."""
    from comfy.ldm.modules.diffusionmodules.model import Decoder, Encoder

    def build() -> torch.nn.Module:
        sizes = {"z_channels": channels, "in_channels": 3, "out_ch": 3, "resolution": 256, "double_z": True}
        blocks = {"ch_mult": [1, 2, 4, 4], "num_res_blocks": 2, "attn_resolutions": []}
        parts = {"decoder": Decoder(ch=width, **sizes, **blocks), "encoder": Encoder(ch=128, **sizes, **blocks)}
        if channels != 16:
            parts["quant_conv"] = torch.nn.Conv2d(2 * channels, 2 * channels, 1)
            parts["post_quant_conv"] = torch.nn.Conv2d(channels, channels, 1)
        if channels == 32:
            parts["bn"] = torch.nn.BatchNorm2d(4 * channels, affine=False)
        return torch.nn.ModuleDict(parts)

    return draw(f"vae{channels}", build, prefix)


def wan_vae(width: int) -> Weights:
    """The WAN 2.1 VAE, whose real width is 96."""
    from comfy.ldm.wan.vae import WanVAE

    return draw("wan vae", lambda: WanVAE(dim=width, z_dim=16, temperal_downsample=[False, True, True]))


def ltx_config(version: str, width: int) -> dict[str, Any]:
    """What the file of LTX's VAE "2" or "2.3" holds in its metadata. The real width is 128."""

    def blocks(depths: list[int], steps: list[tuple[str, int]], **more: bool) -> list[Any]:
        listed: list[Any] = [["res_x", {"num_layers": depths[0]}]]
        for depth, (kind, multiplier) in zip(depths[1:], steps, strict=True):
            listed += [[f"compress_{kind}", {"multiplier": multiplier, **more}], ["res_x", {"num_layers": depth}]]
        return listed

    newer = version == "2.3"
    down = [("space_res", 2), ("time_res", 2), ("all_res", 2), ("all_res", 1 if newer else 2)]
    config = {
        "dims": 3,
        "latent_channels": 128,
        "patch_size": 4,
        "norm_layer": "pixel_norm",
        "latent_log_var": "uniform",
    }
    config |= {"encoder_base_channels": width, "decoder_base_channels": width}
    config["encoder_blocks"] = blocks([4, 6, 4 if newer else 6, 2, 2], down)
    if not newer:
        return {**config, "decoder_blocks": blocks([5] * 4, [("all", 2)] * 3, residual=True)}
    up = blocks([4, 6, 4, 2, 2], [("space", 2), ("time", 2), ("all", 1), ("all", 2)])
    return {**config, "decoder_blocks": up, "spatial_padding_mode": "zeros"}


def ltx_vae(version: str, width: int) -> Weights:
    """With `ltx_config`."""
    from comfy.ldm.lightricks.vae.causal_video_autoencoder import VideoVAE

    return draw("ltx vae", lambda: VideoVAE(config=ltx_config(version, width)))


def hunyuan_model(widths: tuple[int, ...] = (128, 256, 512, 1024, 1024)) -> Any:
    """The VAE of HunyuanVideo 1.5. ComfyUI's loader builds it at the real widths only."""
    from comfy.ldm.models.autoencoder import AutoencodingEngine

    sizes = {"block_out_channels": list(widths), "in_channels": 3, "out_channels": 3, "z_channels": 32}
    sizes |= {"num_res_blocks": 2, "ffactor_spatial": 16, "ffactor_temporal": 4}
    parts = {
        f"{part.lower()}_config": {"target": f"comfy.ldm.hunyuan_video.vae_refiner.{part}", "params": sizes}
        for part in ("Encoder", "Decoder")
    }
    return AutoencodingEngine(regularizer_config={"target": "comfy.ldm.models.autoencoder.EmptyRegularizer"}, **parts)


def h3_vae(heads: int, layers: int, dtype: torch.dtype | None = None) -> Any:
    """MiniMax H3's, loaded. The real one has 32 heads and 36 layers, and ComfyUI's loader builds no other size."""
    import comfy.model_patcher
    import comfy.sd
    from comfy.ldm.minimax import vae as h3

    model = h3.MiniMaxH3VideoVAE(ch=32)  # its weights are not yet in memory
    model.decoder = h3.ViT3DDecoder(num_layers=layers, heads=heads)
    weights = draw("h3 vae", lambda: model)
    model.load_state_dict({name: weight * (0.3 if "scale" in name else 1) for name, weight in weights.items()})
    with torch.device("meta"):
        marks = {
            "decoder.transformer_blocks.0.scale1": (2048,),
            "encoder.down.5.block.0.conv1.weight": (1024, 512, 3, 3, 3),
        }
        vae = comfy.sd.VAE({name: torch.empty(size) for name, size in marks.items()}, dtype=dtype)
    vae.first_stage_model, vae.size = model.to(vae.vae_dtype).eval(), None
    vae.patcher = comfy.model_patcher.ModelPatcher(model, vae.device, torch.device("cpu"))
    return vae


def flux(heads: int = 1, depth: int = 1, prefix: str = "", dtype: torch.dtype = torch.float16) -> Weights:
    """A Flux model. The real one has 24 heads, and a depth of 19 with twice as many single blocks."""
    from comfy.ldm.flux.model import Flux

    sizes = {"hidden_size": 128 * heads, "num_heads": heads, "depth": depth, "depth_single_blocks": 2 * depth}
    ends = {"in_channels": 16, "out_channels": 16, "patch_size": 2, "context_in_dim": 4096, "vec_in_dim": 768}
    rest = {"axes_dim": [16, 56, 56], "mlp_ratio": 4.0, "theta": 10000, "qkv_bias": True, "guidance_embed": True}
    return draw("flux", lambda: Flux(**sizes, **ends, **rest, txt_ids_dims=[], **_placement()), prefix, dtype)


def in_scaled_fp8(build: Callable[[], Weights]) -> Weights:
    """With its blocks' matrices as ComfyUI's quantized files hold them."""
    weights, settings = build(), torch.tensor(list(b'{"format": "float8_e4m3fn"}'), dtype=torch.uint8)
    for name in [name for name, weight in weights.items() if "blocks." in name and weight.ndim == 2]:
        scale = weights[name].abs().max().float() / torch.finfo(torch.float8_e4m3fn).max
        weights[name], weights[f"{name}_scale"] = (weights[name].float() / scale).to(torch.float8_e4m3fn), scale
        weights[f"{name.removesuffix('weight')}comfy_quant"] = settings.clone()
    return weights


def wan(heads: int = 2, layers: int = 2, ffn: int = 256, kind: str = "t2v") -> Weights:
    """A WAN 2.1 model. The 1.3B one has 12 heads, 30 layers and an ffn of 8960."""
    from comfy.ldm.wan.model import WanModel

    sizes = {"dim": 128 * heads, "num_heads": heads, "ffn_dim": ffn, "num_layers": layers}
    return draw("wan", lambda: WanModel(kind, in_dim=16 if kind == "t2v" else 36, **sizes, **_placement()))


def sd15(prefix: str = "") -> Weights:
    """One level of the SD1.5 UNet."""
    from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel

    sizes = {"image_size": 32, "in_channels": 4, "out_channels": 4, "model_channels": 320, "context_dim": 768}
    levels = {"channel_mult": [1], "num_res_blocks": [1], "num_heads": 8, "use_spatial_transformer": True}
    depths = {"transformer_depth": [1], "transformer_depth_output": [0, 0], "transformer_depth_middle": -2}
    return draw("sd15", lambda: UNetModel(**sizes, **levels, **depths, legacy=False, **_placement()), prefix)


def clip_l(prefix: str = "") -> Weights:
    """CLIP-L, whose size is fixed."""
    import comfy.clip_model

    config = json.loads(Path(comfy.clip_model.__file__).with_name("sd1_clip_config.json").read_bytes())
    return draw("clip", lambda: comfy.clip_model.CLIPTextModel(config, **_placement()), prefix)


def esrgan(blocks: int) -> Weights:
    """An ESRGAN that enlarges 4 times. The real one has 23 blocks."""
    from spandrel.architectures.ESRGAN import ESRGAN

    weights = draw("esrgan", partial(ESRGAN, num_blocks=blocks), dtype=torch.float32)
    *_, last_weight, last_bias = weights
    for name in (name for name in weights if name.endswith(f"sub.{blocks}.weight")):
        weights[name] /= 1.2**blocks  # by which its blocks' residuals grow
    return weights | {last_weight: weights[last_weight] / 2, last_bias: weights[last_bias] + 0.5}


def _placement() -> dict[str, Any]:
    import comfy.ops

    return {"device": "meta", "dtype": torch.float32, "operations": comfy.ops.disable_weight_init}


def _flux_checkpoint(width: int) -> Weights:
    return {**flux(prefix="model.diffusion_model."), **image_vae(16, width, "vae.")}


def _sd15_checkpoint(width: int) -> Weights:
    vae, clip = image_vae(4, width, "first_stage_model."), clip_l("cond_stage_model.transformer.")
    return {**sd15("model.diffusion_model."), **vae, **clip}


_LTX_FILES = {
    "vae/seeded_ltx2_vae.safetensors": ("2", 128),
    "vae/seeded_ltx23_vae.safetensors": ("2.3", 128),
    "vae/seeded_ltx2_vae_tiny.safetensors": ("2", 8),
    "vae/seeded_ltx23_vae_tiny.safetensors": ("2.3", 8),
}
FILES: dict[str, Callable[[], Weights]] = {
    "checkpoints/seeded_flux.safetensors": partial(_flux_checkpoint, 128),
    "checkpoints/seeded_sd15.safetensors": partial(_sd15_checkpoint, 128),
    "checkpoints/seeded_flux_narrow.safetensors": partial(_flux_checkpoint, 32),
    "checkpoints/seeded_sd15_narrow.safetensors": partial(_sd15_checkpoint, 32),
    "diffusion_models/seeded_flux.safetensors": flux,
    "diffusion_models/seeded_flux_bf16.safetensors": partial(flux, 24, 2, dtype=torch.bfloat16),
    "diffusion_models/seeded_flux_deep.safetensors": partial(flux, 24, 4, dtype=torch.bfloat16),
    "diffusion_models/seeded_flux_fp32.safetensors": partial(flux, 24, 1, dtype=torch.float32),
    "diffusion_models/seeded_flux_fp8.safetensors": partial(in_scaled_fp8, partial(flux, 24, 1, dtype=torch.bfloat16)),
    "diffusion_models/seeded_flux_fp8_tiny.safetensors": partial(in_scaled_fp8, flux),
    "diffusion_models/seeded_wan.safetensors": wan,
    "diffusion_models/seeded_wan_14b.safetensors": partial(wan, 40, 2, 13824),
    "diffusion_models/seeded_wan_i2v.safetensors": partial(wan, kind="i2v"),
    "diffusion_models/seeded_wan_wide.safetensors": partial(wan, 12, 1, 8960),
    "diffusion_models/seeded_wan_wide2.safetensors": partial(wan, 12, 2, 8960),
    "text_encoders/seeded_clip_l.safetensors": clip_l,
    "upscale_models/seeded_esrgan.safetensors": partial(esrgan, 23),
    "upscale_models/seeded_esrgan_shallow.safetensors": partial(esrgan, 1),
    "vae/seeded_flux_vae.safetensors": partial(image_vae, 16),
    "vae/seeded_flux2_vae.safetensors": partial(image_vae, 32),
    "vae/seeded_wan_vae.safetensors": partial(wan_vae, 96),
    "vae/seeded_wan_vae_narrow.safetensors": partial(wan_vae, 24),
    "vae/seeded_wan_vae_tiny.safetensors": partial(wan_vae, 8),
    "vae/seeded_hunyuan15_vae.safetensors": partial(draw, "hunyuan vae", hunyuan_model),
    **{name: partial(ltx_vae, *size) for name, size in _LTX_FILES.items()},
}


def write_missing(models: Path, names: list[str]) -> None:
    """Write those of the named files that a models folder does not have yet."""
    for name in names:
        if not (path := models / name).is_file():
            path.parent.mkdir(parents=True, exist_ok=True)
            partial_file = path.with_suffix(f".{os.getpid()}.part")
            config = {"config": json.dumps({"vae": ltx_config(*_LTX_FILES[name])})} if name in _LTX_FILES else None
            save_file(FILES[name](), partial_file, config)
            partial_file.replace(path)


if __name__ == "__main__":
    sys.path[0] = sys.argv[1]  # a process of its own, which imports ComfyUI as main.py would
    import comfy.cli_args

    comfy.cli_args.args.cpu = True
    write_missing(Path(sys.argv[2]), sys.argv[3:])
