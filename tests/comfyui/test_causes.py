"""A sampler that fails names its cause, and a loader names the file that it cannot use."""

import argparse
import io
import json
import zipfile

import pytest
import torch
from comfy_host import BASE, IS_OLDEST, NinodesError, call, error_between, latent, newer_video_vae, pack, prompt, seeded
from denoisers import FAMILIES, sampling_inputs
from safetensors.torch import save_file

LOADERS = {
    "checkpoints": ("NinodesCheckpointLoaderSimple", "ckpt_name"),
    "diffusion_models": ("NinodesUNETLoader", "unet_name"),
    "text_encoders": ("NinodesCLIPLoader", "clip_name"),
    "vae": ("NinodesVAELoader", "vae_name"),
}
NAN = [[torch.full((1, 4, 4096), torch.nan), prompt()[0][1]]]


def sample(model, **others):
    inputs = {"positive": prompt(), "negative": prompt(seed=2), "latent_image": latent(1, 16, 4, 4), "steps": 2}
    return call("NinodesKSampler", model=model, **inputs | others)


def sample_on(model, sigmas, sampler_name="euler"):
    parts = {"noise": call("RandomNoise"), "sampler": call("KSamplerSelect", sampler_name=sampler_name)}
    guider = call("BasicGuider", model=model, conditioning=prompt())
    start = latent(1, 16, 4, 4)
    return call("NinodesSamplerCustomAdvanced", guider=guider, sigmas=torch.tensor(sigmas), latent_image=start, **parts)


def test_a_prompt_from_the_wrong_text_encoder_is_named_with_both_widths(flux, wan, sd15):
    for model, shape, found, expected in (
        (flux, (1, 16, 4, 4), "2048 .*SDXL", "4096 .*T5"),
        (wan, (1, 16, 2, 4, 4), "768 .*CLIP-L", "4096 .*umt5"),
        (sd15[0], (1, 4, 4, 4), "4096 .*T5", "768 .*SD1.5"),
    ):
        wrong, right = (prompt(int(each.split()[0])) for each in (found, expected))
        for name in ("positive", "negative"):
            conds = {"positive": right, "negative": right, name: wrong}
            with pytest.raises(NinodesError, match=f"^The {name} prompt .* wrong text encoder.*{found}.*{expected}"):
                sample(model, latent_image=latent(*shape), **conds)


@pytest.mark.parametrize("family", [each for each in FAMILIES if not (IS_OLDEST and each == "MiniMaxH3")])
def test_so_it_is_for_the_newer_models(family):
    with pytest.raises(NinodesError, match="wrong text encoder.*width 768.*width 32"):
        call("NinodesKSampler", **sampling_inputs(family) | {"positive": prompt(768), "negative": prompt(768)})


def test_a_controlnet_of_another_family_is_not_taken_for_a_text_encoder(flux):
    from comfy.controlnet import ControlBase

    class Control(ControlBase):
        def get_control(self, x, sigma, cond, *others):
            return torch.nn.Linear(768, 8)(cond["c_crossattn"])

    with pytest.raises(NinodesError, match="ControlNet expects prompts of width 768.*4096"):
        sample(flux, positive=[[prompt()[0][0], {**prompt()[0][1], "control": Control()}]])


def test_an_error_of_unknown_cause_stays_as_it_is(flux):
    broken = flux.clone()
    broken.set_model_sampler_post_cfg_function(lambda given: given["absent"])
    with pytest.raises(KeyError, match="absent"):
        sample(broken)


