"""Quantized weights are dequantized once, give stock's numbers bit for bit, and give their memory back."""

import gc
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import quantized
import stand_in_gguf
import torch
from comfy_host import IS_OLDEST, NinodesError, call, comfy, latent, management, on_one_host, pack, prompt
from quantized import denoiser, large, lora_for, with_lora
from switch_server import CLIP, OFF, SWITCH, changed, run, wait_until

from rocm_ninodes.workflows.building import node

memory, serving, text = (pack(f"nodes.kept.{name}") for name in ("memory", "serving", "text"))
CPU, VARIABLE = torch.device("cpu"), "ROCM_NINODES_KEPT_WEIGHTS_GB"
CACHE = memory.cache_on(CPU)
INPUTS = {"positive": prompt(32), "negative": prompt(32, seed=2), "latent_image": latent(1, 16, 1, 4, 4), "steps": 2}
KEPT = ["fp8", "scaled fp8", "nvfp4", *([] if IS_OLDEST else ["mxfp8"]), *quantized.GGUF]


@pytest.fixture(autouse=True)
def _with_nothing_kept_and_much_memory(monkeypatch):
    roomy = replace(memory.describe(CPU), **dict.fromkeys(("device_total", "host_total"), 64 << 30))
    roomy = replace(roomy, device_free=60 << 30, host_available=60 << 30)
    for module in (memory, serving):
        monkeypatch.setattr(module, "describe", lambda device: roomy)
    management.unload_all_models()


def last():
    return pack("nodes.run.running").RECENT[-1]


def uses():
    return last().choices.get(serving.GAIN, 0)


def matches_stock(model, **changes):
    ours, stock = (call(node, model=model, **INPUTS | changes)["samples"] for node in ("NinodesKSampler", "KSampler"))
    assert stock.isfinite().all()
    assert torch.equal(ours, stock)
    return stock


@pytest.mark.parametrize("name", KEPT)
def test_each_format_is_dequantized_once_and_lasts_from_run_to_run(name):
    model = with_lora(denoiser(name))
    layers = large(model.model.diffusion_model)
    matches_stock(model)
    first = uses()
    matches_stock(model)
    assert uses() == first + len(layers) > len(layers)
    assert last().kept_bytes == CACHE.held() == sum(2 * x.out_features * (x.in_features + 1) for x in layers.values())
    assert last().aside == []
    assert not any("forward_comfy_cast_weights" in vars(layer) for layer in layers.values())


def test_a_warm_run_makes_no_weight_and_says_so():
    model = with_lora(denoiser("Q4_K"))
    call("NinodesKSampler", model=model, **INPUTS)
    before = stand_in_gguf.GGMLOps.Linear.made
    call("KSampler", model=call("NinodesTuneModel", model=model), **INPUTS)
    assert stand_in_gguf.GGMLOps.Linear.made == before
    assert serving.GAIN in last().used
    assert "of weights kept" in last().line


@pytest.mark.parametrize("name", ["fp8", "scaled fp8", "Q4_K"])
def test_no_weight_is_stale_after_another_lora_strength_clone_or_precision(name):
    base = denoiser(name)
    first = with_lora(base)
    models = [base, first, with_lora(base, 0.5), with_lora(base, seed=1), with_lora(first, seed=1), first.clone(), base]
    results = []
    for model in [*models, call("ModelComputeDtype", model=first, dtype="fp32"), first]:
        results.append(matches_stock(model))
        assert uses() > 0
    assert len({result.sum().item() for result in results}) == 6


def test_precision_fp32_and_ggufs_own_dtype_setting_make_the_weights_again(monkeypatch):
    model = denoiser("Q8_0")
    before = matches_stock(model)
    held = CACHE.held()
    call("NinodesKSampler", model=model, precision="fp32", **INPUTS)
    assert CACHE.held() == 2 * held
    matches_stock(model)
    monkeypatch.setattr(stand_in_gguf.GGMLOps.Linear, "dequant_dtype", torch.bfloat16)
    assert not torch.equal(matches_stock(model), before)


def stored_bytes(layer):
    """A view of them, through which a write leaves no mark."""
    is_wrapped = isinstance(layer.weight, comfy.quant_ops.QuantizedTensor)
    stored = layer.weight.state_dict("weight")["weight"] if is_wrapped else layer.weight.as_subclass(torch.Tensor)
    return stored.view(torch.uint8)


