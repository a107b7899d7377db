"""Our loaders refuse nothing that stock loads whole. The files are names and shapes, on the meta device."""

import contextlib
import functools
import inspect
import json
import logging
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from comfy_host import IS_OLDEST, call, management, pack, seeded
from denoisers import HUNYUAN, Z_IMAGE

from rocm_ninodes.loading.identity import model_kind

META = torch.device("meta")
FLUX = dict(hidden_size=3072, num_heads=24, depth=1, depth_single_blocks=1, in_channels=16, out_channels=16)
FLUX |= dict(patch_size=2, context_in_dim=4096, vec_in_dim=768, axes_dim=[16, 56, 56], mlp_ratio=4.0, theta=10000)
FLUX |= dict(qkv_bias=True, txt_ids_dims=[], guidance_embed=False)
FLUX_2 = {
    **FLUX,
    "global_modulation": True,
    "mlp_silu_act": True,
    "qkv_bias": False,
    "ops_bias": False,
    "mlp_ratio": 3.0,
}
FLUX_2 |= dict(in_channels=128, out_channels=128, patch_size=1, axes_dim=[32] * 4, vec_in_dim=None)
UNET = dict(image_size=32, in_channels=4, out_channels=4, use_spatial_transformer=True, legacy=False)
UNET |= dict(channel_mult=[1, 2, 4], num_res_blocks=[2] * 3, transformer_depth=[0, 0, 1, 1, 1, 1])
UNET |= dict(transformer_depth_output=[1] * 9, transformer_depth_middle=1)
SDXL = {**UNET, "num_classes": "sequential", "transformer_depth_middle": 10}
SDXL["transformer_depth_output"] = [0, 0, 0, 2, 2, 2, 10, 10, 10]
SD3 = dict(input_size=None, patch_size=2, in_channels=16, depth=2, adm_in_channels=2048, num_patches=64)
SD3 |= dict(pos_embed_max_size=8, context_embedder_config={"target": "torch.nn.Linear", "params": {}})
SD3["context_embedder_config"]["params"] = {"in_features": 4096, "out_features": 128}
WIDE_Z = {**Z_IMAGE, "dim": 3840, "n_heads": 30, "n_kv_heads": 30, "n_refiner_layers": 2, "ffn_dim_multiplier": 8 / 3}
SHALLOW = dict.fromkeys(("num_layers", "n_layers", "depth", "num_blocks"), 2)
SETTINGS = [SHALLOW, {}, FLUX, HUNYUAN, UNET]
"""A family's class leaves most sizes to the file. The first of these that builds it stands in."""
NAMES = ("image_model", "audio_model")
OWN_SETTINGS = {
    "HunyuanVideo15": {**HUNYUAN, "vision_in_dim": 1152},
    "Flux2": FLUX_2,
    "SDXL": SDXL,
    "ZImage": WIDE_Z,
    "SD3": SD3,
    "Flux": FLUX,
    "AuraFlow": {"n_double_layers": 1, "n_layers": 2},
}


@pytest.fixture
def loading(monkeypatch, caplog):
    """Runs a loader of ours on state dicts. Returns what stock's code has found missing in them, and our warnings."""
    import comfy.sd

    files = pack("nodes.loading.files")
    for name in ("unet_offload_device", "text_encoder_offload_device", "text_encoder_device"):
        monkeypatch.setattr(management, name, lambda: META)
    monkeypatch.setattr(management, "unet_inital_load_device", lambda *a: META)
    monkeypatch.setattr(management, "load_models_gpu", lambda *a, **k: None)

    monkeypatch.setattr("comfy.model_base.model_sampling", lambda *a: torch.nn.Module())  # slow there, and weightless

    def without_tokenizer(clip, target=None, *a, build=comfy.sd.CLIP.__init__, **k):
        target.tokenizer = lambda **options: SimpleNamespace()
        build(clip, target, *a, **k)

    monkeypatch.setattr(comfy.sd.CLIP, "__init__", without_tokenizer)

    def load(node, *dicts, **inputs):
        opened = [files.ModelFile("file", "file", model_kind(each), dict(each), None) for each in dicts]
        monkeypatch.setattr(pack("nodes.loading.building"), "model_files", lambda *a: contextlib.nullcontext(opened))
        with META:
            call(node, **inputs)
        return pack("nodes.run.running").RECENT[-1].warnings

    def stock_loads_whole(work):
        caplog.clear()
        try:
            with META, caplog.at_level(logging.WARNING):
                return work() is not None and "missing" not in caplog.text.lower()
        except Exception:
            return False

    return load, stock_loads_whole


class Marked(dict):
    """A state dict that has some keys, and a plausible shape for any that is asked for."""

    def __missing__(self, key):
        return torch.empty(3072, 64, device=META)


