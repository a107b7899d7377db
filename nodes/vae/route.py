"""Decode and encode: check the input, then take the engine if it can do the job, and stock if not."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...rocm_ninodes.device.retries import Retry, is_non_finite, with_retries
from ...rocm_ninodes.errors import NinodesError, UnsupportedError
from ...rocm_ninodes.latents import check_layout, check_values, diagnosed
from ...rocm_ninodes.policy import DTYPES, MIXED, dtype_name, requested_vae_dtype
from ...rocm_ninodes.records.outcome import STOCK, Advice, set_precision
from ..host.bypassed import changed_tiling
from ..host.memory import end_attempt
from ..host.vae_structure import recognise
from ..host.vae_weights import stocks_dtype, stored_precision
from ..run.running import Run
from .clips import from_clip, to_clip
from .exact import EngineRun, SlowerError
from .stock import Tiles, run_stock


def require_vae(vae: Any) -> None:
    """Raise if a loader had no VAE to give."""
    if vae is None or getattr(vae, "first_stage_model", vae) is None:
        raise NinodesError("This checkpoint has no VAE. Load one with a Load VAE node, and connect that instead.")


def decode(run: Run, vae: Any, latent: Tensor, precision: str, tiles: Tiles) -> Tensor:
    """`[B, C, h, w] -> [B, H, W, 3]`, or `[B, C, t, h, w] -> [B, T, H, W, 3]`, in 0 to 1."""
    require_vae(vae)
    if latent.is_nested:  # video and audio together; stock decodes the video
        latent = latent.unbind()[0]
    check_values(
        latent, "latent", "It would decode to a black picture. The sampler made it: rerun that with precision fp32."
    )
    channels, dimensions = getattr(vae, "latent_channels", None), getattr(vae, "latent_dim", 1)
    if dimensions == 2 and latent.ndim == 5:
        if latent.shape[2] > 1:
            run.warn(f"the latent has {latent.shape[2]} frames, and this image VAE decodes only the first.")
        latent = latent[:, :, 0]

    def exact(network: str, dtype: torch.dtype, mixed: bool) -> Tensor:
        check_layout(latent.shape, channels, dimensions, "VAE")
        clip = EngineRun(run, vae, network, to_clip(latent), dtype, tiles.size, mixed).result()
        return from_clip(vae, clip).movedim(1, -1)

    with diagnosed(latent.shape, channels, dimensions, "VAE"):
        pixels = _route(run, vae, "decode", precision, exact, partial(run_stock, run, vae, "decode", latent), tiles)
    _note_rounded_weights(run, vae)
    return pixels


def encode(run: Run, vae: Any, pixels: Tensor, precision: str, tiles: Tiles) -> Tensor:
    """`[B, H, W, C] -> [B, C, h, w]`. A video VAE takes the batch as one clip, and gives `[1, C, t, h, w]`."""
    require_vae(vae)
    check_values(pixels, "image", "Check the node that made it.")

    def exact(network: str, dtype: torch.dtype, mixed: bool) -> Tensor:
        clip = vae.vae_encode_crop_pixels(pixels)
        if clip.ndim not in (4, vae.latent_dim + 2) or clip.shape[-1] != vae.output_channels or clip.numel() == 0:
            raise NinodesError(
                f"The image has shape {list(pixels.shape)}, but this VAE expects [B, H, W, {vae.output_channels}] "
                f"with H and W of {vae.spacial_compression_encode()} or more."
            )
        if clip.ndim == 4:
            clip = clip.unsqueeze(0 if vae.latent_dim == 3 and not vae.not_video else 1)
        latent = from_clip(vae, EngineRun(run, vae, network, clip, dtype, tiles.size, mixed).result()).contiguous()
        if vae.latent_dim == 3:
            _note_dropped_frames(run, vae, clip.shape[1], latent.shape[2])
        reformat = getattr(vae, "format_encoded", None)
        return reformat(latent) if reformat else latent

    latent = _route(run, vae, "encode", precision, exact, partial(run_stock, run, vae, "encode", pixels), tiles)
    _note_rounded_weights(run, vae)
    return latent


def _note_dropped_frames(run: Run, vae: Any, given: int, latent_frames: int) -> None:
    """A video VAE takes the first frame and then whole groups of frames."""
    kept, more = (vae.upscale_ratio[0](count) for count in (latent_frames, latent_frames + 1))
    if kept < given:
        run.warn(
            f"only the first {kept} of the {given} frames are encoded, because this VAE takes one frame and then "
            f"groups of {more - kept}.",
            Advice(f"Give the VAE {kept} or {more} frames, so that none is dropped."),
        )


def _note_rounded_weights(run: Run, vae: Any) -> None:
    """Computing finely cannot bring back what a loader has rounded away."""
    outcome, stored = run.outcome, stored_precision(vae)
    if outcome.precision in ("fp32", MIXED) and stored in ("bf16", "fp16"):
        outcome.weights_in = stored
        outcome.details.append(f"from weights that were loaded in {stored}")
        setting = "auto" if run.policy.tuned and outcome.route != STOCK else "fp32"
        outcome.advice.append(
            Advice(
                f"For exact weights, use ROCm Load VAE or ROCm Load Checkpoint, on precision {setting}.",
                value=setting,
            )
        )


def _route(
    run: Run,
    vae: Any,
    direction: str,
    precision: str,
    exact: Callable[[str, torch.dtype, bool], Tensor],
    stock: Callable[[torch.dtype | None, Tiles], Tensor],
    tiles: Tiles,
) -> Tensor:
    dtype = requested_vae_dtype(precision)  # of the attempt in progress. None leaves it to the VAE

    def attempt(precision: str) -> Tensor:
        nonlocal dtype
        try:
            network = recognise(vae, direction)
            if (tiles.always or tiles.arguments is not None) and (change := changed_tiling(direction)):
                raise UnsupportedError(change)
            dtype = run.policy.vae_dtype(precision, vae.vae_dtype)
            return exact(network, dtype, precision == MIXED)
        except SlowerError as error:
            run.outcome.reason = str(error)
            return stock(dtype, Tiles())
        except UnsupportedError as error:
            run.outcome.reason = str(error)
        if precision == MIXED:
            run.warn("precision mixed needs our own engine, so stock's code runs in the precision that the VAE has.")
        dtype = DTYPES.get(precision)
        run.plan = run.computation = None
        return stock(dtype, tiles)

    def overflows(error: Exception) -> bool:
        return is_non_finite(error) and (dtype or stocks_dtype(vae)) != torch.float32

    def in_fp32(*failed: str) -> str:
        coarse = dtype_name(dtype or stocks_dtype(vae))
        run.warn(
            f"the {direction} gave NaN or infinity in {coarse}, so it is redone in fp32.",
            set_precision("fp32", ", which saves the first attempt"),
        )
        run.outcome.reason = None
        end_attempt()
        return "fp32"

    return with_retries(attempt, precision, [Retry(overflows, in_fp32)])