def test_nan_is_blamed_on_the_input_that_has_it_and_is_not_redone(flux, said):
    (model := flux.clone()).set_model_compute_dtype(torch.bfloat16)
    reference = [[prompt()[0][0], {**prompt()[0][1], "reference_latents": [torch.full((1, 16, 4, 4), torch.nan)]}]]
    masked = {**latent(1, 16, 4, 4), "noise_mask": torch.full((1, 1, 4, 4), torch.nan)}
    for work, words in (
        (lambda: sample(model, negative=NAN), "negative prompt holds NaN.*text encoder"),
        (lambda: sample(model, positive=reference), "positive conditioning holds NaN .* reference_latents"),
        (lambda: sample(model, latent_image=masked), "mask holds NaN"),
        (lambda: sample_on(model, [1.0, torch.nan, 0.0]), "sigmas hold NaN"),
        (lambda: sample_on(model, [1.0, 0.0, 0.0]), "Sigma 2 of 3 is 0"),
    ):
        with pytest.raises(NinodesError, match=words) as raised:
            work()
        assert "damaged" not in str(raised.value)
    assert "redone" not in said()


def test_odd_inputs_run_where_stock_runs_them_and_are_named_where_it_fails(flux):
    assert sample(flux, negative=NAN, cfg=1.0)["samples"].isfinite().all()
    repeated = [1.0, 0.5, 0.5, 0.2, 0.0]
    assert sample_on(flux, repeated)[0]["samples"].isfinite().all()
    with pytest.raises(NinodesError, match="At step 2 the sigmas go from 0.5 to 0.5"):
        sample_on(flux, repeated, "dpmpp_2m")


def test_the_model_is_blamed_when_all_else_is_sound():
    import comfy.sd

    weights = seeded.flux()
    weights["img_in.bias"][0] = torch.nan
    with pytest.raises(NinodesError, match="sigmas are sound. Likely causes: a damaged model file"):
        sample(comfy.sd.load_diffusion_model_state_dict(weights))


def load(folder, content, name="file.safetensors", metadata=None):
    path = BASE / "models" / folder / name
    path.unlink(missing_ok=True)
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        save_file({key: each.contiguous() for key, each in content.items()}, path, metadata)
    node, field = LOADERS[folder]
    return call(node, **{field: name})


def quantized(weights, stored):
    """`stored` gives the tensors that take the place of a linear layer's weight, by the ends of their names."""
    result = {}
    for key, weight in weights.items():
        parts = stored(weight) if weight.ndim == 2 and key.endswith(".weight") else {}
        result |= {key.removesuffix("weight") + end: each for end, each in parts.items()} or {key: weight}
    return result


def octets(*shape):
    return torch.ones(shape, dtype=torch.uint8)


def spread(weight, dtype):
    return (weight.float() * (448 if dtype == FP8 else 127) / weight.float().abs().max()).to(dtype)


