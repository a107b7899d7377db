import pytest
import torch
from comfy_host import NinodesError, Operations, call, error_between, latent, management, pack, prompt
from denoisers import half_flux
from forcing import prefer

from rocm_ninodes.bench.gauges import flop_counter

REUSED = "prompt projections reused"


def image_inputs(model, **others):
    width, channels = (4096, 16) if type(model.model).__name__ == "Flux" else (768, 4)
    conds = {"positive": prompt(width), "negative": prompt(width, seed=2)}
    return {"model": model, **conds, "latent_image": latent(2, channels, 6, 4), "steps": 3, "cfg": 3.0, **others}


def video_inputs(model, **others):
    conds = {"positive": prompt(tokens=9, length=64), "negative": prompt(tokens=4, length=64, seed=2)}
    return {"model": model, **conds, "latent_image": latent(1, 16, 2, 4, 4), "steps": 4, "cfg": 3.0, **others}


def against_stock(inputs, node="KSampler"):
    return error_between(call(f"Ninodes{node}", **inputs), call(node, **inputs))


def custom_sample(inputs):
    guider = call("CFGGuider", **{name: inputs[name] for name in ("model", "positive", "negative", "cfg")})
    sigmas = call("BasicScheduler", model=inputs["model"], scheduler="simple", steps=inputs["steps"])
    parts = {"noise": call("RandomNoise"), "sampler": call("KSamplerSelect", sampler_name="euler"), "sigmas": sigmas}
    return call("SamplerCustomAdvanced", guider=guider, latent_image=inputs["latent_image"], **parts)[0]


@pytest.fixture
def rewrites_win(monkeypatch):
    prefer(monkeypatch, pack("rocm_ninodes.tuning.tuner"), "collapsed padding", "contiguous heads")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"sampler_name": "euler_ancestral", "scheduler": "karras", "seed": 5},
        {"sampler_name": "dpmpp_2m_sde", "scheduler": "beta", "denoise": 0.6},
        {"sampler_name": "uni_pc", "cfg": 1.0},
        {"denoise": 0.0},
        {"latent_image": {"noise_mask": (torch.arange(24.0) % 3 / 2).view(1, 1, 6, 4), "batch_index": [3, 1]}},
    ],
    ids=str,
)
def test_image_models_give_stocks_latents(flux, sd15, gfx1151, settings):
    for model in (flux, sd15[0]):
        inputs = image_inputs(model, **settings)
        inputs["latent_image"] = {**image_inputs(model)["latent_image"], **inputs["latent_image"]}
        assert against_stock(inputs) == 0


def test_an_empty_latent_is_fitted_to_the_model_and_previews_arrive(flux, monkeypatch):
    import latent_preview
    from comfy.cli_args import LatentPreviewMethod

    previews = []
    monkeypatch.setattr(latent_preview.args, "preview_method", LatentPreviewMethod.Latent2RGB)
    monkeypatch.setattr(
        "comfy.utils.PROGRESS_BAR_HOOK", lambda value, total, preview, **_: previews.append(preview[1].tobytes())
    )
    assert against_stock(image_inputs(flux, latent_image=call("EmptyLatentImage", width=32, height=32))) == 0
    assert len(previews) == 6
    assert previews[:3] == previews[3:]


def test_a_controlnet_and_a_model_patch_apply(sd15):
    from comfy.controlnet import ControlBase

    class Control(ControlBase):
        def copy(self):
            other = Control()
            self.copy_to(other)
            return other

        def get_control(self, x_noisy, *others):
            return {"output": [torch.full((len(x_noisy), 320, 6, 4), 0.5)]}

    inputs, plain = image_inputs(sd15[0].clone()), call("KSampler", **image_inputs(sd15[0]))
    inputs["model"].set_model_attn2_output_patch(lambda x, options: 2 * x)
    inputs["positive"] = call(
        "ControlNetApply", conditioning=inputs["positive"], control_net=Control(), image=torch.rand(1, 8, 8, 3)
    )
    assert against_stock(inputs) == 0
    assert error_between(call("NinodesKSampler", **inputs), plain) > 1e-3


