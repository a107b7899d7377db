"""A resumed sampler gives an unbroken one's very bits, or starts again. Only the server's queue is stood in for."""

import asyncio
import errno
import importlib
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from comfy_host import BASE, call, comfy, latent, management, on_one_host, pack, prompt
from denoisers import flat, sampling_inputs

keepers, restoring = pack("nodes.resume.keeper"), pack("nodes.resume.restoring")
SIDES = ("positive", "negative")
JOB = pack("nodes.host.server").Job("id", {"5": {"class_type": "NinodesKSampler", "inputs": {}}}, {}, ["5"])


@pytest.fixture
def running(monkeypatch, tmp_path):
    """A block that is one execution of a prompt, and ends without success. It gives the passes that the model made."""
    watch = SimpleNamespace(keeper=None)
    node = pack("nodes.host.execution").RunningNode(JOB.id, JOB.prompt, "5", JOB.prompt["5"])
    monkeypatch.setattr(keepers.setting, "folder", lambda: tmp_path)
    monkeypatch.setattr(keepers, "waiting_jobs", lambda: [JOB])
    monkeypatch.setattr(restoring, "running_node", lambda: node)
    monkeypatch.setattr(restoring, "life", SimpleNamespace(watched=lambda: watch, in_force=restoring.life.in_force))
    apply = comfy.model_base.BaseModel._apply_model

    @contextmanager
    def execution(cancel_at=None):
        passes = []

        def counted(*args, **kwargs):
            if len(passes) == cancel_at:
                raise management.InterruptProcessingException
            passes.append(1)
            return apply(*args, **kwargs)

        counted = type(apply)(counted.__code__, {**globals(), "__name__": "comfy.counted"}, closure=counted.__closure__)
        watch.keeper = keepers.Keeper(JOB, 0)
        watch.keeper.tick()
        with monkeypatch.context() as patch:
            patch.setattr(comfy.model_base.BaseModel, "_apply_model", counted)
            yield passes
        watch.keeper.end()
        watch.keeper = None

    return execution


@pytest.fixture(scope="module")
def small():
    with torch.inference_mode():
        return sampling_inputs("SDXL") | {"steps": 5}


def sample(inputs):
    return flat(call("NinodesKSampler", **inputs))


def cancelled(running, inputs, at):
    with running(at), pytest.raises(management.InterruptProcessingException):
        sample(inputs)


def outcome():
    return pack("nodes.run.running").RECENT[-1]


def check_resuming(running, inputs, at=3):
    expected = sample(inputs)
    cancelled(running, inputs, at)
    with running() as passes:
        assert torch.equal(sample(inputs), expected)
    assert outcome().restored
    return len(passes)


def test_a_finished_sampler_costs_only_the_check(running, small):
    for _ in range(2):
        with running() as passes:
            result = sample(small)
    assert (len(passes), outcome().restored) == (1, 5)
    assert torch.equal(result, sample(small))


@pytest.mark.parametrize("name", comfy.samplers.SAMPLER_NAMES)
def test_each_of_stocks_samplers_goes_on_bit_for_bit(running, small, name):
    inputs = small | {"sampler_name": name, "denoise": 0.2 if name == "dpm_adaptive" else 1.0, "steps": 4}
    passes = check_resuming(running, inputs)
    assert name != "euler" or passes == 1 + 1


@on_one_host
def test_audio_with_video_goes_on(running):
    assert check_resuming(running, sampling_inputs("LTXAV") | {"steps": 4}) == 1 + 1


def test_guidance_with_a_memory_a_mask_and_a_patch_without_one_go_on(running, small):
    model = call("FreeU_V2", model=call("APG", model=small["model"], momentum=0.5))
    masked = small["latent_image"] | {"noise_mask": (torch.arange(24.0) % 3 / 2).view(1, 1, 4, 6)}
    check_resuming(running, small | {"model": model, "latent_image": masked})


@pytest.mark.parametrize("at", [2, 5])
def test_forecast_steps_go_on_and_are_still_called_approximate(running, small, at):
    inputs = small | {"model": call("NinodesForecastSteps", model=small["model"], speed=2.0), "steps": 20}
    assert check_resuming(running, inputs, at) == 1 + 10 - at
    forecast = pack("nodes.run.running").RECENT[-2]
    assert (forecast.steps.forecast, forecast.steps.skipped) == (10, 0)


