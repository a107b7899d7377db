import os
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
CAPTURES = ROOT / "data" / "captured"
WORK = Path(os.environ.get("ROCM_NINODES_WORK_DIR") or ROOT / ".work")
MODELS = WORK / "models"
COMFYUI = Path(os.environ.get("COMFYUI_PATH") or WORK / "ComfyUI-0.30.0").resolve()
SEEDED = [
    "checkpoints/seeded_flux.safetensors",
    "checkpoints/seeded_sd15.safetensors",
    "checkpoints/seeded_flux_narrow.safetensors",
    "diffusion_models/seeded_flux.safetensors",
    "diffusion_models/seeded_flux_fp8_tiny.safetensors",
    "diffusion_models/seeded_wan.safetensors",
    "diffusion_models/seeded_wan_i2v.safetensors",
    "text_encoders/seeded_clip_l.safetensors",
    "upscale_models/seeded_esrgan_shallow.safetensors",
    "vae/seeded_flux_vae.safetensors",
    "vae/seeded_flux2_vae.safetensors",
    "vae/seeded_ltx2_vae_tiny.safetensors",
    "vae/seeded_ltx23_vae_tiny.safetensors",
    "vae/seeded_wan_vae.safetensors",
    "vae/seeded_wan_vae_narrow.safetensors",
    "vae/seeded_wan_vae_tiny.safetensors",
]
SIMULATED = "simulated_gpu" in sys.modules
SIMULATION = {"PYTHONPATH": str(Path(__file__).with_name("gpu_site"))}
"""The environment in which a Python has the simulated gfx1151."""


def lacks(what, present):
    """Whether to skip the tests that need something. In CI that is a failure, so that nothing goes untested unseen."""
    assert present or not os.environ.get("CI"), f"CI must have {what}"
    return not present


SEEDED_MIXED = 1.5e-3
"""What `mixed` keeps to on seeded weights, which are kinder than the trained ones that its stated bound is from."""