def swap_rows(layer):
    stored_bytes(layer).copy_(stored_bytes(layer).flip(0))


def scale_weight(layer):
    layer.weight.state_dict("weight")["weight_scale"].mul_(2)


def scale_lora(layer):
    layer.weight.patches[0][0][0][1].weights[0].mul_(2)


def weaken_lora(layer):
    loras = layer.weight.patches[0][0]
    loras[0] = (0.5, *loras[0][1:])


@on_one_host
@pytest.mark.parametrize(
    ("name", "write"),
    [
        *((name, swap_rows) for name in ("fp8", "scaled fp8", "nvfp4", "Q8_0")),
        ("scaled fp8", scale_weight),
        ("fp8", lambda layer: layer.bias.add_(1)),
        ("Q8_0", scale_lora),
        ("Q8_0", weaken_lora),
    ],
)
def test_no_weight_is_stale_after_a_pack_has_written_into_what_it_is_made_of(name, write):
    model = with_lora(denoiser(name))
    before = matches_stock(model)
    write(model.model.diffusion_model.transformer_blocks[0].attn.to_v)
    assert not torch.equal(matches_stock(model), before)
    assert uses() > 0


@on_one_host
@pytest.mark.parametrize("place", ["between passes", "hook", "block patch", "layer's class"])
def test_no_weight_is_stale_while_a_pack_writes_during_the_run(place):
    model = denoiser("fp8")
    block = model.model.diffusion_model.transformer_blocks[0]

    def writing(function, *given, **options):
        swap_rows(block.attn.to_v)
        return function(*given, **options)

    if place == "between passes":
        model.add_wrapper("predict_noise", writing)
    elif place == "hook":
        block.register_forward_pre_hook(lambda *given: swap_rows(block.attn.to_v))
    elif place == "block patch":
        model.set_model_patch_replace(
            lambda given, own: writing(own["original_block"], given), "dit", "double_block", 0
        )
    else:
        own = type(block).forward
        block.__class__ = type("Theirs", (type(block),), {"forward": lambda *a, **k: writing(own, *a, **k)})
    matches_stock(model, steps=4)  # an even number of swaps leaves stock the same start
    assert (uses() > 0) == (place == "between passes")
    assert any("runs inside the model" in unused.cause for unused in last().aside) == (place != "between passes")


@on_one_host
def test_a_large_latent_keeps_nothing_and_frees_what_a_small_one_has_kept():
    model = denoiser("fp8", dtype=torch.float32)
    matches_stock(model)
    assert CACHE.held() > 0
    matches_stock(model, latent_image=latent(1, 16, 1, 144, 144), cfg=1.0, steps=1)
    assert CACHE.held() == 0
    assert [(unused.cause, unused.lost) for unused in last().aside] == [
        ("keeping them would save under 5% of this work", False)
    ]


def test_a_hooked_lora_runs_as_in_stock_and_leaves_nothing_stale():
    model = denoiser("fp8")
    plain = matches_stock(model)
    hooks = comfy.hooks.create_hook_lora(lora_for(model), 1.0, 0.0)
    hooked = matches_stock(model.clone(), positive=comfy.hooks.set_hooks_for_conditioning(INPUTS["positive"], hooks))
    assert (uses(), [unused.cause for unused in last().aside]) == (0, ["hooks can change the weights between steps"])
    assert not torch.equal(hooked, plain)
    assert torch.equal(matches_stock(model), plain)


def test_a_bypass_lora_and_an_input_scale_stay_outside_the_kept_weight():
    base = denoiser("scaled fp8")
    plain = matches_stock(base)
    for layer in large(base.model.diffusion_model).values():
        layer.pre_quant_scale = torch.full([layer.in_features], 0.5)
    model = comfy.sd.load_bypass_lora_for_models(base, None, lora_for(base), 1.0, 0)[0]
    assert not torch.equal(matches_stock(model), plain)
    assert uses() > 0


def test_a_function_on_a_weight_is_called_every_time():
    model, calls = denoiser("fp8"), []
    matches_stock(model)
    model, key = model.clone(), next(iter(large(model.model)))
    model.add_weight_wrapper(f"{key}.weight", lambda weight: calls.append(1) or weight * 2)
    matches_stock(model)
    assert len(calls) == 2 * INPUTS["steps"]


@pytest.mark.skipif(IS_OLDEST, reason="it has no int8")
def test_layers_with_a_kernel_of_their_own_stay_as_they_are():
    matches_stock(denoiser("int8"))
    assert (uses(), CACHE.held(), last().aside) == (0, 0, [])