@on_one_host
def test_gguf_layers_keep_no_state(running, small):
    from denoisers import SDXL, patcher_of
    from stand_in_gguf import GGMLOps

    model = patcher_of("SDXL", SDXL, drawn=False, operations=GGMLOps())
    guider = SimpleNamespace(model_patcher=model, model_options=model.model_options, conds={})
    assert pack("nodes.host.replaying").keeps_state(guider, [model], SimpleNamespace(stock_cache=False)) is None


def with_their_wrapper(model):
    (clone := model.clone()).set_model_unet_function_wrapper(
        lambda apply, given: apply(given["input"], given["timestep"], **given["c"])
    )
    return clone


class Hinted(torch.nn.Conv2d):
    """The network of a ControlNet."""

    dtype = torch.float32

    def forward(self, x, hint, **others):
        return {"middle": [super().forward(hint)]}


def controlled(inputs, hint=1.0, gain=1.0):
    """Under a real ControlNet, which does not act on the first step."""
    network = Hinted(3, 64, 8, 8, bias=False)
    torch.nn.init.constant_(network.weight, gain / 100)
    control = comfy.controlnet.ControlNet(network, load_device=torch.device("cpu"))
    control.set_cond_hint(torch.full((1, 3, 32, 48), hint), 1.0, (0.1, 1.0))
    return inputs | {name: [[inputs[name][0][0], inputs[name][0][1] | {"control": control}]] for name in SIDES}


def test_a_controlnet_goes_on_and_another_picture_or_network_starts_afresh(running, small):
    check_resuming(running, controlled(small))
    for other in (controlled(small, hint=0.5), controlled(small, gain=2.0)):
        with running():
            result = sample(other)
        assert not outcome().restored
        assert torch.equal(result, sample(other))


@on_one_host
def test_hooks_and_stocks_patches_that_draw_random_numbers_rule_it_out(running, small):
    hooks = comfy.hooks.create_hook_lora({}, 1.0, 1.0)
    hooked = {"positive": comfy.hooks.set_hooks_for_conditioning(small["positive"], hooks)}
    tiled = importlib.import_module("comfy_extras.nodes_hypertile").HyperTile.execute(small["model"], 256, 2, 0, False)
    for change, why in ((hooked, "hooks can change"), ({"model": tiled[0]}, "a patch on the model")):
        with running():
            sample(small | change)
        assert keepers.shelf().stopped()[0].starts_again.startswith(why)


def test_a_file_is_known_by_its_name_in_any_folder_and_another_one_differs():
    named = pack("nodes.host.replaying").files_named
    (path := BASE / "input" / "mine.png").parent.mkdir(exist_ok=True)
    path.write_bytes(b"one")
    inputs = {"image": "mine.png [input]", "loras": [{"name": "seeded_wan.safetensors"}], "text": "A cat. ../.. \0"}
    before = list(named(inputs))
    path.write_bytes(b"other")
    assert [old == new for old, new in zip(before, named(inputs), strict=True)] == [False, True]
    path.unlink()


@pytest.mark.parametrize(
    ("patched", "why"),
    [
        (lambda model: call("EasyCache", model=model), "a step cache remembers"),
        (lambda model: call("LazyCache", model=model), "a step cache remembers"),
        (with_their_wrapper, "another pack's patch"),
    ],
)
def test_a_sampler_with_state_starts_again_and_the_one_before_it_is_spared(running, small, patched, why):
    second = small | {"model": patched(small["model"])}
    expected = sample(second)
    with running(5 + 1):
        sample(small)
        with pytest.raises(management.InterruptProcessingException):
            sample(second)
    assert why in keepers.shelf().stopped()[0].starts_again
    with running() as passes:
        sample(small)
        assert len(passes) == 1
        assert torch.equal(sample(second), expected)
    assert f"the sampler started again, because {why}" in outcome().summary


@on_one_host
def test_a_sampler_that_hands_the_model_a_cache_starts_again(running, small):
    def theirs(model, x, sigmas, extra_args, **others):
        extra_args["model_options"]["transformer_options"]["frames"] = {}
        return comfy.k_diffusion.sampling.sample_euler(model, x, sigmas, extra_args, **others)

    inputs = {name: small[name] for name in ("model", "positive", "negative", "latent_image")}
    inputs |= {"sampler": comfy.samplers.KSAMPLER(theirs), "sigmas": torch.tensor([3.0, 2.0, 1.0, 0.0])}
    for _ in range(2):
        with running() as passes:
            call("NinodesSamplerCustom", **inputs)
    assert len(passes) == 3
    assert "because the sampler or its guidance may keep a memory" in outcome().summary


