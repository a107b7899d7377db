"""The names of ComfyUI's that the pack leans on, and copies of the real ComfyUI in which one is renamed throughout."""

import ast
import re
import shutil
from functools import cache

from places import COMFYUI, ROOT

_CORE = ("comfy/*.py", "comfy_execution/*.py", "comfy_api/internal/*.py", "execution.py", "server.py", "nodes.py")
_CORE += ("folder_paths.py", "comfy/ldm/wan/model.py", "comfy/ldm/minimax/vae.py", "comfy/ldm/modules/attention.py")
COMMON = frozenset(
    """
    NODE_CLASS_MAPPINGS NODE_DISPLAY_NAME_MAPPINGS INPUT_TYPES RETURN_TYPES OUTPUT_NODE FUNCTION IS_CHANGED PromptServer
    ProgressBar update_absolute send_sync client_id prompt_id node_id class_type prompt_queue extra_data extra_pnginfo
    get_torch_device soft_empty_cache load_models_gpu unload_all_models current_loaded_models loaded_models free_memory
    get_free_memory intermediate_device InterruptProcessingException throw_exception_if_processing_interrupted
    interrupt_current_processing should_use_bf16 memory_required force_full_load vae_dtype ModelPatcher BaseModel
    CFGGuider WrappersMP VAE CLIP CLIPType STABLE_DIFFUSION CONST EPS SAMPLERS SCHEDULERS KSampler KSamplerAdvanced
    load_device offload_device model_options model_patcher model_size loaded_size model_dtype model_config unet_config
    model_sampling get_model_object diffusion_model transformer_options patches_replace patches_uuid object_patches
    model_function_wrapper apply_model inner_model first_stage_model cond_stage_model latent_format latent_channels
    latent_image decode_tiled encode_tiled tile_x tile_y tiled_scale common_upscale load_torch_file calculate_weight
    state_dict_prefix_replace load_checkpoint_guess_config load_diffusion_model load_clip load_vae load_checkpoint
    get_full_path get_full_path_or_raise get_folder_paths get_filename_list get_temp_directory get_output_directory
    pooled_output cross_attn denoise_mask disable_pbar extra_args context_dim context_in_dim is_clone
    CheckpointLoaderSimple CLIPLoader DualCLIPLoader UNETLoader VAELoader VAEDecode VAEDecodeTiled VAEEncode
    VAEEncodeTiled ckpt_name clip_name clip_name1 clip_name2 unet_name vae_name weight_dtype add_noise noise_seed
    start_at_step end_at_step return_with_leftover_noise sampler_name control_after_generate tile_size temporal_size
    temporal_overlap diffusion_models text_encoders vae_approx pixel_space fp8_e4m3fn fp8_e4m3fn_fast fp8_e5m2 dpm_2
    dpmpp_2m dpmpp_2m_sde dpmpp_2m_sde_gpu euler_ancestral exp_heun_2_x0 res_multistep comfy_extras comfy_api_nodes
    execution_success execution_error execution_cached exception_message exception_type display_name search_aliases
    fingerprint_inputs module_size node_errors text_embedding self_attn
    """.split()
)
"""Most packs use these, or users' workflows, model files and API clients hold them, so ComfyUI cannot rename them."""
NOT_ITS_OWN = frozenset(
    """
    state_dict in_features out_features padding_mode is_nested is_meta new_ones missing_keys _conv_forward is_output
    float8_e4m3fn float8_e5m2 current_stream scaled_dot_product_attention compute_dtype frame_overlap Linear Output
    LayerNorm RMSNorm QuantizedTensor _layout_cls dequantize
    vbars_reset_watermark_limits output_channels text_projection GroupNorm is_input_list workflow_id comfyui_version
    """.split()
)
"""Torch, another library or the pack itself has them too."""


def _names(files, wanted):
    return {name for path in files for node in ast.walk(ast.parse(path.read_bytes())) for name in wanted(node)}


def _defined(node):
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Store):
        return [node.attr] if isinstance(node, ast.Attribute) else [node.id] * (node.col_offset <= 4)
    is_key = isinstance(node, ast.Constant) and isinstance(node.value, str) and re.fullmatch(r"\w+_\w+", node.value)
    return [node.value] if is_key else []


def _used(node):
    if isinstance(node, ast.Attribute):
        return (
            [] if getattr(node.value, "id", "") in ("self", "torch", "run", "outcome", "io", "needs") else [node.attr]
        )
    if isinstance(node, ast.Constant) and isinstance(node.value, str) and re.fullmatch(r"[\w.:]+", node.value):
        return re.findall(r"\w+", node.value)[-1:]
    if isinstance(node, ast.ImportFrom) and not node.level:
        return [alias.name for alias in node.names]
    return []


def _declared(node):
    is_table = isinstance(node, ast.Dict)
    entries = zip(node.keys, node.values, strict=True) if is_table else ()
    return [name for key, value in entries if not key.value.startswith("torch") for name in value.value.split()]


@cache
def declared_names():
    """Those that `nodes/host/needs.py` checks."""
    return _names([ROOT / "nodes" / "host" / "needs.py"], _declared)


@cache
def leaned_on():
    """Found in the code of both, so that a name cannot be left out by oversight. One-word names are everybody's."""
    theirs = _names([path for pattern in _CORE for path in COMFYUI.glob(pattern)], _defined)
    ours = _names([path for path in (ROOT / "nodes").rglob("*.py") if "probe" not in path.parts], _used)
    found = {name for name in theirs & ours if re.search(r"[a-z]_|[A-Z].*[A-Z]", name) and not name.startswith("__")}
    return sorted((found | declared_names()) - COMMON - NOT_ITS_OWN)


def renamed_copy(name, folder):
    """A ComfyUI in `folder`. Files that stay the same keep their bytecode."""
    shutil.copytree(COMFYUI, folder, ignore=shutil.ignore_patterns("tests*", "blueprints", "*.md"))
    for path in folder.rglob("*.py"):
        if name.encode() in (source := path.read_bytes()):
            path.write_bytes(re.sub(rf"\b{name}\b".encode(), f"{name}_renamed".encode(), source))
    return folder
