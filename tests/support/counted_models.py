"""Whole runs of ComfyUI's own models at their real sizes, on the simulated gfx1151 with shapes only."""

import gc
import json
import logging
import math
import sys
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import simulated_gpu
import torch
from comfy_host import call, management, pack, prompt
from counted_decodes import warm_decode, warm_h3
from denoisers import patcher_of
from simulated_gpu import GB, GPU

from rocm_ninodes.device.rates import Rates
from rocm_ninodes.selftest import paper
from rocm_ninodes.text import table

FLUX = dict(in_channels=16, out_channels=16, patch_size=2, context_in_dim=4096, vec_in_dim=768, hidden_size=3072)
FLUX |= dict(num_heads=24, depth=19, depth_single_blocks=38, axes_dim=[16, 56, 56], mlp_ratio=4.0, theta=10000)
FLUX |= dict(qkv_bias=True, txt_ids_dims=[])
WAN = dict(dim=5120, num_heads=40, ffn_dim=13824, num_layers=40, in_dim=16)
Z_IMAGE = dict(n_layers=30, n_refiner_layers=2, n_heads=30, n_kv_heads=30, cap_feat_dim=2560, in_channels=16)
Z_IMAGE |= dict(axes_dims=[32, 48, 48], qk_norm=True, z_image_modulation=True, pad_tokens_multiple=32)
Z_IMAGE |= dict(ffn_dim_multiplier=8 / 3)
LTX = dict(num_layers=48, caption_channels=3840, cross_attention_dim=4096, audio_cross_attention_dim=2048)
LTX |= dict(cross_attention_adaln=True, apply_gated_attention=True, caption_proj_before_connector=True)
SDXL = dict(channel_mult=[1, 2, 4], num_res_blocks=[2, 2, 2], transformer_depth_output=[0, 0, 0, 2, 2, 2, 10, 10, 10])
SDXL |= dict(transformer_depth_middle=10, in_channels=4, out_channels=4, image_size=32, legacy=False)
SDXL |= dict(use_spatial_transformer=True, num_classes="sequential")
KL, WAN_VAE = "seeded_flux_vae.safetensors", "seeded_wan_vae.safetensors"


class Model(NamedTuple):
    family: str
    settings: dict
    size: str
    latents: list
    prompt_shape: tuple
    """Its tokens, and their width."""
    steps: int
    cfg: float
    vae: str | None
    dtype: torch.dtype = torch.bfloat16
    in_int8: bool = False
    """Its linear layers then run on ComfyUI's kernel on both sides. They are counted as 16-bit ones at its rate."""


PICTURE = [(1, 16, 128, 128)]
H3_TEMPLATE = Model("MiniMaxH3", {}, "864x480x124", [(1, 24, 37, 30, 54), (1, 32, 2, 207)], (256, 5120), 20, 1, None)
MODELS = {
    "H3, template": H3_TEMPLATE,
    "H3, template, int8": H3_TEMPLATE._replace(in_int8=True),
    "MiniMax H3": Model(
        "MiniMaxH3", {}, "1344x768x124", [(1, 24, 37, 48, 84), (1, 32, 2, 207)], (256, 5120), 20, 1, None
    ),
    "LTX-2.3": Model(
        "LTXAV",
        LTX,
        "1280x704x121",
        [(1, 128, 16, 22, 40), (1, 8, 126, 16)],
        (1024, 6144),
        8,
        1,
        "seeded_ltx23_vae.safetensors",
    ),
    "WAN 2.2 14B": Model(
        "WAN21_T2V", WAN, "640x640x81", [(1, 16, 21, 80, 80)], (512, 4096), 4, 1, WAN_VAE, torch.float16
    ),
    "Qwen-Image": Model("QwenImage", {}, "1024x1024", [(1, 16, 1, 128, 128)], (128, 3584), 20, 4, WAN_VAE),
    "Z-Image": Model("ZImage", Z_IMAGE, "1024x1024", PICTURE, (128, 2560), 8, 1, KL),
    "Flux": Model("Flux", FLUX, "1024x1024", PICTURE, (256, 4096), 20, 1, KL),
    "SDXL": Model("SDXL", SDXL, "1024x1024", [(1, 4, 128, 128)], (77, 2048), 20, 8, KL, torch.float16),
}


@contextmanager
def empty_chip(memory=128 * GB):
    """Shapes only, with no model loaded before or after."""
    management.unload_all_models(), gc.collect()
    with simulated_gpu.switched(shapes_only="but small", memory=memory):
        try:
            yield
        finally:
            management.current_loaded_models.clear()


