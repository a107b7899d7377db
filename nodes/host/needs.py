"""What each speed-up and service needs of ComfyUI and of torch, besides the names that most packs use."""

from collections import defaultdict

from .checks import Service, inside


def _tells_of_nodes() -> bool:
    """Whether a progress handler hears that a node starts and ends."""
    progress = inside("comfy_execution.progress")
    heard: list[str] = []
    handler = progress.ProgressHandler("trial")
    handler.start_handler = handler.finish_handler = lambda node_id, state, prompt_id: heard.append(node_id)
    registry = progress.ProgressRegistry("trial", inside("comfy_execution.graph").DynamicPrompt({}))
    registry.register_handler(handler)
    registry.start_progress("node")
    registry.finish_progress("node")
    return heard == ["node", "node"]


SETTINGS = Service("saved settings", {"folder_paths": "get_system_user_directory"})
PROMPTS = Service(
    "the Report's times, and notices",
    {
        "comfy_execution.progress": "get_progress_state add_progress_handler dynprompt prompt_id NodeState Running "
        "ProgressHandler ProgressRegistry register_handler start_handler finish_handler start_progress "
        "finish_progress",
        "comfy_execution.utils": "get_executing_context node_id",
        "comfy_execution.graph": "DynamicPrompt get_original_prompt get_real_node_id get_node has_node",
        "execution": "currently_running get_current_queue_volatile get_history map_function max_items",
        "server": "prompt_queue client_id send_sync",
    },
    behaves=_tells_of_nodes,
)
LORA_NOTICES = Service(
    "notices of LoRAs that do not fit", {"comfy.lora": "load_lora log_missing calculate_weight"}, builds_on=[PROMPTS]
)
REQUESTS = Service("the earlier pack's nodes in API prompts", {"server": "add_on_prompt_handler"})
SWITCH = Service("the switch", {"execution": "IS_CHANGED fingerprint_inputs is_changed"}, builds_on=[PROMPTS, REQUESTS])
COMPARE = Service(
    "Compare with stock",
    {"execution": "delete_queue_item", "server": "sockets API_NODE", "comfy.quant_ops": "QuantizedTensor"},
    builds_on=[SWITCH],
)
UNLOADING = Service(
    "unloading models for the self-test", {"execution": "set_flag", "server": "unload_models"}, builds_on=[PROMPTS]
)
PAGING = Service(
    "tidying up DynamicVRAM before a second attempt",
    {"comfy.memory_management": "aimdo_enabled", "execution": "reset_cast_buffers vbars_reset_watermark_limits"},
    {"comfy.model_prefetch": "cleanup_prefetch_queues"},
)

_PATCHES = {
    "torch.nn.modules.module": "_forward_hooks _forward_pre_hooks _global_forward_hooks _global_forward_pre_hooks "
    "_compiled_call_impl",
    "torch.overrides": "_get_current_function_mode_stack",
    "comfy.model_patcher": "object_patches_backup weight_wrapper_patches injections force_cast_weights is_dynamic",
}
"""To see what other packs have attached to a model."""
_MODELS = Service("finding other packs' patches", _PATCHES)
LOADERS = Service(
    "the ROCm loaders",
    {
        "comfy.sd": "load_state_dict_guess_config load_diffusion_model_state_dict load_text_encoder_state_dicts "
        "load_clip_model_patcher load_checkpoint_guess_config_model_only load_checkpoint_guess_config_clip_only "
        "cached_patcher_init disable_dynamic fp8_optimizations working_dtypes embedding_directory output_model",
        "comfy.utils": "convert_old_quants DISABLE_MMAP",
        "comfy.model_detection": "unet_prefix_from_state_dict model_config_from_unet",
        "comfy.supported_models_base": "vae_key_prefix process_vae_state_dict",
        "comfy.diffusers_convert": "convert_vae_state_dict",
        "comfy.memory_management": "aimdo_enabled",
        "comfy.quant_ops": "QUANT_ALGOS QuantizedTensor",
        "nodes": "image_taes video_taes",
        "torch.nn.modules.module": "_register_load_state_dict_pre_hook",
    },
    {"comfy.sd": "load_checkpoint_vae_patcher load_checkpoint_clip_patcher load_vae_patcher"},
    [_MODELS],
)
VAE = Service(
    "the ROCm VAE nodes",
    {
        "comfy.sd": "latent_dim output_channels process_input process_output upscale_ratio output_device not_video "
        "spacial_compression_decode spacial_compression_encode temporal_compression_decode vae_encode_crop_pixels "
        "memory_used_decode memory_used_encode extra_1d_channel disable_offload working_dtypes get_sd "
        "decode_tiled_ decode_tiled_3d encode_tiled_ encode_tiled_3d tile_t overlap_t",
        "comfy.ops": "cast_bias_weight uncast_bias_weight offloadable comfy_cast_weights",
    },
    {"comfy.sd": "vae_output_dtype format_encoded handles_tiling _decode_tiled_owned _encode_tiled_owned"},
    [_MODELS],
)
UPSCALING = Service(
    "ROCm Upscale Image",
    {"comfy.utils": "get_tiled_scale_steps output_device"},
    {"comfy.model_management": "intermediate_dtype"},
    [_MODELS],
)

