"""Handing open files to ComfyUI's own constructors, and checking what they built."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import comfy.model_management as management
import comfy.sd
import comfy.utils
import folder_paths
import nodes as stock
import torch
from torch import Tensor

from ...rocm_ninodes.errors import NinodesError, UnsupportedError
from ...rocm_ninodes.loading.completeness import check_complete, listing
from ...rocm_ninodes.loading.identity import bad_file
from ...rocm_ninodes.policy import MIXED, dtype_name, requested_vae_dtype
from ...rocm_ninodes.vae.networks import NETWORKS, find_network
from ..host.loading import checkpoint_reloads, set_reload, vae_part, vae_reload, vae_weight_names
from ..host.vae_structure import is_customised, recognise
from ..run.running import Run, perform
from ..vae.tuned import tune
from .absent import missing_in_use, note_outputs
from .files import ModelFile, model_files
from .refusals import check_scales, explained, known_cause, unrecognised
from .unset import Unset, guard_layers, is_guarded, mostly_unset, refuse_to_run, trained, unset_weights

WEIGHT_DTYPES: dict[str, dict[str, Any]] = {
    "default": {},
    "fp8_e4m3fn": {"dtype": torch.float8_e4m3fn},
    "fp8_e4m3fn_fast": {"dtype": torch.float8_e4m3fn, "fp8_optimizations": True},
    "fp8_e5m2": {"dtype": torch.float8_e5m2},
}


def load_checkpoint(
    run: Run, ckpt_name: str, precision: str, only: int | None = None, **flags: bool
) -> tuple[Any, ...]:
    """The model, the CLIP and the VAE. With `only`, just the one at that index is built."""
    dtype = _stored_dtype(precision)
    embeddings = folder_paths.get_folder_paths("embeddings")
    with (
        model_files(run, "checkpoints", [ckpt_name]) as (file,),
        explained([file], "a checkpoint"),
        unset_weights("diffusion_model") as unset,
        unset_weights("transformer") as unset_in_clip,
    ):
        vae_tensors = dict(file.tensors)
        built = comfy.sd.load_state_dict_guess_config(
            file.tensors,
            output_vae=False,
            output_clip=only in (None, 1),
            output_model=only in (None, 0),
            embedding_directory=embeddings,
            model_options={"dtype": dtype} if dtype else {},
            metadata=file.metadata,
            **flags,
        )
        if built is None:
            raise unrecognised(file, "a checkpoint")
        model, clip, vae = built[:3]
        if model is not None:
            _check_denoiser(run, file, "a checkpoint", unset)
        if clip is not None:
            _check_text_encoders(clip, [file], unset_in_clip)
        if vae is None and only in (None, 2):
            vae, problem = _build_vae(run, vae_part(vae_tensors, model, file.metadata), file, precision)
            if problem:  # the model may still be used with another VAE
                run.warn(f"the VAE in {ckpt_name} {problem}. Use a separate VAE.")
        vae_tensors.clear()
    if only is None:
        note_outputs(ckpt_name, (model, clip, vae))
        if sentence := missing_in_use(ckpt_name):
            raise NinodesError(sentence)
    reloads = checkpoint_reloads(file.path, embeddings, {"dtype": dtype} if dtype else {})
    for index, part in enumerate((model, clip, vae)):
        own = partial(_reload, load_checkpoint, index, ckpt_name=ckpt_name, precision=precision, only=index)
        set_reload(part, reloads[index], own if _differs_from_stocks(part) else None)
    return model, clip, vae


def load_denoiser(run: Run, unet_name: str, weight_dtype: str, **flags: bool) -> tuple[Any]:
    """A diffusion model from a file of its own."""
    wanted = "a diffusion model"
    if weight_dtype not in WEIGHT_DTYPES:
        raise NinodesError(f"weight_dtype {weight_dtype} is newer than this pack. Use stock's Load Diffusion Model.")
    with (
        model_files(run, "diffusion_models", [unet_name]) as (file,),
        explained([file], wanted),
        unset_weights("diffusion_model") as unset,
    ):
        options = dict(WEIGHT_DTYPES[weight_dtype])
        model = comfy.sd.load_diffusion_model_state_dict(file.tensors, options, metadata=file.metadata, **flags)
        if model is None:
            raise unrecognised(file, wanted)
        _check_denoiser(run, file, wanted, unset)
    own = partial(_reload, load_denoiser, 0, unet_name=unet_name, weight_dtype=weight_dtype)
    stocks = comfy.sd.load_diffusion_model, (file.path, dict(WEIGHT_DTYPES[weight_dtype]))
    set_reload(model, stocks, own if _differs_from_stocks(model) else None)
    return (model,)


def load_text_encoder(run: Run, type: str, device: str, disable_dynamic: bool = False, **names: str) -> tuple[Any]:
    """One CLIP from one or more files."""
    cpu = torch.device("cpu")
    wanted = "a text encoder"
    embeddings = folder_paths.get_folder_paths("embeddings")
    clip_type = getattr(comfy.sd.CLIPType, type.upper(), comfy.sd.CLIPType.STABLE_DIFFUSION)
    options = {"load_device": cpu, "offload_device": cpu} if device == "cpu" else {}
    with (
        model_files(run, "text_encoders", list(names.values())) as files,
        explained(files, wanted),
        unset_weights("transformer") as unset,
    ):
        clip = comfy.sd.load_text_encoder_state_dicts(
            [comfy.utils.convert_old_quants(file.tensors, metadata=file.metadata)[0] for file in files],
            embedding_directory=embeddings,
            clip_type=clip_type,
            model_options=options,
            disable_dynamic=disable_dynamic,
        )
        if any(mostly_unset(*part) for part in unset.items()):  # stock would encode prompts with noise
            if cause := known_cause(files, wanted):
                raise cause
            run.warn(
                f"{' and '.join(names.values())} leaves a text encoder of type {type} without weights. "
                "Check the type and the files."
            )
        _check_text_encoders(clip, files, unset)
    own = partial(_reload, load_text_encoder, 0, type=type, device=device, **names)
    stocks = comfy.sd.load_clip_model_patcher, ([file.path for file in files], embeddings, clip_type, options)
    set_reload(clip, stocks, own if _differs_from_stocks(clip) else None)
    return (clip,)


def load_vae(run: Run, vae_name: str, precision: str, **flags: bool) -> tuple[Any]:
    """A tuned VAE. Stock builds the preview VAEs, which are no single file in the VAE folder."""
    _stored_dtype(precision)
    loader = stock.VAELoader
    if vae_name in ("pixel_space", *loader.image_taes) or os.path.splitext(vae_name)[0] in loader.video_taes:
        run.leave_to_stock(f"{vae_name} by stock's loader", "it is a built-in VAE")
        return (_tuned(loader().load_vae(vae_name)[0], precision),)
    with model_files(run, "vae", [vae_name]) as (file,), explained([file], "a VAE"):
        vae, problem = _build_vae(run, file.tensors, file, precision)
        if vae.first_stage_model is None:
            raise unrecognised(file, "a VAE")
        if problem:
            raise bad_file(vae_name, problem, "Download it again.")
    own = partial(_reload, load_vae, 0, vae_name=vae_name, precision=precision)
    set_reload(vae, vae_reload(file.path, file.metadata), own if _differs_from_stocks(vae) else None)
    return (vae,)


def _build_vae(run: Run, tensors: Mapping[str, Tensor], file: ModelFile, precision: str) -> tuple[Any, str | None]:
    """The VAE, and what it lacks. The dtype is chosen first, so that no weight is rounded on its way in."""
    names = vae_weight_names(tensors)
    missing: set[str] = set()

    def build(dtype: torch.dtype | None) -> Any:
        with unset_weights("decoder", parent=True) as unset:
            built = comfy.sd.VAE(dict(tensors), dtype=dtype, metadata=file.metadata)
        missing.update(unset.get(built.first_stage_model) or ())
        return built

    dtype, vae = _stored_dtype(precision), None
    exact_dtype = dtype or (torch.float32 if run.policy.tuned or precision == MIXED else None)
    try:
        find_network(names, "decode")
        vae = build(exact_dtype)
        recognise(vae, "decode")
        if exact_dtype != dtype:  # for whatever is left to stock's code, which would need twice the memory in fp32
            vae.ninodes_host_dtype = management.vae_dtype(vae.device, vae.working_dtypes)
    except UnsupportedError:
        if vae is None or exact_dtype != dtype:  # it only looked like one that the engine runs
            vae = build(dtype)
    if vae.first_stage_model is None:
        return vae, None
    check_scales([file], vae.first_stage_model)
    run.outcome.details.append(f"VAE in {dtype_name(vae.vae_dtype)}")
    lacking = _guard_vae(vae, file.name, missing).get("decode")
    return _tuned(vae, precision), f"lacks the weights {listing(lacking)}" if lacking else None


def _guard_vae(vae: Any, name: str, missing: set[str]) -> dict[str, list[str]]:
    """Let neither half run on an unset weight. Returns, by direction, those that the engine's network needs."""
    lacking = {}
    for direction in ("decode", "encode") if missing else ():
        with suppress(UnsupportedError):
            lacking[direction] = NETWORKS[recognise(vae, direction)].select(sorted(missing))
    for direction, needed in lacking.items():
        if needed:
            refuse_to_run(getattr(vae.first_stage_model, f"{direction}r"), name, needed)
    guard_layers(vae.first_stage_model, name, trained(missing))
    return lacking


