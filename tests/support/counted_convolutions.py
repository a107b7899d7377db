"""What our convolutions save on gfx1151, on the paper clock, with shapes only."""

import logging
from functools import partial

import simulated_gpu
import torch
from comfy_host import call, comfy, management, pack
from counted_models import MODELS, empty_chip, in_seconds, on_the_device
from simulated_gpu import GPU

from rocm_ninodes.log import size_text
from rocm_ninodes.text import table


def warm(work):
    """The count of a second run. The first holds the races."""
    work()
    with simulated_gpu.counted() as count:
        work()
    return count


def esrgan(precision, name="seeded_esrgan.safetensors", edge=1024, frames=1):
    """Stock's count without a precision."""
    model, image = call("UpscaleModelLoader", model_name=name), torch.zeros(frames, edge, edge, 3)
    node, options = (
        ("NinodesImageUpscaleWithModel", {"precision": precision}) if precision else ("ImageUpscaleWithModel", {})
    )
    call("NinodesImageUpscaleWithModel", upscale_model=model, image=image[:1, :8, :8], precision="mixed")  # the trials
    with empty_chip():
        if precision:
            shallow = call("UpscaleModelLoader", model_name="seeded_esrgan_shallow.safetensors")
            call(node, upscale_model=shallow, image=image[:1], **options)  # the races
        management.load_models_gpu([model.patcher])
        with simulated_gpu.counted() as count:
            call(node, upscale_model=model, image=image, **options)
    return count


def _unet():
    network = on_the_device(MODELS["SDXL"]).model.diffusion_model
    x, context, y = (_empty(torch.float16, 2, *shape) for shape in ((4, 128, 128), (77, 2048), (2816,)))
    return partial(network, x, torch.zeros(2, device=GPU), context, y, transformer_options={})


def _ltx_upscaler():
    from comfy.ldm.lightricks.latent_upsampler import LatentUpsampler

    return _in_bf16(partial(LatentUpsampler, comfy.ops.disable_weight_init, mid_channels=1024), 128, 16, 11, 20)


def _hunyuan_upscaler():
    from comfy.ldm.hunyuan_video.upsampler import SRModel3DV2

    return _in_bf16(partial(SRModel3DV2, 32, 32, 128, 16), 32, 31, 45, 80)


def _hunyuan_vae():
    from comfy.ldm.modules.diffusionmodules.model import Decoder

    sizes = dict(ch=128, out_ch=3, ch_mult=[1, 2, 4, 4], num_res_blocks=2, attn_resolutions=[], in_channels=3)
    return _in_bf16(
        partial(Decoder, **sizes, resolution=256, z_channels=16, conv3d=True, time_compress=4), 16, 3, 40, 40
    )


def _in_bf16(build, *shape):
    with torch.device(GPU):
        return partial(build().bfloat16(), _empty(torch.bfloat16, 1, *shape))


def _empty(dtype, *shape):
    return torch.empty(shape, dtype=dtype, device=GPU)


NETWORKS = {
    "LTX's latent upscaler, to 1280x704x121 (left to torch)": _ltx_upscaler,
    "HunyuanVideo 1.5's latent upscaler, 1280x720x121": _hunyuan_upscaler,
    "HunyuanVideo 1.0's VAE, 320x320x9": _hunyuan_vae,
    "SDXL's UNet, a step (left to torch)": _unet,
}


def with_and_without(build):
    """The counts of a network by itself: stock's, and with the service."""
    layers, run = pack("nodes.run.operations"), pack("nodes.run.running").Run("count", "upscale", GPU)
    run.refresh()
    for dtype in (torch.float16, torch.bfloat16):  # their trials need real values
        layers.kernels_for(run.hardware, GPU, dtype)

    def served():
        with layers.convolutions_for(run):
            work()

    with empty_chip():
        work = build()
        return warm(work), warm(served)


def main():
    logging.disable(logging.WARNING)
    stock = esrgan(None)
    pairs = {f"ESRGAN 4x of 1024x1024, {precision}": (stock, esrgan(precision)) for precision in ("auto", "mixed")}
    rows = []
    for title, pair in (pairs | {title: with_and_without(build) for title, build in NETWORKS.items()}).items():
        times, peaks = (
            ", ".join(texts)
            for texts in zip(*((in_seconds(c.seconds), size_text(c.peak_bytes)) for c in pair), strict=True)
        )
        rows.append([title, times, f"{pair[0].seconds / pair[1].seconds:.2f}", peaks])
    print(table(("work", "time: stock, ours", "times as fast", "peak memory: stock, ours"), rows))


if __name__ == "__main__":
    with torch.inference_mode():
        main()
