"""What a first run costs with no race stored, against stock's: on the paper clock, or timed on this CPU."""

import logging
import os
import sys
import time
from contextlib import contextmanager, nullcontext
from functools import partial
from statistics import median
from unittest import mock

import torch
from comfy_host import call, comfy, latent, management, pack
from places import SIMULATED

SHARE, SECONDS = 0.1, 1.0
"""A first run may take this much longer than stock's: whichever is more."""
EDGES = (96, 160, 256, 448, 512, 768, 1024) if SIMULATED else (96, 128, 160, 192, 224, 256)


def is_within_budget(stock, first):
    return first - stock <= max(SHARE * stock, SECONDS)


def forget_races():
    """The verdicts of trials stay: they are made once for a device, at whatever size."""
    store = pack("rocm_ninodes.store").store_for(pack("rocm_ninodes.hardware").describe(management.get_torch_device()))
    for key, value in store.items():
        if isinstance(value, dict):
            store.put(key, None)


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def compared(stock, ours, runs=1 if SIMULATED else 3):
    """Medians of runs in turns: stock's, our first and our second."""
    rounds = []
    for _ in range(runs):
        forget_races()
        rounds.append([seconds(work) for work in (stock, ours, ours)])
    return [median(times) for times in zip(*rounds, strict=True)]


@contextmanager
def shapes_only(*loaded):
    """On the paper clock. The race against stock loads the weights again, which needs their values."""
    import simulated_gpu

    management.load_models_gpu(list(loaded))
    with simulated_gpu.switched(shapes_only=True), mock.patch.object(management, "load_models_gpu"):
        yield


def decodes(name, frames, edges):
    stock, ours = (call(loader, vae_name=name) for loader in ("VAELoader", "NinodesVAELoader"))

    scale = stock.spacial_compression_decode()

    def sides(edge):
        samples = latent(1, stock.latent_channels, *[frames] * bool(frames), *[edge // scale] * 2)
        return partial(call, "VAEDecode", samples=samples, vae=stock), partial(
            call, "NinodesVAEDecode", samples=samples, vae=ours
        )

    with mock.patch.dict(os.environ, ROCM_NINODES_SMALL_PICTURE="0"):
        for side in sides(scale):  # the trials
            side()
    with shapes_only(stock.patcher, ours.patcher) if SIMULATED else nullcontext():
        return {edge: compared(*sides(edge)) for edge in edges}


def upscales(name, edges):
    model = call("UpscaleModelLoader", model_name=name)

    def sides(edge):
        inputs = {"upscale_model": model, "image": torch.rand(1, edge, edge, 3)}
        return [partial(call, node, **inputs) for node in ("ImageUpscaleWithModel", "NinodesImageUpscaleWithModel")]

    for side in sides(8):
        side()
    if SIMULATED:
        run = pack("nodes.run.running").Run("trials", "upscale", management.get_torch_device())
        run.refresh()
        pack("nodes.run.operations").kernels_for(run.hardware, run.device, torch.float32)
    with shapes_only(model.patcher) if SIMULATED else nullcontext():
        return {edge: compared(*sides(edge)) for edge in edges}


def samplings(name, edges, steps=4, **settings):
    from counted_models import MODELS, empty_chip, on_the_device, seconds_of

    with empty_chip():
        patcher, found = on_the_device(MODELS[name], **settings), {}
        for edge in edges:
            model = MODELS[name]._replace(latents=[(*MODELS[name].latents[0][:-2], edge // 8, edge // 8)])
            found[edge] = compared(
                *(partial(seconds_of, node, patcher, model, steps) for node in ("KSampler", "NinodesKSampler"))
            )
    return found


WORKS = {
    "Flux decode": partial(decodes, "seeded_flux_vae.safetensors", 0, EDGES),
    "Qwen-Image decode": partial(decodes, "seeded_wan_vae.safetensors", 1, EDGES),
    "WAN decode of 5 frames": partial(decodes, "seeded_wan_vae.safetensors", 2, EDGES if SIMULATED else EDGES[::2]),
    "ESRGAN 4x": partial(upscales, "seeded_esrgan.safetensors", EDGES[:4] if SIMULATED else (96, 160, 256)),
}
if SIMULATED:
    WORKS["LTX-2.3 decode of 17 frames"] = partial(decodes, "seeded_ltx23_vae.safetensors", 3, (256, 512, 1024))
    WORKS["Hunyuan 1.5 decode of 5 frames"] = partial(decodes, "seeded_hunyuan15_vae.safetensors", 2, (160, 320, 640))
    WORKS |= {f"{name}, 4 steps": partial(samplings, name, (256, 512, 1024)) for name in ("Flux", "SDXL")}
    WORKS["WAN 2.2 14B, 81 frames, 1 step"] = partial(samplings, "WAN 2.2 14B", (160, 320, 640), 1)


def main(*names):
    logging.disable(logging.WARNING)
    comfy.utils.set_progress_bar_enabled(False)
    os.environ["ROCM_NINODES_PROFILE"] = "gfx1151"
    rows = []
    for title in (title for title in WORKS if title.startswith(names or "")):
        for edge, times in WORKS[title]().items():
            verdict = "met" if is_within_budget(*times[:2]) else "MISSED"
            rows.append([title, f"{edge} px", *(f"{each:.2f} s" for each in times), verdict])
    table = pack("rocm_ninodes.text").table
    print(table(("work", "size", "stock", "ours, first run", "second run", "budget"), rows))


if __name__ == "__main__":
    with torch.inference_mode():
        main(*sys.argv[1:])