def on_the_device(model, **settings):
    return patcher_of(model.family, model.settings | settings, model.dtype, device=GPU)


def sampling_inputs(model):
    from comfy.nested_tensor import NestedTensor

    parts, (tokens, width) = [torch.zeros(shape) for shape in model.latents], model.prompt_shape
    conds = [[prompt(width, tokens, tokens)[0][0], {"pooled_output": torch.zeros(1, 1280 if width == 2048 else 768)}]]
    samples = NestedTensor(parts) if len(parts) > 1 else parts[0]
    return {"positive": conds, "negative": conds, "latent_image": {"samples": samples}, "cfg": float(model.cfg)}


def seconds_of(node, patcher, model, steps):
    with simulated_gpu.counted() as count:
        call(node, model=patcher, steps=steps, **sampling_inputs(model))
    return count.seconds


def sampling(model, **settings):
    """For stock and for ours: the seconds of one step, and of all. The work is linear in the steps."""
    found = []
    with empty_chip():
        patcher = on_the_device(model, **settings)
        seconds_of("NinodesKSampler", patcher, model, 1)  # the races
        for node in ("KSampler", "NinodesKSampler"):
            one, two = (seconds_of(node, patcher, model, steps) for steps in (1, 2))
            found.append((two - one, one + (two - one) * (model.steps - 1)))
    return found


def decoding(model):
    """Stock's seconds, and ours. SDXL's VAE is counted as Flux's."""
    shape = PICTURE[0] if model.vae == KL else model.latents[0]
    if not model.vae:
        return [h3_decoding(node, shape) for node in ("VAEDecode", "NinodesVAEDecode")]
    with simulated_gpu.switched(memory=128 * GB):
        return [warm_decode((model.vae, shape), precision).seconds for precision in (None, "auto")]


def h3_decoding(node, shape):
    """The work is linear in its 36 layers, if one layer may pay for the races as all of them would."""
    forms = pack("rocm_ninodes.operations.linear.forms")
    with simulated_gpu.switched(memory=128 * GB), mock.patch.object(forms, "_RACE_SHARE", 36 * forms._RACE_SHARE):
        one, two = (warm_h3(node, count, shape).seconds for count in (1, 2))
    return one + 35 * (two - one)


def in_seconds(seconds):
    return f"{seconds:.3g} s" if seconds < 1000 else f"{seconds:,.0f} s"


_decodes = {}


def whole_run(model, rates, int8_rate):
    """For stock and for ours: the seconds of a step, of the decode and of all, with races of their own."""
    store = pack("rocm_ninodes.store").store_for(pack("rocm_ninodes.hardware").describe(GPU))
    for key, _ in store.items():
        if key.startswith("linear ") or " heads, widths " in key:
            store.put(key, None)
    paper.RATES = replace(rates, linear=int8_rate) if model.in_int8 else rates
    forms = pack("rocm_ninodes.operations.linear.forms")
    with mock.patch.object(forms, "LEAST_WEIGHTS", math.inf if model.in_int8 else forms.LEAST_WEIGHTS):
        steps, samplings = zip(*sampling(model), strict=True)
    paper.RATES = rates
    # The baselines differ in nothing that the engine's VAEs use.
    key = model.vae or rates, PICTURE[0] if model.vae == KL else model.latents[0]
    decodes = _decodes[key] = _decodes.get(key) or decoding(model)
    return steps, decodes, [sum(parts) for parts in zip(samplings, decodes, strict=True)]


def main(baselines, *names):
    logging.disable(logging.WARNING)
    rows = []
    for name, model in MODELS.items():
        for baseline, (rates, int8_rate) in json.loads(baselines).items() if name.startswith(names or "") else ():
            pairs = whole_run(model, Rates(**rates), int8_rate)
            times = [", ".join(map(in_seconds, pair)) for pair in pairs]
            speeds = [f"{stock / ours:.2f}" for stock, ours in (pairs[0], pairs[2])]
            rows.append([name, f"{model.size}, {model.steps} steps, cfg {model.cfg}", baseline, *times, *speeds])
    titles = "a step: stock, ours", "the decode", "the whole run", "times as fast: a step", "the run"
    print(table(("model", "run", "stock", *titles), rows))


if __name__ == "__main__":
    with torch.inference_mode():
        main(*sys.argv[1:])