@functools.cache
def detected():
    """The sizes that the host's own detection fills in, for each group of keys that it looks for."""
    import comfy.model_detection

    found = []
    for line in inspect.getsource(comfy.model_detection.detect_unet_config).splitlines():
        with contextlib.suppress(Exception):
            if line.startswith("    if ") and (keys := re.findall(r"\{\}([\w.]+)", line)):
                found.append(comfy.model_detection.detect_unet_config(Marked({key: Marked()[key] for key in keys}), ""))
    return list(filter(None, found))


def built(kind):
    own = [{**each, **dict.fromkeys(each.keys() & SHALLOW, 2)} for each in detected()]
    own = [each for each in own if any(each.get(key, 0) == kind.unet_config.get(key) for key in NAMES)]
    for settings in [OWN_SETTINGS[kind.__name__]] if kind.__name__ in OWN_SETTINGS else [*own, *SETTINGS]:
        with contextlib.suppress(Exception), META:
            config = kind({**settings, **kind.unet_config})
            config.set_inference_dtype(torch.float32, None)
            return config, config.get_model({}, device=META).diffusion_model.state_dict()
    return None, None


def in_diffusers_naming(name, config, weights):
    import comfy.utils

    maps = {"ZImage": "z_image", "Flux": "flux", "SD3": "mmdit", "AuraFlow": "auraflow", "PixArtSigma": "pixart"}
    if name not in maps:
        return None
    renamed, used = {}, set()
    for theirs, ours in getattr(comfy.utils, f"{maps[name]}_to_diffusers")(config.unet_config).items():
        key, piece, *_ = (ours, None) if isinstance(ours, str) else ours
        if key in weights:
            renamed[theirs] = weights[key].narrow(*piece) if piece else weights[key]
            used.add(key)
    return {**{key: each for key, each in weights.items() if key not in used}, **renamed}


@pytest.mark.no_cover
@pytest.mark.no_cover
def test_every_denoiser_in_each_naming(loading):
    import comfy.sd
    import comfy.supported_models

    load, whole = loading
    loaded, seen = set(), set()
    for kind in comfy.supported_models.models:
        config, weights = built(kind)
        if not weights or (layout := tuple((key, each.shape) for key, each in weights.items())) in seen:
            continue
        seen.add(layout)
        namings = {
            "bare": weights,
            "prefixed": {f"model.diffusion_model.{key}": each for key, each in weights.items()},
            "diffusers": in_diffusers_naming(kind.__name__, config, weights),
        }
        for naming, tensors in namings.items():
            if tensors and whole(lambda tensors=tensors: comfy.sd.load_diffusion_model_state_dict(dict(tensors))):
                assert load("NinodesUNETLoader", tensors, unet_name="file") == [], (kind, naming)
                loaded.add((kind.__name__, naming))
    print(
        len({name for name, _ in loaded}), "families of", len(comfy.supported_models.models), len(seen), sorted(loaded)
    )
    assert {("ZImage", "diffusers"), ("Flux", "diffusers"), ("LTXAV", "prefixed")} <= loaded
    assert len({name for name, _ in loaded}) >= (20 if IS_OLDEST else 30)


def text_encoders():
    import comfy.clip_model
    import comfy.text_encoders.llama
    import comfy.text_encoders.t5

    place, folder = seeded._placement(), Path(comfy.clip_model.__file__).parent
    for path in sorted([*folder.glob("*config*.json"), *folder.glob("text_encoders/*.json")]):
        config = json.loads(path.read_bytes())
        kind = comfy.text_encoders.t5.T5 if "d_model" in config else comfy.clip_model.CLIPTextModel
        if "d_model" in config or "max_position_embeddings" in config:
            yield path.stem, lambda kind=kind, config=config: kind(config, **place)
    for name, kind in inspect.getmembers(comfy.text_encoders.llama, inspect.isclass):
        if issubclass(kind, comfy.text_encoders.llama.BaseLlama) and issubclass(kind, torch.nn.Module):
            yield name, lambda kind=kind: kind({}, **place)


@pytest.mark.no_cover
def test_every_text_encoder_and_gemma_with_ltxs_connector(loading):
    import comfy.sd

    (load, whole), loaded = loading, {}
    for name, build in text_encoders():
        with contextlib.suppress(KeyError), META:
            weights = build().state_dict()
            if whole(lambda weights=weights: comfy.sd.load_text_encoder_state_dicts([dict(weights)])):
                assert load("NinodesCLIPLoader", weights, clip_name="file", type="stable_diffusion") == [], name
                loaded[name] = weights
    print(len(loaded), sorted(loaded))
    assert len(loaded) >= 15
    connector = {"model.diffusion_model.video_embeddings_connector.learnable_registers": torch.empty(128, 3840)}
    connector["text_embedding_projection.aggregate_embed.weight"] = torch.empty(3840, 3840 * 49, device=META)
    assert model_kind(connector) == "a diffusion model"
    names = {"clip_name1": "file", "clip_name2": "file", "type": "ltxv"}
    assert load("NinodesDualCLIPLoader", loaded["Gemma3_12B"], connector, **names) == []