def with_other_weights(inputs):
    clone = inputs["model"].clone()
    key = "diffusion_model.out.2.weight"
    clone.add_patches({key: (1e-3 * clone.model_state_dict()[key],)})
    return {"model": clone}


@on_one_host
@pytest.mark.parametrize(
    ("change", "why"),
    [
        (with_other_weights, "the model no longer gives what it gave before"),
        (lambda inputs: {"seed": 5}, "has changed"),
        (lambda inputs: {"steps": 6}, "has changed"),
        (lambda inputs: {"latent_image": latent(1, 4, 4, 6, seed=3)}, "has changed"),
        (
            lambda inputs: {"positive": [*prompt(32), [prompt(32)[0][0], {**prompt(32)[0][1], "start_percent": 0.3}]]},
            "",
        ),
        (lambda inputs: {"precision": "bf16"}, "has changed"),
    ],
)
def test_what_the_prompt_does_not_show_starts_afresh_all_the_same(running, small, change, why):
    cancelled(running, small, 4)
    other = small | change(small)
    expected = sample(other)
    with running():
        assert torch.equal(sample(other), expected)
    assert (outcome().restored, why in outcome().summary) == (0, True)


@on_one_host
def test_a_damaged_step_is_made_again(running, small, tmp_path):
    expected = sample(small)
    cancelled(running, small, 4)
    [third] = tmp_path.glob("resume/steps/*/3-*")
    third.write_bytes(third.read_bytes()[:-4] + b"ours")
    with running():
        assert torch.equal(sample(small), expected)
    assert outcome().restored == 2


@on_one_host
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), TypeError("ours")], ids=repr)
@pytest.mark.parametrize("method", ["write", "write_prompt", "write_answer", "read_answer"])
def test_a_full_disk_or_a_fault_of_ours_costs_no_run(running, small, monkeypatch, said, method, error):
    def fail(*arguments):
        raise error

    expected = sample(small)
    monkeypatch.setattr(keepers.Shelf, method, fail)
    with running():
        assert torch.equal(sample(small), expected)
    assert "not all steps were saved" in outcome().summary
    assert said().count("saves no more of this run") == 1


@on_one_host
def test_a_saved_run_is_listed_queued_and_forgotten_once_it_has_succeeded(running, small, monkeypatch):
    runs = pack("nodes.resume.saved_runs")
    bodies = []

    async def queue_prompt(request, body):
        bodies.append(body)
        return "again"

    async def resume(run):
        answer = await runs.resume(run, None, "me", {"api_key_comfy_org": "key"})
        await asyncio.gather(*runs._following)
        return answer

    cancelled(running, small, 2)
    assert runs.listed() == []  # it is still in the queue
    monkeypatch.setattr(keepers, "waiting_jobs", list)
    monkeypatch.setattr(runs, "queue_prompt", queue_prompt)
    monkeypatch.setattr(runs, "_POLL_SECONDS", 0)
    [run] = runs.listed()
    assert asyncio.run(resume(run["id"])) == {"prompt_ids": ["again"], "problems": []}
    assert (bodies[0]["prompt"], bodies[0]["extra_data"]) == (JOB.prompt, {"api_key_comfy_org": "key"})
    monkeypatch.setattr(runs, "ended_jobs", lambda job: [SimpleNamespace(events={"execution_success": {}})])
    asyncio.run(resume(run["id"]))
    assert runs.listed() == []


@on_one_host
def test_a_run_whose_prompt_is_damaged_says_so_and_can_be_discarded(running, small, monkeypatch, tmp_path):
    runs = pack("nodes.resume.saved_runs")
    cancelled(running, small, 2)
    monkeypatch.setattr(keepers, "waiting_jobs", list)
    next(tmp_path.glob("resume/prompts/*")).write_text("{")
    [run] = runs.listed()
    with pytest.raises(RuntimeError, match="A saved prompt is damaged"):
        asyncio.run(runs.resume(run["id"], None, "", {}))
    runs.discard(run["id"])
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


@on_one_host
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0", {"resume": True, "resume_after": 0}),
        ("1", {"resume": True, "resume_after": 1}),
        (" OFF", {"resume": False}),
        *((text, {}) for text in ("-1", "nan", "inf", "soon")),
    ],
)
def test_the_variable_decides(monkeypatch, said, text, expected):
    monkeypatch.setenv("ROCM_NINODES_RESUME_AFTER", text)
    assert (keepers.setting.fixed(), "is ignored" in said()) == (expected, not expected)