SAMPLING = Service(
    "the ROCm samplers",
    {
        "comfy.patcher_extension": "class_obj OUTER_SAMPLE PREPARE_SAMPLING SAMPLER_SAMPLE PREDICT_NOISE "
        "CALC_COND_BATCH APPLY_MODEL DIFFUSION_MODEL",
        "comfy.model_patcher": "get_additional_models_with_key attachments forced_hooks hook_patches",
        "comfy.model_base": "manual_cast_dtype get_dtype",
        "comfy.sampler_helpers": "cleanup_models estimate_memory get_additional_models get_nested_additional_models",
        "comfy.samplers": "loaded_models latent_shapes original_conds",
        "comfy.controlnet": "previous_controlnet",
        "comfy.latent_formats": "latent_dimensions",
        "comfy.model_management": "extra_reserved_memory minimum_inference_memory",
    },
    builds_on=[_MODELS],
)
ATTENTION = Service(
    "faster attention in the samplers",
    {"comfy.ldm.modules.attention": "optimized_attention_override attention_pytorch skip_output_reshape"},
    builds_on=[SAMPLING],
)
WAN = Service(
    "WAN's savings",
    {
        "comfy.ldm.wan.model": "WanModel WanSelfAttention WanT2VCrossAttention WanI2VCrossAttention text_embedding "
        "self_attn k_img v_img",
        "comfy.model_base": "_apply_model",
    },
    builds_on=[ATTENTION],
)
QUANTIZED = Service(
    "fused linear layers on quantized weights",
    {"comfy.quant_ops": "QuantizedTensor", "comfy_kitchen.tensor.base": "_layout_cls state_dict dequantize"},
)
KEPT_WEIGHTS = Service(
    "kept weights",
    {
        "comfy.ops": "forward_comfy_cast_weights _forward _full_precision_mm comfy_force_cast_weights quant_format "
        "weight_function bias_function",
        "comfy.quant_ops": "QuantizedTensor",
        "comfy.model_patcher": "current_weight_patches_uuid partially_load partially_unload",
        "comfy.model_management": "LoadedModel model_load model_offloaded_memory model_memory_required currently_used",
    },
    builds_on=[SAMPLING],
)
FORECASTS = Service(
    "forecast steps",
    {
        "comfy.samplers": "timestep_start timestep_end denoise_mask_function sampler_function extra_options "
        "predict_noise model_conds",
        "comfy.model_sampling": "calculate_denoised inverse_noise_scaling",
        "comfy.controlnet": "timestep_range extra_hooks",
        "comfy.hooks": "hook_keyframe keyframes start_t",
    },
    builds_on=[SAMPLING],
)
RESUMING = Service(
    "resuming a run",
    {
        "folder_paths": "folder_names_and_paths get_annotated_filepath",
        "server": "partial_execution_targets",
        "comfy.samplers": "sample_sigmas x_in",
    },
    builds_on=[SETTINGS, PROMPTS, SAMPLING],
)
SERVICES = [value for name, value in list(globals().items()) if isinstance(value, Service) and name[0] != "_"]


def what_is_off() -> list[str]:
    """One sentence for each thing that the host lacks, with all that is off because of it."""
    titles = defaultdict(list)
    for service in (service for service in SERVICES if service.lack):
        titles[service.lack].append(service.title)
    return [f"ROCm Ninodes does without {', '.join(off)}, because {lack}." for lack, off in titles.items()]
