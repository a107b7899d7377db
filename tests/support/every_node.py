"""Small inputs for each of our nodes."""

import torch
from comfy_host import call, latent


def inputs_by_node(sampling, checkpoint):
    """`sampling` holds a KSampler's inputs, and `checkpoint` those of the checkpoint loader."""
    tiny, clip, model = "seeded_wan_vae_tiny.safetensors", "seeded_clip_l.safetensors", sampling["model"]
    decoding = {"samples": latent(1, 16, 2, 3, 3), "vae": call("VAELoader", vae_name=tiny)}
    encoding = {"pixels": latent(1, 16, 16, 3)["samples"].sigmoid(), "vae": decoding["vae"]}
    guided = {name: sampling[name] for name in ("model", "positive", "negative")}
    custom = {
        "sampler": call("KSamplerSelect"),
        "sigmas": torch.tensor([1.0, 0]),
        "latent_image": sampling["latent_image"],
    }
    return {
        "NinodesCheckpointLoaderSimple": checkpoint,
        "NinodesUNETLoader": {"unet_name": "seeded_wan.safetensors"},
        "NinodesCLIPLoader": {"clip_name": clip},
        "NinodesDualCLIPLoader": {"clip_name1": clip, "clip_name2": clip, "type": "sd3"},
        "NinodesVAELoader": {"vae_name": tiny},
        "NinodesKSampler": sampling,
        "NinodesKSamplerAdvanced": sampling,
        "NinodesTuneModel": {"model": model},
        "NinodesSamplerCustom": {**custom, **guided},
        "NinodesSamplerCustomAdvanced": {**custom, "guider": call("CFGGuider", **guided), "noise": call("RandomNoise")},
        "NinodesVAEEncode": encoding,
        "NinodesVAEEncodeTiled": encoding,
        "NinodesForecastSteps": {"model": model},
        "NinodesVAEDecode": decoding,
        "NinodesVAEDecodeTiled": decoding,
        "NinodesTuneVAE": {"vae": decoding["vae"]},
        "NinodesImageUpscaleWithModel": {
            "upscale_model": call("UpscaleModelLoader", model_name="seeded_esrgan_shallow.safetensors"),
            "image": encoding["pixels"],
        },
        "NinodesReport": {},
    }
