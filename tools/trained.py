"""The trained VAE and the pictures that set the standard of accuracy. It needs ComfyUI's requirements."""

import shutil
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from .environment import ROOT

REPOSITORY, NAME = "stabilityai/sd-vae-ft-mse", "sd-vae-ft-mse.safetensors"
PHOTO = ROOT / "data" / "photos" / "astronaut.png"
CREDIT = "Photograph of Eileen Collins by NASA, public domain"


def fetch(models: Path) -> None:
    """Put the VAE into a models folder, after downloading it (335 MB) if need be. Raises OSError without a network."""
    if not (target := models / "vae" / NAME).is_file():
        from huggingface_hub import hf_hub_download

        source = hf_hub_download(REPOSITORY, "diffusion_pytorch_model.safetensors")
        target.parent.mkdir(parents=True, exist_ok=True)
        Path(shutil.copyfile(source, target.with_suffix(".part"))).replace(target)


def pictures(edge: int) -> dict[str, Tensor]:
    """Each `[1, edge, edge, 3]`: the photograph, and those on which a VAE's norms have the least to go by."""
    with Image.open(PHOTO) as image:
        photo = torch.from_numpy(np.array(image.resize((edge, edge), Image.Resampling.LANCZOS)))[None] / 255
    letterboxed = torch.zeros_like(photo)
    letterboxed[:, edge // 4 : -edge // 4] = photo[:, edge // 4 : -edge // 4]
    return {
        "photograph": photo,
        "flat": torch.full_like(photo, 0.5),
        "black": torch.zeros_like(photo),
        "letterboxed": letterboxed,
        "high contrast": (photo > 0.5).float(),
    }