def _check_text_encoders(clip: Any, files: Sequence[ModelFile], unset: Unset) -> None:
    """Many files of CLIP-L rightly lack its projection, whose result the models that use them ignore."""
    name = " and ".join(file.name for file in files)
    for part in clip.cond_stage_model.modules():
        if part in unset:
            check_scales(files, part)
            missing = dict(part.named_parameters()) if unset[part] is None else trained(unset[part])
            guard_layers(part, name, [key for key in missing if "text_projection" not in key])


def _stored_dtype(precision: str) -> torch.dtype | None:
    """For whatever ComfyUI's own code runs. `mixed` is the engine's alone, so it leaves that to ComfyUI."""
    return None if precision == MIXED else requested_vae_dtype(precision)


def _tuned(vae: Any, precision: str) -> Any:
    return vae if is_customised(vae) else tune(vae, precision)


def _check_denoiser(run: Run, file: ModelFile, wanted: str, unset: Unset) -> None:
    for denoiser, keys in unset.items():
        check_scales([file], denoiser)
        layers = ((name, module) for name, module in denoiser.named_modules() if hasattr(module, "in_features"))
        empty = {f"{name}.weight" for name, layer in layers if getattr(layer, "weight", 0) is None}  # a quantized one
        if keys is None or not (missing := sorted(trained(keys) | empty)):
            continue
        if mostly_unset(denoiser, keys) and (cause := known_cause([file], wanted)):
            raise cause
        present = [key for key, _ in denoiser.named_parameters() if key not in keys]
        others = check_complete(file.name, missing, present)
        guard_layers(denoiser, file.name, others)
        run.warn(
            f"{file.name} lacks {listing(others)}. If the model comes to need one of those, it stops with an error."
        )


def _differs_from_stocks(part: Any) -> bool:
    if (model := getattr(getattr(part, "patcher", part), "model", None)) is None:
        return False
    is_vae = isinstance(part, comfy.sd.VAE)
    return is_guarded(model) or (is_vae and part.vae_dtype != management.vae_dtype(part.device, part.working_dtypes))


def _reload(load: Callable[..., tuple[Any, ...]], index: int, /, **inputs: Any) -> Any:
    return perform("NinodesReload", "load", None, load, **inputs)[index]
