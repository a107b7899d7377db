import gc
import os
import shutil

import psutil
import pytest
import torch
from comfy_host import (
    BASE,
    IS_OLDEST,
    NinodesError,
    arguments,
    call,
    error_between,
    latent,
    management,
    nodes,
    pack,
    prompt,
    seeded,
)
from places import MODELS
from safetensors.torch import load_file, save_file

OURS = "read in one copy"
FLUX, CLIP = "seeded_flux.safetensors", "seeded_clip_l.safetensors"
LOADERS = {
    "checkpoints": ("CheckpointLoaderSimple", "ckpt_name"),
    "diffusion_models": ("UNETLoader", "unet_name"),
    "text_encoders": ("CLIPLoader", "clip_name"),
    "vae": ("VAELoader", "vae_name"),
}


def put(folder, content, name="file.safetensors"):
    path = BASE / "models" / folder / name
    path.unlink(missing_ok=True)
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        (torch.save if name.endswith(".ckpt") else save_file)(content, path)
    return name


def load(folder, name, prefix="Ninodes", **inputs):
    return call(prefix + LOADERS[folder][0], **{LOADERS[folder][1]: name}, **inputs)


def assert_same_weights(ours, stock):
    ours, stock = (getattr(each, "patcher", each).model.state_dict() for each in (ours, stock))
    assert list(ours) == list(stock)
    for name in ours:
        assert (type(ours[name]), ours[name].dtype, ours[name].shape) == (
            type(stock[name]),
            stock[name].dtype,
            stock[name].shape,
        )
        if "text_projection" not in name and "logit_scale" not in name:  # not in the file, so never written
            assert torch.equal(*(each[name].reshape(-1).view(torch.uint8) for each in (ours, stock))), name


def sample(model):
    return call(
        "KSampler", model=model, positive=prompt(), negative=prompt(seed=2), latent_image=latent(1, 16, 4, 4), steps=1
    )


def scaled_fp8(weights, prefix=""):
    result = {f"{prefix}scaled_fp8": torch.zeros(0, dtype=torch.float8_e4m3fn)}
    for name, weight in weights.items():
        result[name] = weight
        if weight.ndim == 2 and "blocks" in name:
            result[name] = (weight * 16).to(torch.float8_e4m3fn)
            result[name.replace(".weight", ".scale_weight")] = torch.tensor(1 / 16)
    return result


@pytest.mark.parametrize("stored", ["float32", "float16", "bfloat16", "float8_e4m3fn", "scaled"])
@pytest.mark.parametrize("weight_dtype", ["default", "fp8_e5m2"])
def test_a_diffusion_model_equals_stocks_bit_for_bit(stored, weight_dtype, said):
    name = put(
        "diffusion_models",
        scaled_fp8(seeded.flux()) if stored == "scaled" else seeded.flux(dtype=getattr(torch, stored)),
    )
    ours, stock = (load("diffusion_models", name, prefix, weight_dtype=weight_dtype) for prefix in ("Ninodes", ""))
    assert_same_weights(ours, stock)
    assert error_between(sample(ours), sample(stock)) == 0
    assert OURS in said()


def test_an_all_in_one_file_equals_stocks_and_nothing_outlives_the_load(sd15, said, monkeypatch):
    lazy, whole = pack("rocm_ninodes.loading.lazy").LazyTensor, []
    monkeypatch.setattr(lazy, "whole", lambda self, real=lazy.whole: whole.append(self.entry) or real(self))
    ours = load("checkpoints", "seeded_sd15.safetensors")
    assert not whole
    assert not [each for each in gc.get_objects() if type(each) is lazy]
    assert not [file for file in psutil.Process().open_files() if "safetensors" in file.path]
    for part, stock in zip(ours, sd15, strict=True):
        assert_same_weights(part, stock)
    assert error_between(*(call("CLIPTextEncode", clip=each[1], text="a cat")[0][0] for each in (ours, sd15))) == 0
    call("VAEDecode", samples=latent(1, 4, 1, 1), vae=ours[2])
    assert "exact KL decode" in said()
    for part in ours[: 2 if IS_OLDEST else 3]:
        reload, inputs, *index = getattr(part, "patcher", part).cached_patcher_init
        fresh = reload(*inputs, disable_dynamic=True)
        assert_same_weights(fresh[index[0]] if index else fresh, part)


