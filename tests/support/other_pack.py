"""Nodes of another pack, for a real server: a metadata saver, a step cache, and quick prompts."""

import torch


class Saver:
    """Finds the model and the VAE by stock's ids, as the popular metadata savers do."""

    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "save", True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"images": ("IMAGE",)}, "hidden": {"prompt": "PROMPT"}}

    def save(self, images, prompt):
        fields = {"UNETLoader": "unet_name", "VAELoader": "vae_name", "KSampler": "sampler_name"}
        found = [each["inputs"][fields[each["class_type"]]] for each in prompt.values() if each["class_type"] in fields]
        return {"ui": {"found": found}}


class Cache:
    RETURN_TYPES, FUNCTION = ("MODEL",), "patch"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",)}}

    def patch(self, model):
        return (model.clone(),)


class Prompt:
    RETURN_TYPES, FUNCTION = ("CONDITIONING",), "encode"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"text": ("STRING", {})}}

    def encode(self, text):
        return ([[torch.randn(1, 8, 4096, generator=torch.Generator().manual_seed(len(text))), {}]],)


class EmptyLoader:
    """As a checkpoint that holds no VAE."""

    RETURN_TYPES, FUNCTION = ("VAE",), "load"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {}}

    def load(self):
        return (None,)


NODE_CLASS_MAPPINGS = {"TheirEmptyLoader": EmptyLoader, "TheirSaver": Saver, "TheirCache": Cache, "TheirPrompt": Prompt}