def test_the_reserve_is_one_and_a_half_times_stocks_and_does_not_leak(flux, gfx1151, monkeypatch):
    asked = []

    def record(models, load=management.load_models_gpu, **sizes):
        asked.append((sizes["memory_required"], sizes["minimum_memory_required"]))
        load(models, **sizes)

    monkeypatch.setattr(management, "load_models_gpu", record)
    twice = call("NinodesTuneModel", model=call("NinodesTuneModel", model=flux))
    for node, model in (("NinodesKSampler", flux), ("NinodesKSampler", twice), ("KSampler", twice), ("KSampler", flux)):
        call(node, **image_inputs(model))
    stock = asked[3]
    assert asked[:3] == [pytest.approx((1.5 * stock[0], 1.5 * stock[1]))] * 3

    taken = sum(model.loaded_size() for model in filter(None, management.loaded_models()))
    room = flux.model_size() + management.extra_reserved_memory() + 1.2 * stock[1]
    monkeypatch.setattr(
        management,
        "get_free_memory",
        lambda _=None, torch_free_too=False: (room - taken, 0) if torch_free_too else room - taken,
    )
    call("NinodesKSampler", **image_inputs(flux))
    monkeypatch.setenv("ROCM_NINODES_PROFILE", "generic")
    call("NinodesKSampler", **image_inputs(flux))
    assert [each[1] / stock[1] for each in asked[4:]] == pytest.approx([1.2, 1])


def test_flags_are_strict_while_sampling_and_restored_after_cancel(flux, gfx1151, tf32_on, cancel_at_progress):
    with pytest.raises(management.InterruptProcessingException), Operations() as seen:
        call("NinodesKSampler", **image_inputs(flux))
    assert seen.tf32 == {"ieee"}


def test_precision_changes_the_arithmetic_but_not_the_stored_weights_and_reloads_once(monkeypatch):
    model, loads = half_flux(), []
    load = type(model).load
    monkeypatch.setattr(type(model), "load", lambda *a, **k: loads.append(1) or load(*a, **k))
    for precision, dtype in (
        ("fp32", torch.float32),
        ("fp32", torch.float32),
        ("auto", torch.float16),
        ("fp16", torch.float16),
    ):
        with Operations() as seen:
            call("NinodesKSampler", **image_inputs(model), precision=precision)
        assert seen.dtypes == {dtype}
    assert len(loads) == 2
    assert {each.dtype for each in model.model.diffusion_model.parameters()} == {torch.float16}


@pytest.mark.parametrize("sampler_name", ["euler_ancestral", "dpmpp_2m_sde"])
def test_a_real_fp16_overflow_is_redone_in_fp32_with_the_same_seed(said, sampler_name):
    inputs = image_inputs(call("EasyCache", model=half_flux(1e5)), sampler_name=sampler_name)
    assert call("KSampler", **inputs)["samples"].isnan().any()
    redone = call("NinodesKSampler", **inputs)
    assert "step 1 of 3 gave NaN or infinity in fp16, so the run is redone in fp32" in said()
    assert error_between(redone, call("NinodesKSampler", **inputs, precision="fp32")) == 0
    with pytest.raises(NinodesError, match="at step 1 of 3 in fp16.*Set precision"):
        custom_sample({**inputs, "model": call("NinodesTuneModel", model=inputs["model"], precision="fp16")})


def test_bad_inputs_are_explained(flux):
    poisoned = [[torch.full((1, 4, 4096), torch.nan), prompt()[0][1]]]
    for change, words in (
        ({"positive": poisoned}, "step 1 of 3 in fp32.*LoRA"),
        ({"latent_image": latent(1, 4, 4, 4)}, "4 channels .*SD1.5.* model expects 16"),
        ({"latent_image": latent(0, 16, 4, 4)}, "is empty"),
        ({"latent_image": {"samples": torch.full((1, 16, 4, 4), torch.inf)}}, "Batch item 0 of the starting latent"),
    ):
        with pytest.raises(NinodesError, match=words):
            call("NinodesKSampler", **image_inputs(flux, **change))