def test_a_scaled_fp8_checkpoint_keeps_its_vae():
    prefix, vae = "model.diffusion_model.", load_file(MODELS / "vae" / "seeded_wan_vae_tiny.safetensors")
    name = put(
        "checkpoints",
        {**scaled_fp8(seeded.flux(prefix=prefix), prefix), **{f"vae.{key}": each for key, each in vae.items()}},
    )
    ours, stock = load("checkpoints", name), load("checkpoints", name, "")
    assert_same_weights(ours[0], stock[0])
    assert_same_weights(ours[2], stock[2])


def test_text_encoders_equal_stocks(monkeypatch, said):
    assert_same_weights(load("text_encoders", CLIP), load("text_encoders", CLIP, ""))
    monkeypatch.setattr(management, "text_encoder_device", lambda: torch.device("cpu", 0))
    pair = {"clip_name1": CLIP, "clip_name2": CLIP, "type": "sd3"}
    ours, stock = call("NinodesDualCLIPLoader", **pair, device="cpu"), call("DualCLIPLoader", **pair)
    assert_same_weights(ours, stock)
    assert (ours.patcher.load_device, stock.patcher.load_device) == (torch.device("cpu"), torch.device("cpu", 0))
    assert said().count(OURS) == 3


def test_the_policy_loads_an_exact_vae_in_fp32_straight_from_the_file(monkeypatch):
    from comfy.taesd.taehv import TAEHV

    monkeypatch.setattr(arguments, "bf16_vae", True)
    name, other = "seeded_wan_vae_tiny.safetensors", put("vae", seeded.draw("tiny", lambda: TAEHV(latent_channels=16)))
    assert load("vae", name).vae_dtype == torch.bfloat16
    monkeypatch.setenv("ROCM_NINODES_PROFILE", "gfx1151")
    loaded = load("vae", name).get_sd()
    assert all(torch.equal(loaded[key], weight.float()) for key, weight in load_file(MODELS / "vae" / name).items())
    assert load("vae", other).vae_dtype == torch.bfloat16
    assert load("vae", name, precision="fp16").vae_dtype == torch.float16
    model, _, vae = load("checkpoints", FLUX, precision="bf16")
    assert (model.model_dtype(), vae.vae_dtype) == (torch.bfloat16, torch.bfloat16)
    assert load("vae", "pixel_space").decode(torch.zeros(1, 3, 2, 2)).shape == (1, 2, 2, 3)


def test_loras_cloning_saving_and_unloading_work_as_after_stock(tmp_path):
    import comfy.sd

    key = "diffusion_model.double_blocks.0.img_attn.proj"
    lora = put(
        "loras",
        {f"{key}.lora_up.weight": latent(128, 2)["samples"], f"{key}.lora_down.weight": latent(2, 128)["samples"]},
    )
    results = []
    for prefix in ("Ninodes", ""):
        model = load("diffusion_models", FLUX, prefix)
        patched = call("LoraLoaderModelOnly", model=model.clone(), lora_name=lora)
        results.append([sample(patched)])
        comfy.sd.save_checkpoint(str(tmp_path / f"{prefix}saved"), patched)
        management.unload_all_models()
        results[-1].append(sample(model))
    assert [error_between(*pair) for pair in zip(*results, strict=True)] == [0, 0]
    assert error_between(*results[0]) > 1e-3
    assert (tmp_path / "Ninodessaved").read_bytes() == (tmp_path / "saved").read_bytes()


def test_ckpt_files_and_dynamic_vram_go_to_stocks_reader(flux, said, monkeypatch):

    name = put("diffusion_models", seeded.flux(), "file.ckpt")
    assert_same_weights(load("diffusion_models", name), flux)
    assert "by stock's reader, because it is not a safetensors file" in said()
    put("diffusion_models", (BASE / "models" / "diffusion_models" / name).read_bytes()[:-99], name)
    with pytest.raises(NinodesError, match="cut short"):
        load("diffusion_models", name)

    monkeypatch.setattr(pack("nodes.loading.files"), "is_paging", lambda: True)  # for real, that needs a GPU
    assert_same_weights(load("diffusion_models", FLUX), flux)
    assert "because DynamicVRAM" in said()


