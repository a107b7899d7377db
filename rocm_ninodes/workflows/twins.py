"""Our drop-in nodes and the stock nodes that they stand for."""

from typing import Any, TypeGuard

PREFIX = "Ninodes"
_SAMPLING = ("control_after_generate", "steps", "cfg", "sampler_name", "scheduler")
_TILING = ("tile_size", "overlap", "temporal_size", "temporal_overlap")

WIDGETS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "CheckpointLoaderSimple": (("ckpt_name",), ("precision",)),
    "UNETLoader": (("unet_name", "weight_dtype"), ()),
    "CLIPLoader": (("clip_name", "type", "device"), ()),
    "DualCLIPLoader": (("clip_name1", "clip_name2", "type", "device"), ()),
    "VAELoader": (("vae_name",), ("precision",)),
    "KSampler": (("seed", *_SAMPLING, "denoise"), ("precision",)),
    "KSamplerAdvanced": (
        ("add_noise", "noise_seed", *_SAMPLING, "start_at_step", "end_at_step", "return_with_leftover_noise"),
        ("precision",),
    ),
    "SamplerCustom": (("add_noise", "noise_seed", "control_after_generate", "cfg"), ("precision",)),
    "SamplerCustomAdvanced": ((), ("precision",)),
    "VAEEncode": ((), ("precision", "tile_size")),
    "VAEEncodeTiled": (_TILING, ("precision",)),
    "VAEDecode": ((), ("precision", "tile_size")),
    "VAEDecodeTiled": (_TILING, ("precision",)),
    "ImageUpscaleWithModel": ((), ("precision",)),
}
"""By stock id: stock's widgets in their saved order, and the ones that ours adds after them."""
OWN_DEFAULTS = {"precision": "auto", "tile_size": 0}
BLENDING = ("VAEDecodeTiled", "VAEEncodeTiled")
"""Stock's nodes whose result is not that of the whole."""
PASS_THROUGH = {"NinodesTuneModel": "model", "NinodesTuneVAE": "vae", "NinodesForecastSteps": "model"}
"""Our nodes that have no stock twin, and the input that each hands on."""
REPORT, FORECAST = "NinodesReport", "NinodesForecastSteps"
SWITCH_PRECISIONS = ("auto", "fp32", "mixed")
"""Those that `selftest` may advise for the VAE."""
CHECKPOINTS = ("CheckpointLoaderSimple", "CheckpointLoader", "ImageOnlyCheckpointLoader", "unCLIPCheckpointLoader")
_OTHER_LOADERS = ("VAELoader", "CLIPLoader", "DualCLIPLoader", "UpscaleModelLoader")
LOADERS = (*CHECKPOINTS, "DiffusersLoader", "UNETLoader", *_OTHER_LOADERS)
LATENT_UPSCALERS = ("HunyuanVideo15LatentUpscaleWithModel",)
"""LTX's is so wide that unfolding costs it little."""
SAMPLERS = ("KSampler", "KSamplerAdvanced", "SamplerCustom", "SamplerCustomAdvanced")
WITH_A_MODEL = (*CHECKPOINTS, "DiffusersLoader", "UNETLoader", *SAMPLERS)
WITH_A_VAE = (*CHECKPOINTS, "DiffusersLoader", "VAELoader", "VAEDecode", "VAEEncode", *BLENDING)
WRITERS = ("TextGenerate", "TextGenerateLTX2Prompt")
SWITCHED = frozenset((*WIDGETS, *LOADERS, *WRITERS, *LATENT_UPSCALERS))
"""The stock nodes that the switch reaches."""


def is_link(value: object) -> TypeGuard[list[Any]]:
    """Whether an input of an API-format node is another node's output."""
    return isinstance(value, list) and len(value) == 2 and isinstance(value[0], str) and isinstance(value[1], int)
