"""Running a VAE through ComfyUI's own code, under the policy's flags, budget and tile sizes."""

import copy
import math
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import comfy.model_management as management
import torch
from torch import Tensor

from ...rocm_ninodes.errors import NonFiniteError
from ...rocm_ninodes.flags import strict_math
from ...rocm_ninodes.latents import is_finite
from ...rocm_ninodes.log import size_text
from ...rocm_ninodes.outcome import BLENDED, STOCK
from ...rocm_ninodes.policy import MEMORY_SHARE, dtype_name
from ...rocm_ninodes.vae.blending import blend_arguments, stock_tile
from .. import host
from ..run import Run
from .structure import is_customised


@dataclass(frozen=True)
class Tiles:
    """What the user asked for, in pixels and frames. The engine needs only `size`."""

    size: int = 0
    """0 is automatic."""
    overlap: int = 64
    frames: int = 64
    frame_overlap: int = 8
    always: bool = False
    """Whether stock would tile even a small input, as its tiled nodes do."""


def decode_with_stock(
    run: Run, vae: Any, latent: Tensor, dtype: torch.dtype | None, tiles: Tiles, short: bool
) -> Tensor:
    """What `vae.decode` returns. With `short`, memory is known to be short, so tiles are used and must fit."""
    vae = _in_dtype(run, vae, dtype)
    tile = tiles.size if tiles.always else 0
    if _is_spatial(vae) and latent.ndim == vae.latent_dim + 2:
        pixels = math.prod(latent.shape[-2:]) * vae.spacial_compression_decode() ** 2
        frames = vae.upscale_ratio[0](latent.shape[2]) if vae.temporal_compression_decode() else 1
        output = len(latent) * frames * pixels * vae.output_channels * torch.float32.itemsize
        tile = _tile(run, vae, vae.memory_used_decode(latent.shape, vae.vae_dtype), pixels, output, tiles, short)
    if not tile:
        return _call(run, vae, "decode", latent)
    scales = vae.spacial_compression_decode(), vae.temporal_compression_decode()
    arguments = blend_arguments(tile, tiles.overlap, tiles.frames, tiles.frame_overlap, *scales)
    return _call(run, vae, "decode_tiled", latent, tile, **arguments)


def encode_with_stock(
    run: Run, vae: Any, image: Tensor, dtype: torch.dtype | None, tiles: Tiles, short: bool
) -> Tensor:
    """What `vae.encode` returns; as `decode_with_stock` otherwise."""
    vae = _in_dtype(run, vae, dtype)
    tile = tiles.size if tiles.always else 0
    if _is_spatial(vae) and image.ndim == 4:
        count, height, width, channels = image.shape
        shape = (1, channels, *([count] if vae.latent_dim == 3 else []), height, width)
        tile = _tile(run, vae, vae.memory_used_encode(shape, vae.vae_dtype), height * width, 0, tiles, short)
    if not tile:
        return _call(run, vae, "encode", image)
    arguments = {"tile_x": tile, "tile_y": tile, "overlap": min(tiles.overlap, tile // 4)}
    return _call(run, vae, "encode_tiled", image, tile, **arguments, tile_t=tiles.frames, overlap_t=tiles.frame_overlap)


def _is_spatial(vae: Any) -> bool:
    return (
        getattr(vae, "latent_dim", 1) > 1 and getattr(vae, "extra_1d_channel", None) is None and not is_customised(vae)
    )


def _tile(run: Run, vae: Any, estimate: float, pixels: int, output: int, tiles: Tiles, short: bool) -> int:
    """The edge of the blended tiles, or 0 for none."""
    if estimate > run.policy.budget - output:
        management.free_memory((estimate + output) / MEMORY_SHARE, vae.device)
        run.refresh()
    asked = tiles.size if tiles.always or tiles.size**2 < pixels else 0
    tile = stock_tile(run.policy, estimate, pixels, output, asked, short)
    if tile and not asked and not short:
        run.warn(
            f"stock estimates {size_text(estimate)} for this VAE and {size_text(run.policy.room(output))} is free, "
            "so it uses blended tiles. Colours may shift between them."
        )
    return tile


def _in_dtype(run: Run, vae: Any, dtype: torch.dtype | None) -> Any:
    """A VAE that computes in `dtype`, on the same stored weights."""
    if dtype is None or dtype == getattr(vae, "vae_dtype", dtype):
        return vae
    if is_customised(vae):
        run.warn(f"this VAE comes from another pack, so it keeps its own dtype in place of {dtype_name(dtype)}.")
        return vae
    other = copy.copy(vae)
    other.vae_dtype, other.patcher = dtype, host.cast_clone(vae.patcher, dtype)
    return other


def _call(run: Run, vae: Any, method: str, tensor: Tensor, tile: int = 0, **arguments: int | None) -> Tensor:
    with strict_math() if run.policy.tuned else nullcontext():
        result: Tensor = getattr(vae, method)(tensor, **arguments)
    dtype = dtype_name(getattr(vae, "vae_dtype", result.dtype))
    direction = method.removesuffix("_tiled")
    if not is_finite(result):
        raise NonFiniteError(
            f"Stock's {direction} gave NaN or infinity in {dtype}. "
            "The VAE file may be damaged or the input far out of range: try another VAE file."
        )
    run.outcome.route, run.outcome.work, run.outcome.precision = BLENDED if tile else STOCK, f"stock {direction}", dtype
    run.outcome.details = [f"blended tiles of {tile}"] * bool(tile)
    return result