@pytest.mark.parametrize("folder", LOADERS)
def test_every_loader_explains_a_bad_file(folder):
    whole = (MODELS / "diffusion_models" / FLUX).read_bytes()
    lora = {"diffusion_model.double_blocks.0.img_attn.qkv.lora_up.weight": torch.ones(2, 2)}
    wrong = (
        (whole, "is a diffusion model")
        if folder in ("vae", "text_encoders")
        else (seeded.wan_vae(8), "is a VAE.*Load VAE")
    )
    for content, words in ((whole[:-4], "cut short"), (b"<html>", "HTML"), (lora, "is a LoRA.*Load LoRA"), wrong):
        with pytest.raises(NinodesError, match=f"^file.safetensors .*{words}"):
            load(folder, put(folder, content))


def test_an_unknown_or_inconsistent_model_is_named():
    broken = {**seeded.flux(), "double_blocks.0.img_attn.proj.weight": torch.ones(99, 99)}
    for content, words in (({"x": torch.ones(2)}, "recognises"), (broken, "size mismatch")):
        for folder in ("checkpoints", "diffusion_models"):
            with pytest.raises(NinodesError, match=f"^file.safetensors .*{words}"):
                load(folder, put(folder, content))


def test_missing_weights_are_named():
    weights = {
        name: each
        for name, each in seeded.flux(prefix="model.diffusion_model.").items()
        if "final_layer.linear" not in name
    }
    for folder in ("checkpoints", "diffusion_models"):
        with pytest.raises(NinodesError, match=r"final_layer\.linear\.weight"):
            load(folder, put(folder, weights))
    with pytest.raises(NinodesError, match=r"lacks the weights decoder\.middle\.1\.proj\.bias"):
        load(
            "vae",
            put(
                "vae", {name: each for name, each in seeded.wan_vae(8).items() if name != "decoder.middle.1.proj.bias"}
            ),
        )


def test_oddities_only_warn(flux, said, monkeypatch):
    name = put("checkpoints", (MODELS / "diffusion_models" / FLUX).read_bytes() + b"junk")
    monkeypatch.setenv("ROCM_NINODES_MEMORY_GB", "0.001")
    model, _, vae = load("checkpoints", name)
    assert_same_weights(model, flux)
    text = said()
    assert "4 stray bytes" in text
    assert "takes 3.6 MB, and the memory budget is 1.0 MB" in text
    with pytest.raises(NinodesError, match="Load VAE"):
        call("NinodesVAEDecode", samples=latent(1, 16, 2, 2), vae=vae)
    load(
        "diffusion_models",
        put("diffusion_models", {key: each for key, each in seeded.flux().items() if key != "txt_in.bias"}),
    )
    assert "lacks txt_in.bias" in said()


@pytest.mark.parametrize("folder", LOADERS)
def test_a_replaced_file_has_another_fingerprint(folder):
    node, path = (
        nodes.NODE_CLASS_MAPPINGS["Ninodes" + LOADERS[folder][0]],
        BASE / "models" / folder / put(folder, b"old"),
    )
    states = [node.fingerprint_inputs(**{LOADERS[folder][1]: path.name}) for _ in range(2)]
    path.with_suffix(".new").write_bytes(b"new")
    shutil.copystat(path, path.with_suffix(".new"))
    os.replace(path.with_suffix(".new"), path)
    assert states[0] == states[1] != node.fingerprint_inputs(**{LOADERS[folder][1]: path.name})


def test_cancel_stops_a_load_and_closes_the_file(cancel_at_progress):
    with pytest.raises(management.InterruptProcessingException):
        load("checkpoints", FLUX)
    assert len(cancel_at_progress) == 2
    assert not [file for file in psutil.Process().open_files() if "safetensors" in file.path]


@pytest.mark.parametrize(("look", "words"), [("untyped_storage", OURS), ("data_ptr", "read with a second copy of")])
def test_a_host_that_looks_at_every_tensor_gets_one_copy_or_a_true_log_line(flux, said, monkeypatch, look, words):
    import comfy.sd

    def build(tensors, *others, own=comfy.sd.load_diffusion_model_state_dict, **options):
        for each in tensors.values():
            getattr(each, look)()
        return own(tensors, *others, **options)

    monkeypatch.setattr(comfy.sd, "load_diffusion_model_state_dict", build)
    monkeypatch.setattr(pack("nodes.host.bypassed"), "replaced", lambda paths: None)  # it stands for the host's own
    assert_same_weights(load("diffusion_models", FLUX), flux)
    assert words in said()
    assert not torch.nn.modules.module._global_module_registration_hooks
