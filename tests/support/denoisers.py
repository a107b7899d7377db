"""Narrow models of the newer families, built by ComfyUI's own classes, with what a sampler needs for each."""

import torch
from comfy_host import latent, management, prompt, seeded

HUNYUAN = dict(in_channels=65, out_channels=32, vec_in_dim=None, context_in_dim=32, hidden_size=256, mlp_ratio=1.0)
HUNYUAN |= dict(num_heads=2, depth=1, depth_single_blocks=1, axes_dim=[16, 56, 56], theta=256, patch_size=[1, 1, 1])
HUNYUAN |= dict(qkv_bias=True, guidance_embed=False, byt5=False, meanflow=False, use_cond_type_embedding=True)
HUNYUAN |= dict(vision_in_dim=32, meanflow_sum=True)
Z_IMAGE = dict(dim=256, n_layers=1, n_refiner_layers=1, n_heads=2, n_kv_heads=2, cap_feat_dim=32, in_channels=16)
Z_IMAGE |= dict(axes_dims=[32, 48, 48], qk_norm=True, z_image_modulation=True, pad_tokens_multiple=4)
LTX = dict(num_layers=1, num_attention_heads=2, audio_num_attention_heads=2, caption_channels=16)
LTX |= dict(cross_attention_dim=256, audio_cross_attention_dim=128, connector_num_layers=0)
LTX |= dict(connector_num_attention_heads=1, connector_attention_head_dim=16)
H3 = dict(hidden_size=256, num_layers=1, token_refiner_num_layers=1, num_attention_heads=2, ffn_hidden_size=64)
H3 |= dict(text_dim=32, time_embed_hidden_size=32, time_embed_dim=32)
SDXL = dict(
    model_channels=64, channel_mult=[1], num_res_blocks=[1], transformer_depth=[1], in_channels=4, out_channels=4
)
SDXL |= dict(transformer_depth_output=[0, 0], transformer_depth_middle=-2, context_dim=32, image_size=32, legacy=False)
SDXL |= dict(use_spatial_transformer=True, num_classes="sequential", adm_in_channels=2304)
FAMILIES = {
    "MiniMaxH3": (H3, [(1, 24, 2, 4, 4), (1, 32, 2, 6)]),
    "LTXAV": (LTX, [(1, 128, 2, 3, 3), (1, 8, 5, 16)]),
    "HunyuanVideo15": (HUNYUAN, [(1, 32, 2, 3, 3)]),
    "QwenImage": (dict(num_layers=1, num_attention_heads=2, joint_attention_dim=32), [(1, 16, 1, 6, 6)]),
    "ZImage": (Z_IMAGE, [(1, 16, 6, 6)]),
}


def patcher_of(family, settings, dtype=torch.float32, drawn=True, device=None, operations=None):
    """With a `device` it is made there and stays there, and its weights are not drawn."""
    import comfy.model_patcher
    import comfy.supported_models

    kind = getattr(comfy.supported_models, family)
    config = kind({**kind.unet_config, **settings})
    config.set_inference_dtype(dtype, None)
    config.custom_operations = operations
    model = config.get_model({}, device=device)
    if drawn and device is None:
        model.diffusion_model.load_state_dict(seeded.draw(family, lambda: model.diffusion_model))
    return comfy.model_patcher.ModelPatcher(model, management.get_torch_device(), device or torch.device("cpu"))


def sampling_inputs(family, dtype=torch.float32):
    from comfy.nested_tensor import NestedTensor

    settings, shapes = (SDXL, [(1, 4, 4, 6)]) if family == "SDXL" else FAMILIES[family]
    parts = [latent(*shape)["samples"] for shape in shapes]
    conds = {"positive": prompt(32), "negative": prompt(32, seed=2), "steps": 2, "cfg": 2.0}
    samples = NestedTensor(parts) if len(parts) > 1 else parts[0]
    return {"model": patcher_of(family, settings, dtype), **conds, "latent_image": {"samples": samples}}


def flat(result):
    return torch.cat([each.flatten() for each in getattr(result["samples"], "tensors", [result["samples"]])])


def half_flux(gain=1.0):
    import comfy.sd

    weights = seeded.flux(dtype=torch.float32)
    weights["time_in.in_layer.weight"] *= gain
    weights["time_in.out_layer.weight"] /= gain**0.5
    model = comfy.sd.load_diffusion_model_state_dict(weights, {"dtype": torch.float16})
    model.set_model_compute_dtype(torch.float16)
    return model