@on_one_host
@pytest.mark.parametrize("changed", ["class", "method", "cast", "patch"])
def test_layers_that_another_pack_has_made_or_changed_stay_as_they_are(changed, monkeypatch):
    model = denoiser("Q8_0" if changed == "patch" else "fp8")
    layers, cast = large(model.model), comfy.ops.cast_bias_weight
    if changed == "cast":
        monkeypatch.setattr(comfy.ops, "cast_bias_weight", lambda *args, **options: cast(*args, **options))
    for key, layer in layers.items():
        if changed == "class":
            layer.__class__ = type("Linear", (type(layer),), {"__module__": "another_pack"})
        elif changed == "method":
            layer.forward_comfy_cast_weights = layer.forward_comfy_cast_weights
        elif changed == "patch":
            zeros = torch.zeros(layer.out_features, layer.in_features)
            model.add_patches({(f"{key}.weight", None, lambda difference: difference): (zeros,)})
    matches_stock(model)
    assert (uses(), CACHE.held()) == (0, 0)


@on_one_host
def test_under_a_cap_the_layers_with_a_lora_are_kept_and_0_turns_it_off(monkeypatch):
    model = with_lora(denoiser("Q8_0"))
    merged = [layer for key, layer in large(model.model).items() if f"{key}.weight" in model.patches]
    size = sum(2 * layer.out_features * (layer.in_features + 1) for layer in merged)
    monkeypatch.setenv(VARIABLE, repr((size + 1) / 2**30))
    matches_stock(model)
    assert (CACHE.held(), {entry.format.loras for entry in CACHE.entries.values()}) == (size, {1})
    assert [(unused.cause, unused.lost) for unused in last().aside] == [(f"{VARIABLE} allows no more", False)]
    management.unload_all_models()
    monkeypatch.setenv(VARIABLE, "0")
    matches_stock(model)
    assert (uses(), CACHE.held(), last().aside) == (0, 0, [])
    monkeypatch.setenv(VARIABLE, "much")
    with pytest.raises(NinodesError, match=f"{VARIABLE} is 'much'"):
        call("NinodesKSampler", model=model, **INPUTS)


def test_comfyui_lists_the_memory_and_both_its_free_command_and_dropping_the_model_free_it():
    model = denoiser("fp8")
    for free in (management.unload_all_models, gc.collect):
        call("NinodesKSampler", model=model, **INPUTS)
        listed = filter(None, management.loaded_models())  # ComfyUI keeps the places of earlier tests' models
        sizes = {type(patcher.model).__name__: patcher.loaded_size() for patcher in listed}
        assert sizes["KeptWeights"] == CACHE.held() > 0
        assert sum(map(bool, management.loaded_models(only_currently_used=True))) == 1
        model = model if free is management.unload_all_models else None
        free()
        assert CACHE.held() == 0


def test_memory_that_is_taken_without_asking_comfyui_is_given_back(monkeypatch):
    call("NinodesKSampler", model=(model := denoiser("fp8")), **INPUTS)
    assert CACHE.held(id(model.model)) > 0
    full = replace(memory.describe(CPU), host_available=1 << 30)
    monkeypatch.setattr(memory, "describe", lambda device: full)
    wait_until(lambda: CACHE.held() == 0)


def test_they_go_after_two_minutes_in_which_the_queue_was_empty(monkeypatch):
    clock, queue, polls = SimpleNamespace(now=0), ["a prompt"], []
    fake_time = SimpleNamespace(monotonic=lambda: clock.now, sleep=lambda seconds: polls.append(time.sleep(0.002)))
    monkeypatch.setattr(memory, "time", fake_time)
    monkeypatch.setattr(memory, "waiting_jobs", lambda: queue)

    def held_at(seconds):
        clock.now, seen = seconds, len(polls)
        wait_until(lambda: len(polls) > seen + 2 or not CACHE.held())
        return CACHE.held() > 0

    model = denoiser("fp8")
    call("NinodesKSampler", model=model, **INPUTS)
    assert held_at(1000)
    queue.clear()
    assert (held_at(1119), held_at(1121)) == (True, False)


