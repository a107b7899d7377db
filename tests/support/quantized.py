"""ComfyUI's own models and layers, with their large weights in each quantized format."""

import json

import stand_in_gguf
import torch
from comfy_host import comfy, management
from denoisers import patcher_of
from torch import nn

FORMATS = {"scaled fp8": "float8_e4m3fn", "nvfp4": "nvfp4", "mxfp8": "mxfp8", "int8": "int8_tensorwise"}
GGUF = tuple(stand_in_gguf.Type.__members__)
CASES = {"Q4_K with one LoRA": ("Q4_K", 1), "Q8_0": ("Q8_0", 0), "fp8": ("scaled fp8", 0)}
"""Those of the benchmark, each with its format and its LoRAs."""
NARROW_QWEN = {"num_layers": 1, "num_attention_heads": 2, "joint_attention_dim": 32}


def operations_for(name, dtype):
    """As ComfyUI picks them for a device without fp8 or fp4 arithmetic."""
    if name in FORMATS:
        emulated = set(FORMATS.values()) - {FORMATS["int8"]}
        return comfy.ops.mixed_precision_ops({}, dtype, disabled=emulated)
    return stand_in_gguf.GGMLOps if name in GGUF else comfy.ops.manual_cast


def linears(model):
    return {name: layer for name, layer in model.named_modules() if type(layer).__name__ == "Linear"}


def large(model):
    return {name: layer for name, layer in linears(model).items() if layer.in_features % 256 == 0}


def quantize(model, name, dtype, device=None):
    """Give every linear layer seeded weights, the large ones in a format. On a `device` they are not drawn."""
    chosen = large(model)
    for seed, (key, layer) in enumerate(linears(model).items()):
        shape = torch.Size((layer.out_features, layer.in_features))
        if name in GGUF and key in chosen:
            layer.weight = nn.Parameter(stand_in_gguf.packed(stand_in_gguf.Type[name], shape, seed, device), False)
            continue
        if device is None:
            weight = (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) / shape[1] ** 0.5).to(dtype)
        else:
            weight = torch.empty(shape, dtype=dtype, device=device)
        if name in FORMATS and key in chosen:
            layout = comfy.quant_ops.QUANT_ALGOS[FORMATS[name]]["comfy_tensor_layout"]
            stored = comfy.quant_ops.QuantizedTensor.from_float(weight, layout).state_dict("weight")
            stored["comfy_quant"] = torch.tensor(list(json.dumps({"format": FORMATS[name]}).encode())).byte()
            layer.load_state_dict(stored, strict=False)
        else:
            layer.weight = nn.Parameter(weight.to(torch.float8_e4m3fn if key in chosen else dtype), False)


def denoiser(name, family="QwenImage", settings=NARROW_QWEN, dtype=torch.bfloat16, device=None):
    """`name` is "fp8", or one of FORMATS or GGUF."""
    patcher = patcher_of(family, settings, dtype, False, device, operations_for(name, dtype))
    network = patcher.model.diffusion_model
    for seed, parameter in enumerate(network.parameters() if device is None else ()):
        parameter.requires_grad_(False).copy_(
            torch.rand(parameter.shape, generator=torch.Generator().manual_seed(seed))
        )
    quantize(network, name, dtype, device)
    kind = stand_in_gguf.Patcher if name in GGUF else comfy.model_patcher.ModelPatcher
    return kind(patcher.model, patcher.load_device, patcher.offload_device)


def lora_for(patcher, seed=0, rank=4, device=None):
    """As a file holds it, for the large layers of the blocks."""
    generator, weights = torch.Generator().manual_seed(seed), {}
    for key, layer in large(patcher.model).items():
        for part, shape in (("up", (layer.out_features, rank)), ("down", (rank, layer.in_features))):
            if "blocks" in key:
                drawn = torch.empty(shape, device=device) if device else torch.randn(shape, generator=generator) / 8
                weights[f"{key}.lora_{part}.weight"] = drawn.bfloat16()
    return weights


def with_lora(patcher, strength=1.0, **drawn):
    return comfy.sd.load_lora_for_models(patcher, None, lora_for(patcher, **drawn), strength, 0)[0]


class _Writer(comfy.text_encoders.llama.BaseLlama, comfy.text_encoders.llama.BaseGenerate, nn.Module):
    __module__ = "comfy.text_encoders"  # it stands for one of stock's

    def __init__(self, sizes, dtype, device, operations):
        super().__init__()
        self.model = comfy.text_encoders.llama.Llama2_(
            comfy.text_encoders.llama.Qwen3_4BConfig(**sizes), device=device, dtype=dtype, ops=operations
        )
        self.model.config.stop_tokens = []

    def generate(self, tokens, do_sample, max_length, **options):
        embeds = self.model.embed_tokens(torch.tensor([tokens], device=management.get_torch_device()))
        return super().generate(embeds, do_sample=False, max_length=max_length)

    def set_clip_options(self, options=None):
        pass

    reset_clip_options = set_clip_options


def text_encoder(name, dtype=torch.bfloat16, device=None, **sizes):
    """A CLIP around Qwen3 4B's layers, which takes token ids."""
    model = _Writer(sizes, dtype, device, operations_for(name, dtype))
    for seed, parameter in enumerate(model.parameters() if device is None else ()):
        parameter.requires_grad_(False).copy_(
            torch.randn(parameter.shape, generator=torch.Generator().manual_seed(seed))
        )
    quantize(model, name, dtype, device)
    clip = comfy.sd.CLIP(no_init=True)
    clip.patcher = comfy.model_patcher.ModelPatcher(model, management.get_torch_device(), device or torch.device("cpu"))
    vars(clip).update(cond_stage_model=model, tokenizer=None, layer_idx=None, tokenizer_options={})
    vars(clip).update(use_clip_schedule=False, apply_hooks_to_conds=None)
    return clip