FP8 = torch.float8_e4m3fn
QUANTIZATIONS = {
    "NF4.*ComfyUI_bitsandbytes_NF4": lambda w: {
        "weight": octets(w.numel() // 2, 1),
        "weight.absmax": torch.ones(2),
        "weight.quant_state.bitsandbytes__nf4": octets(9),
    },
    "SVDQuant.*NVIDIA": lambda w: {"qweight": octets(len(w), 4), "wscales": torch.ones(2)},
    "GPTQ or AWQ": lambda w: {"qweight": octets(len(w), 4), "qzeros": octets(2)},
    "quanto": lambda w: {"weight._data": octets(*w.shape), "weight._scale": torch.ones(2)},
    "FP4": lambda w: {"weight": octets(w.numel() // 2, 1), "weight.quant_state.bitsandbytes__fp4": octets(9)},
    "bitsandbytes int8": lambda w: {"weight": spread(w, torch.int8), "SCB": torch.ones(len(w))},
    "torchao": lambda w: {"_weight_qdata": spread(w, torch.int8), "_weight_scale": torch.ones(len(w))},
    "HQQ": lambda w: {"W_q": octets(len(w), 4), "scale": torch.ones(2), "zero": torch.ones(2)},
    "compressed-tensors": lambda w: {"weight_packed": octets(len(w), 4), "weight_scale": torch.ones(2)},
    "block-wise fp8": lambda w: {"weight": spread(w, FP8), "weight_scale_inv": torch.ones(1, 1)},
    "DFloat11": lambda w: {"encoded_exponent": octets(99), "sign_mantissa": octets(w.numel())},
    "SDNQ": lambda w: {"weight": spread(w.abs(), torch.uint8), "scale": torch.ones(2), "zero_point": torch.ones(2)},
    "MLX": lambda w: {"weight": octets(len(w), 8).view(torch.uint32), "scales": octets(2), "biases": octets(2)},
    "'int3_new'.*Update ComfyUI": lambda w: {
        "weight": octets(*w.shape),
        "comfy_quant": torch.tensor(list(json.dumps({"format": "int3_new"}).encode()), dtype=torch.uint8),
    },
}


@pytest.mark.parametrize("words", QUANTIZATIONS)
@pytest.mark.parametrize("folder", ["checkpoints", "diffusion_models"])
def test_a_quantization_that_comfyui_does_not_read_is_named(folder, words):
    with pytest.raises(NinodesError, match=f"^file.safetensors is quantized .*{words}.*fp8 or bf16"):
        load(folder, quantized(seeded.flux(prefix="model.diffusion_model."), QUANTIZATIONS[words]))


@pytest.mark.parametrize(
    "stored",
    [
        lambda w: {"weight": spread(w, FP8), "weight_scale": torch.ones(len(w), 1) / 448},
        lambda w: {"weight": spread(w, FP8), "scale_weight": torch.tensor(1 / 448)},
        lambda w: {"weight": spread(w, torch.int8), "their_own_name": torch.tensor(1 / 127)},
    ],
    ids=["fp8 by row", "fp8 without its marker", "int8"],
)
@pytest.mark.parametrize("folder", ["checkpoints", "diffusion_models", "text_encoders"])
def test_one_whose_scales_comfyui_would_ignore_is_refused(folder, stored):
    weights = narrow_t5() if folder == "text_encoders" else seeded.flux(prefix="model.diffusion_model.")
    with pytest.raises(NinodesError, match="^file.safetensors is quantized .* ignore the scales.*noise"):
        load(folder, quantized(weights, stored))


def narrow_t5():
    """One layer, which is enough for ComfyUI to build T5-base."""
    return {"encoder.block.0.layer.0.SelfAttention.k.weight": latent(768, 768)["samples"]}


def test_so_is_a_vae_in_comfyuis_own_int8_on_a_version_that_reads_that_only_for_other_models():
    weights, layer = seeded.wan_vae(8), "decoder.middle.1.proj."
    marker = torch.tensor(list(b'{"format": "int8_tensorwise"}'), dtype=torch.uint8)
    stored = {"weight": spread(weights[f"{layer}weight"], torch.int8), "weight_scale": torch.tensor(0.01)}
    weights |= {layer + end: each for end, each in {**stored, "comfy_quant": marker}.items()}
    with pytest.raises(NinodesError, match="^file.safetensors is quantized .*[Uu]pdate ComfyUI"):
        load("vae", weights)


@pytest.mark.parametrize("left_over", ["scale_weight", "weight_scale_inv"])
def test_scales_that_a_merge_has_left_beside_true_weights_do_no_harm(left_over):
    plain = quantized(seeded.flux(), lambda w: {"weight": w.to(FP8)})
    merged = quantized(seeded.flux(), lambda w: {"weight": w.to(FP8), left_over: torch.tensor([0.01])})
    assert error_between(*(sample(load("diffusion_models", each)) for each in (plain, merged))) == 0


@pytest.mark.parametrize("folder", ["diffusion_models", "text_encoders"])
def test_scales_that_comfyui_reads_are_left_to_it(folder):
    if IS_OLDEST and folder == "text_encoders":
        pytest.skip("this ComfyUI builds a quantized encoder only from all of its weights")
    t5_xxl = {"encoder.block.23.layer.1.DenseReluDense.wi_1.weight": torch.ones(10240, 4096)}
    weights = t5_xxl if folder == "text_encoders" else seeded.flux()
    weights = quantized(weights, lambda w: {"weight": spread(w, FP8), "scale_weight": w.float().abs().max() / 448})
    built = load(folder, {**weights, "scaled_fp8": torch.zeros(0, dtype=FP8)})
    assert any(type(each).__name__ == "QuantizedTensor" for each in getattr(built, "patcher", built).model.parameters())


@pytest.mark.parametrize(
    ("folder", "names", "words"),
    [
        ("text_encoders", ["token_embedding.weight", "blocks.0.ffn.gate.0.weight"], "original naming.*umt5_xxl_fp8"),
        ("diffusion_models", ["condition_embedder.time_proj.weight", "blocks.0.attn1.to_q.weight"], "diffusers"),
        ("vae", ["decoder.conv_out.weight", "decoder.mid_block.resnets.0.norm1.gamma"], "diffusers"),
        ("checkpoints", ["vision_model.post_layernorm.weight"], "CLIP vision model.*Load CLIP Vision"),
        ("diffusion_models", ["body.0.rdb1.conv1.weight"], "an upscale model.*Load Upscale Model"),
        ("vae", ["initial_conv.weight", "res_blocks.0.conv1.weight"], "Load Latent Upscale Model"),
        ("checkpoints", ["clip_l", "clip_g"], "an embedding.*prompt"),
    ],
)
def test_another_naming_or_kind_is_called_what_it_is(folder, names, words):
    with pytest.raises(NinodesError, match=f"^file.safetensors is .*{words}"):
        load(folder, {name: torch.ones(2, 2) for name in names})


def test_a_shard_is_named_unless_it_is_whole():
    weights = seeded.flux()
    for kept in ("double_blocks", "_in."):
        with pytest.raises(NinodesError, match="is only part 2 of 3 of a model"):
            load("diffusion_models", {k: v for k, v in weights.items() if kept in k}, "m-00002-of-00003.safetensors")
    assert sample(load("diffusion_models", weights, "m-00002-of-00003.safetensors"))["samples"].isfinite().all()


def saved(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return file.getvalue()


def zipped(**files):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return file.getvalue()


@pytest.mark.parametrize("folder", LOADERS)
def test_a_bad_ckpt_is_named_with_its_cause(folder):
    weights = {"a": torch.ones(999), "b": torch.ones(2)}
    whole, old = saved(weights), saved(weights, _use_new_zipfile_serialization=False)
    for content, words in (
        (whole[:70] + b"\xff" * 40 + whole[110:], "is damaged"),
        (whole[:200] + whole[900:], "is damaged|is cut short"),
        (old[:-2000], "is damaged or cut short"),
        (bytes(range(200, 256)) * 9, "is damaged"),
        (zipped(readme="hello"), "is a zip archive.*Unpack"),
        (saved({**weights, "options": argparse.ArgumentTypeError()}), "holds Python objects.*argparse.*safetensors"),
        (saved([torch.ones(2), torch.ones(2)]), "holds no named weights"),
        (zipped(**{"model/data.pkl": b"", "model/constants.pkl": b""}), "is a TorchScript program"),
    ):
        with pytest.raises(NinodesError, match=f"^file.ckpt .*({words})"):
            load(folder, content, "file.ckpt")


def test_an_encode_says_which_frames_it_drops(wan_vae, said):
    vae, pixels = newer_video_vae("LTX-2", wan_vae), latent(12, 32, 32, 3)["samples"].sigmoid()
    whole = call("NinodesVAEEncode", vae=vae, pixels=pixels[:9])
    assert "frames are encoded" not in said()
    assert error_between(call("NinodesVAEEncode", vae=vae, pixels=pixels), whole) == 0
    assert "only the first 9 of the 12 frames are encoded" in said()
    assert (
        pack("nodes.run.running").RECENT[-1].advice[0].text == "Give the VAE 9 or 17 frames, so that none is dropped."
    )


def test_sigmas_that_are_split_at_step_0_are_named(flux):
    with pytest.raises(NinodesError, match="The sigmas end at 1"):
        sample_on(flux, [1.0])