@on_one_host
def test_they_outlast_their_expiry_only_until_the_run_ends():
    model, held = denoiser("fp8"), []

    def expiring(predict, *given):
        memory.expire()
        held.append(CACHE.held())
        return predict(*given)

    model.add_wrapper("predict_noise", expiring)
    call("NinodesKSampler", model=model, **INPUTS)
    assert (held[-1] > 0, CACHE.held()) == (True, 0)


@pytest.mark.parametrize("end", ["the switch", "the switch beside forecast steps", "Compare"])
def test_they_go_with_the_switch_and_after_compare(server, end):
    def held():
        look = {"0": node("TheirKept", serial=str(time.monotonic_ns())), "1": workflow["1"]}  # the model stays cached
        return server.run(look)["outputs"]["0"]["bytes"][0]

    workflow = changed(CLIP, "5", seed=50 + len(end)) | {"1": node("TheirFp8Loader")}
    if end == "Compare":
        plan = server.call("/rocm-ninodes/compare", {"prompt": workflow, "timed": 1})
        for entry in plan["runs"]:
            server.run(entry["prompt"])
        assert held() > 0
        server.call(f"/rocm-ninodes/compare/{plan['id']}/end", {})
    else:
        server.run(workflow)
        assert held() > 0
        server.call(SWITCH, {**OFF, "forecast": "forecast" in end})
    assert held() == 0


def test_out_of_memory_beside_kept_weights_redoes_the_run_without_them_and_unloads_nothing(monkeypatch):
    model = denoiser("fp8")
    expected = matches_stock(model)

    def allocate(*given):
        if CACHE.held():
            raise torch.cuda.OutOfMemoryError("HIP out of memory")

    monkeypatch.setattr(pack("nodes.host.survey"), "is_foreign", lambda value: False)
    monkeypatch.setattr(management, "unload_all_models", pytest.fail)
    with model.model.diffusion_model.register_forward_hook(allocate):
        assert torch.equal(call("NinodesKSampler", model=model, **INPUTS)["samples"], expected)
    assert (last().warnings, last().details, uses()) == ([], [], 0)
    matches_stock(model, latent_image=latent(1, 16, 1, 2, 2))
    assert uses() > 0


def test_cancel_leaves_the_layers_as_they_were(cancel_at_progress):
    model = denoiser("fp8")
    with pytest.raises(management.InterruptProcessingException):
        call("NinodesKSampler", model=model, **INPUTS | {"steps": 4})
    assert not any("forward_comfy_cast_weights" in vars(layer) for layer in model.model.modules())
    matches_stock(model)


def writer(name):
    sizes = {"vocab_size": 64, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    return quantized.text_encoder(name, torch.float32, **sizes, num_attention_heads=2, num_key_value_heads=1)


@pytest.mark.parametrize("name", ["fp8", "scaled fp8", "Q4_K"])
def test_a_text_encoder_writes_the_same_text_from_kept_weights(name):
    clip = writer(name)
    tuned, layers = text.tune_clip(clip).clone(), len(large(clip.cond_stage_model))
    expected = clip.generate([1, 2, 3], max_length=6)
    for passes in (4, 6):
        assert tuned.generate([1, 2, 3], max_length=6) == expected
        assert (last().role, uses()) == ("write", passes * layers)


@on_one_host
def test_a_text_that_runs_out_of_memory_beside_kept_weights_is_written_without_them(monkeypatch):
    monkeypatch.setattr(pack("nodes.host.survey"), "is_foreign", lambda value: False)
    clip = writer("fp8")
    expected = clip.generate([1], max_length=4)

    def allocate(*given):
        if CACHE.held():
            raise torch.cuda.OutOfMemoryError("HIP out of memory")

    with clip.cond_stage_model.model.norm.register_forward_hook(allocate):
        assert text.tune_clip(clip).generate([1], max_length=4) == expected
    assert ([unused.lost for unused in last().aside], CACHE.held()) == ([True], 0)


def test_the_switch_keeps_them_for_stocks_text_node(server):
    writing = node("TextGenerate", clip=["1", 0], prompt="a", max_length=5, sampling_mode="off")
    entry = run(server, {"1": node("TheirWriter"), "2": writing, "3": node("PreviewAny", source=["2", 0])})
    assert (entry["outputs"]["3"]["text"], f"{serving.GAIN} x3" in entry["log"]) == (["abcdef"], True)


def test_a_text_encoder_that_does_not_write_is_stocks_own_object():
    assert type(call("NinodesCLIPLoader", clip_name="seeded_clip_l.safetensors")) is comfy.sd.CLIP