@pytest.mark.parametrize("largest", [2, 0])
def test_out_of_memory_is_retried_unbatched_and_then_explained(flux, said, monkeypatch, largest):
    own = type(flux.model)._apply_model

    def tight(model, x, *others, **options):
        if len(x) > largest:
            raise torch.cuda.OutOfMemoryError("HIP out of memory")
        return own(model, x, *others, **options)

    expected, model = call("KSampler", **image_inputs(flux)), flux
    monkeypatch.setattr(type(flux.model), "_apply_model", tight)
    if largest:
        assert error_between(call("NinodesKSampler", **image_inputs(model)), expected) < 1e-5
        assert "conditions unbatched" in said()
    else:
        with pytest.raises(NinodesError, match=r"weights take .* MB, the latent \[2, 16, 6, 4\] needs about"):
            call("NinodesKSampler", **image_inputs(model))


def test_wan_does_its_prompt_work_once_and_leaves_no_hook(wan, said, rewrites_win):
    assert against_stock(video_inputs(wan)) < 1e-4
    assert "collapsed padding x8, first attentions shared x4, prompt projections reused x15" in said()
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in wan.model.modules())
    assert not any(wan.wrappers.values())
    assert "optimized_attention_override" not in wan.model_options["transformer_options"]


def test_added_work_on_image_models_is_nothing(flux, sd15, gfx1151):
    for model in (flux, sd15[0]):
        counts = []
        for node in ("NinodesKSampler", "KSampler"):
            with flop_counter() as counter:
                call(node, **image_inputs(model))
            counts.append(counter.get_total_flops())
        assert counts[0] == counts[1] > 0


def test_a_tuned_model_brings_the_savings_to_any_sampler(wan, said, rewrites_win):
    tuned = call("NinodesTuneModel", model=call("NinodesTuneModel", model=wan))
    said()
    assert error_between(custom_sample(video_inputs(tuned)), custom_sample(video_inputs(wan))) < 1e-4
    (line,) = said().splitlines()
    assert line.startswith("NinodesTuneModel.sample: 4 steps")
    assert f"{REUSED} x15" in line


def test_the_two_stage_wan_pattern(wan, said, rewrites_win):
    results = []
    for node in ("NinodesKSamplerAdvanced", "KSamplerAdvanced"):
        first = call(node, **video_inputs(wan, end_at_step=2, return_with_leftover_noise="enable"))
        results.append(call(node, **video_inputs(wan, latent_image=first, start_at_step=2, add_noise="disable")))
    assert error_between(*results) < 1e-4
    assert said().count(REUSED) == 2


def test_wan_stays_correct_under_prompt_scheduling_easycache_and_a_lora(wan, said, rewrites_win):
    early = call("ConditioningSetTimestepRange", conditioning=prompt(tokens=20, length=64, seed=3), start=0.0, end=0.4)
    late = call("ConditioningSetTimestepRange", conditioning=prompt(tokens=2, length=64), start=0.4, end=1.0)
    patched = wan.clone()
    patched.add_patches({"diffusion_model.blocks.1.cross_attn.v.weight": (latent(256, 256)["samples"],)})
    cached = call("EasyCache", model=wan, reuse_threshold=3.0, start_percent=0.0)
    # In fp32, stock's EasyCache writes into the sampler's own latent. A 16-bit run has a copy, as this gives stock.
    own = {"copy": [lambda executor, x, *others, **options: executor(x.clone(), *others, **options)]}
    cached.wrappers["diffusion_model"] = {**own, **cached.wrappers["diffusion_model"]}
    for inputs in (video_inputs(wan, positive=early + late), video_inputs(patched), video_inputs(cached, steps=8)):
        assert against_stock(inputs) < 1e-4
        assert REUSED in said()
    assert error_between(call("NinodesKSampler", **inputs), call("KSampler", **video_inputs(wan, steps=8))) > 1e-4


def test_image_to_video(said, rewrites_win):
    from types import SimpleNamespace

    inputs = video_inputs(call("UNETLoader", unet_name="seeded_wan_i2v.safetensors"))
    for name in ("positive", "negative"):
        inputs[name][0][1]["clip_vision_output"] = SimpleNamespace(
            penultimate_hidden_states=latent(1, 257, 1280)["samples"]
        )
        inputs[name][0][1]["concat_latent_image"] = latent(1, 16, 2, 4, 4)["samples"]
    assert against_stock(inputs) < 1e-4
    assert f"collapsed padding x8, first attentions shared x4, {REUSED} x27" in said()


def test_wan_stands_aside_for_a_lora_schedule_and_for_other_packs(wan, said):
    import comfy.hooks

    weights = {"diffusion_model.blocks.1.cross_attn.v.diff": latent(256, 256)["samples"]}
    hooks = comfy.hooks.create_hook_lora(weights, 1.0, 1.0)
    frames = call("CreateHookKeyframesInterpolated", strength_start=0.0, strength_end=2.0, keyframes_count=3)
    hooks = call("SetHookKeyframes", hooks=hooks, hook_kf=frames)
    scheduled = comfy.hooks.set_hooks_for_conditioning(video_inputs(wan)["positive"], hooks)
    replaced, theirs = wan.clone(), wan.clone()
    replaced.set_model_patch_replace(
        lambda given, extra: extra["original_block"](given | {"txt": given["txt"].mul_(2)}), "dit", "double_block", 1
    )
    theirs.add_object_patch("diffusion_model.blocks.0.cross_attn.forward", lambda x, *_, **__: x)
    for inputs in (video_inputs(wan, positive=scheduled), video_inputs(replaced), video_inputs(theirs)):
        assert against_stock(inputs) == 0
        assert "prompt work is not reused, because" in said()
    assert against_stock(video_inputs(wan)) < 1e-4
    assert REUSED in said()


@pytest.mark.parametrize("backend", ["attention_pytorch", "attention_sub_quad", "attention_split"])
def test_the_layout_rewrite_works_with_the_hosts_backends_behind_another_override(
    wan, said, monkeypatch, rewrites_win, backend
):
    import comfy.ldm.modules.attention
    import comfy.ldm.wan.model

    monkeypatch.setattr(comfy.ldm.wan.model, "optimized_attention", getattr(comfy.ldm.modules.attention, backend))
    monkeypatch.setattr(pack("rocm_ninodes.operations.attention.rewrites"), "LAYOUT_TOKENS", 8)
    assert against_stock(video_inputs(wan)) < 1e-4
    assert "collapsed padding x8, contiguous heads x8" in said()
    model = wan.clone()
    model.model_options["transformer_options"]["optimized_attention_override"] = lambda call, *a, **k: 2 * call(*a, **k)
    assert against_stock(video_inputs(model)) < 1e-4
    assert "contiguous heads x16" in said()


def test_a_retry_starts_the_features_afresh_and_they_do_not_object_to_each_other(wan, monkeypatch, rewrites_win):
    from comfy.samplers import CFGGuider

    def poison(guider, x, sigma, *arguments, own=CFGGuider.predict_noise, **options):
        narrow = guider.inner_model.manual_cast_dtype == torch.bfloat16
        return own(guider, x, sigma, *arguments, **options) * (torch.nan if narrow and sigma[0] < 0.9 else 1)

    model = wan.clone()
    vars(model).update(pack("nodes.host.patchers").casting(wan, torch.bfloat16))
    model.add_object_patch("manual_cast_dtype", torch.bfloat16)
    monkeypatch.setattr(CFGGuider, "predict_noise", poison)
    call("NinodesKSampler", **video_inputs(model))
    outcome = pack("nodes.run.running").RECENT[-1]
    assert outcome.choices == {"collapsed padding": 8, "first attentions shared": 4, REUSED: 15}
    assert (outcome.aside, outcome.precision, len(outcome.warnings)) == ([], "fp32", 1)
