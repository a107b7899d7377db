"""Forecast steps in the real samplers. Quality is judged on a denoiser in closed form."""

import copy
import math
import re
import types
from functools import partial
from unittest import mock

import comfy_host
import pytest
import torch
from comfy_host import NinodesError, call, error_between, latent, management, on_one_host, pack, prompt

from benchmarks.forecast_sweep import HELD_OUT, SAMPLERS, SCHEDULERS, Case, Trial, draw

trained = pack("nodes.probe.trained")


class Spectrum(torch.nn.Module):
    """The best linear denoiser for pictures with a natural spectrum, bent a little."""

    def forward(self, x, timestep):
        sigma = (
            trained.LOG_SIGMAS[timestep.long().clamp_max(998)]
            .lerp(trained.LOG_SIGMAS[timestep.long().clamp_max(998) + 1], timestep.frac())
            .exp()
            .view(-1, 1, 1, 1)
        )
        x = x * (1 + sigma**2).sqrt()
        frequency = torch.hypot(*torch.meshgrid(*[torch.fft.fftfreq(32) * 32] * 2, indexing="ij"))
        power = 25 / (1 + frequency**2.5)
        picture = torch.fft.ifft2(torch.fft.fft2(x) * power / (power + sigma**2)).real
        bend = sigma**2 / (0.25 + sigma**2)  # like any denoiser, it leaves a clean picture alone
        return types.SimpleNamespace(sample=(x - picture.lerp((1.3 * picture).tanh() / 1.1, bend)) / sigma)


MODELS = {flow: trained.trained_model(flow, Spectrum()) for flow in (True, False)}


def unshifted(model):
    return call("ModelSamplingSD3", model=model, shift=1.0)


TWO_PROMPTS = [*prompt(), *call("ConditioningSetTimestepRange", conditioning=prompt(seed=3), start=0.5, end=1.0)]


def sample(model, speed=None, node="KSampler", **settings):
    """The latent, and how often the guider ran the model."""
    calls = []
    model = model.clone() if speed is None else call("NinodesForecastSteps", model=model, speed=speed)
    model.add_wrapper("calc_cond_batch", lambda run, *given: calls.append(float(given[3][0])) or run(*given))
    inputs = {"positive": prompt(), "negative": prompt(seed=2), "latent_image": {"samples": torch.zeros(2, 3, 32, 32)}}
    inputs |= {"steps": 20, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple", **settings}
    return call(node, model=model, **inputs)["samples"], calls


def distance(a, b):
    return float((a - b).square().mean().sqrt())


def outcome():
    return next(
        each for each in reversed(pack("nodes.run.running").RECENT) if each.node == "NinodesForecastSteps.sample"
    )


@pytest.mark.parametrize("flow", MODELS, ids=["flow", "noise"])
@pytest.mark.parametrize("scheduler", ["simple", "karras", "exponential", "beta", "linear_quadratic"])
@pytest.mark.parametrize("sampler_name", ["euler", "heun", "dpm_2", "dpmpp_2m", "uni_pc", "res_multistep"])
@on_one_host
def test_it_is_never_worse_than_fewer_steps(flow, scheduler, sampler_name):
    settings = {"sampler_name": sampler_name, "scheduler": scheduler}
    full, whole = sample(MODELS[flow], **settings)
    for speed in (2, 5):
        ours, calls = sample(MODELS[flow], speed, **settings)
        if sampler_name == "uni_pc" and not flow:
            assert (distance(ours, full), "uni_pc does better" in outcome().reason) == (0, True)
            continue
        steps = len(calls) if len(whole) == 20 else len(calls) // 2 + 1
        assert len(calls) == max(len(whole) // speed, 3 if sampler_name == "euler" else 6 if flow else 8)
        assert distance(ours, full) < distance(sample(MODELS[flow], steps=steps, **settings)[0], full)


@on_one_host
@pytest.mark.no_cover
def test_nor_over_a_seeded_sweep_that_it_was_not_tuned_on():
    verdicts = {seed: Trial(comfy_host, draw(seed)).verdict() for seed in HELD_OUT[:140]}
    forecast = {seed: each for seed, each in verdicts.items() if each.calls < each.whole}
    assert len(forecast) > 40
    assert not {seed: each.gain for seed, each in forecast.items() if not each.gain >= 0}
    assert not any(each.forecast for seed, each in verdicts.items() if seed not in forecast)


@on_one_host
@pytest.mark.parametrize(
    "case",
    [
        Case(62199, "eps", 8.0, "euler", "ddim_uniform", 20, 5, 6.0, 1.0, "cfg", 0.79),
        Case(60373, "eps", 3.0, "euler", "simple", 15, 6, 3.0, 1.0, "cfg", 0.8),
        Case(68301, "flow", 1.0, "dpmpp_2m", "sgm_uniform", 20, 2, 4.0, 1.0, None, 0),
        Case(64407, "flow", 1.0, "dpmpp_2m", "simple", 20, 6, 1.0, 1.0, "prompt", 0.41),
        Case(72117, "flow", 8.0, "euler", "sgm_uniform", 20, 6, 6.0, 1.0, None, 0),
        Case(90823, "flow", 3.0, "euler", "simple", 4, 5, 1.0, 0.6, None, 0),
    ],
    ids=["late cfg", "late cfg, few calls", "no shift", "no shift, a change", "strong cfg", "four steps"],
)
def test_nor_in_the_hardest_kinds_of_run(case):
    verdicts = [Trial(comfy_host, case).verdict(noise) for noise in range(3)]
    assert all(each.calls < each.whole and each.gain > 0 for each in verdicts), verdicts


@on_one_host
def test_a_step_on_which_cfg_changes_unannounced_runs_both_ways_and_is_counted_so():
    model, seen = call("NinodesForecastSteps", model=MODELS[True], speed=4), []
    change = float(call("BasicScheduler", model=model, scheduler="simple")[12])

    def set_cfg(run, x, sigma, *others):
        run.class_obj.cfg = wanted = 2.0 if float(sigma[0]) > change else 1.5
        picture = run(x, sigma, *others)
        assert run.class_obj.cfg == wanted
        return picture

    def note(run, denoiser, conds, x, sigma, options):
        seen.append((float(sigma[0]), guiders[-1].cfg))
        return run(denoiser, conds, x, sigma, options)

    guiders = []
    model.add_wrapper("predict_noise", lambda run, *given: guiders.append(run.class_obj) or set_cfg(run, *given))
    model.add_wrapper("calc_cond_batch", note)
    _, calls = sample(model, cfg=2.0)
    assert [cfg for sigma, cfg in seen if sigma == change] == [2.0, 1.5]
    assert f"ran on {len(calls)} of 20 steps, counting twice" in outcome().summary
    full, _ = sample(call("NinodesForecastSteps", model=model, speed=1), cfg=2.0, steps=8)
    assert error_between(sample(model, cfg=2.0, steps=8)[0], full) == 0


@on_one_host
@pytest.mark.parametrize("seed", [1, 41305])
def test_a_late_change_gives_its_further_steps_to_the_run_before_it(seed):
    verdict = Trial(
        comfy_host, Case(seed, "flow", 1.0, "euler", "sgm_uniform", 20, 6, 3.0, 1.0, "prompt", 0.84)
    ).verdict()
    assert (verdict.calls <= 4 + 4, verdict.gain > 3) == (True, True), verdict


@on_one_host
@pytest.mark.parametrize("change", ["prompt", "cfg"])
@pytest.mark.parametrize("change_at", [0.03, 0.08, 0.13])
@pytest.mark.parametrize(("shift", "scheduler"), [(3.0, "simple"), (8.0, "beta")])
def test_an_early_change_does_not_use_up_the_real_steps(change, change_at, shift, scheduler):
    verdict = Trial(
        comfy_host, Case(0, "flow", shift, "euler", scheduler, 20, 6, 3.0, 1.0, change, change_at)
    ).verdict()
    assert 4 < verdict.calls <= 4 + 4  # cfg 3 needs four, and the change up to four more
    assert verdict.gain > 0
    assert "takes up to four more" in outcome().summary


@on_one_host
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_every_schedule_that_falls_is_forecast(scheduler):
    for shift, steps, name in (
        (1.73, 25, "euler"),
        (3.1, 20, "euler"),
        (3, 8, "euler"),
        (5, 4 if scheduler in ("simple", "sgm_uniform") else 6, "euler"),
        (7, 50, "euler"),
        (8, 30, "uni_pc"),
        (12, 40, "res_multistep"),
    ):
        model = call("ModelSamplingSD3", model=MODELS[True], shift=shift)
        start = {"samples": torch.zeros(1, 3, 32, 32)}
        ours, calls = sample(model, 2, steps=steps, scheduler=scheduler, sampler_name=name, latent_image=start)
        assert (len(calls), bool(ours.isfinite().all())) == (max(3, steps // 2), True), (shift, outcome().summary)


@on_one_host
def test_so_is_ltxs_and_one_whose_steps_are_the_smallest_that_there_are():
    from comfy_extras.nodes_lt import LTXVScheduler

    tiny = torch.cat([1 - torch.arange(10) * 2.0**-24, torch.linspace(0.9, 0, 11)])
    for sigmas in (*(LTXVScheduler.execute(steps, 2.05, 0.95, True, 0.1).args[0] for steps in (30, 60)), tiny):
        full, fewer = (custom(MODELS[True], sigmas=each)["samples"] for each in (sigmas, sigmas[::2]))
        ours = custom(call("NinodesForecastSteps", model=MODELS[True]), sigmas=sigmas)["samples"]
        assert outcome().steps.real == len(sigmas) // 2
        assert distance(ours, full) < distance(fewer, full)


@pytest.mark.parametrize("sampler_name", SAMPLERS)
def test_the_count_and_the_miss_are_true_with_every_sampler(sampler_name):
    """The miss is found again from what a twin of the forecaster answers in place of each real call."""
    asked, model = [], call("NinodesForecastSteps", model=MODELS[True], speed=4)
    network = model.model.diffusion_model
    model.add_wrapper("predict_noise", lambda run, *given: asked.append(network.calls) or run(*given))
    forecaster, forecasts, answers = pack("rocm_ninodes.sampling.forecast").Forecaster, {}, {}

    def denoise(self, x, index, model, own=forecaster.denoise):
        def real(x):
            answers[index] = model(x)
            return answers[index]

        if index:
            twin = copy.copy(self)
            twin._due, twin._changes = math.inf, ()
            forecasts[index] = own(twin, x, index, None)
        return own(self, x, index, real)

    with mock.patch.object(forecaster, "denoise", denoise):
        _, calls = sample(model, sampler_name=sampler_name)
    misses = [(forecasts[n] - each).norm() / each.norm() for n, each in answers.items() if n and n - 1 not in answers]
    steps = outcome().steps
    assert steps.real == len(calls) == network.calls - asked[0]
    assert steps.real + steps.forecast == len(asked)
    assert steps.miss == pytest.approx(float(sum(misses) / len(misses)), rel=1e-4)
    assert any(each.input == "speed" for each in outcome().advice) == (steps.miss > 0.15)


def cached(model, where, skips=lambda count: count > 2 and count % 2):
    """Another pack's step cache, with no telling name. Returns the model, and whether each call was skipped."""
    model, skipped, kept = model.clone(), [], []

    def answer(run, *given, **options):
        skipped.append(bool(skips(len(skipped))))
        if not skipped[-1]:
            kept[:] = [run(*given, **options)]
        return kept[0]

    if where == "function":
        model.set_model_unet_function_wrapper(lambda run, a: answer(run, a["input"], a["timestep"], **a["c"]))
    elif where == "forward":
        own = partial(type(model.model.diffusion_model).forward, model.model.diffusion_model)
        model.add_object_patch("diffusion_model.forward", partial(answer, own))
    elif where == "blocks":  # the layers before and after them still run
        for kind in ("double_block", "single_block"):
            for index in range(len(getattr(model.model.diffusion_model, f"{kind}s"))):

                def block(given, others, first=kind == "double_block" and index == 0):
                    if first:
                        skipped.append(bool(skips(len(skipped))))
                    return given if skipped[-1] else others["original_block"](given)

                model.set_model_patch_replace(block, "dit", kind, index)
    else:
        model.add_wrapper(where, answer)
    return model, skipped


@on_one_host
@pytest.mark.parametrize("where", ["function", "forward", "blocks", "diffusion_model", "apply_model", "predict_noise"])
def test_beside_any_step_cache_it_stops_and_the_count_is_true(flux, where):
    settings = {"node": "NinodesKSampler", "steps": 16, "latent_image": latent(1, 16, 4, 4)}
    model, skipped = cached(flux, where)
    sample(model, 2, **settings)
    steps, sampler = outcome().steps, pack("nodes.run.running").RECENT[-1]
    assert steps.skipped == sampler.steps.skipped == sum(skipped) > 0
    assert steps.real + steps.forecast + sum(skipped) == 16
    if where == "blocks":  # a patch of that kind may also steer
        assert (steps.forecast, "another pack's patch" in outcome().reason) == (0, True)
        return
    if where != "predict_noise":  # which is also asked on the steps that we forecast
        assert steps.real == skipped.count(False)
    assert f"ran on {steps.real} of 16 steps, another node skipped {sum(skipped)}" in outcome().summary
    assert "Keep only one" in outcome().summary

    sample(cached(flux, where, lambda count: False)[0], 2, **settings)
    assert (outcome().steps.real, outcome().steps.skipped, outcome().steps.foreign) == (8, 0, True)
    assert not any(each._forward_pre_hooks for each in flux.model.modules())


@pytest.mark.parametrize("cache", ["EasyCache", "LazyCache"])
@pytest.mark.parametrize("threshold", [0.0, 0.5])
def test_the_steps_that_stocks_caches_skip_are_counted(cache, threshold):
    model, network = call(cache, model=MODELS[True], reuse_threshold=threshold), MODELS[True].model.diffusion_model
    before = network.calls
    inputs = {"positive": prompt(), "negative": prompt(), "latent_image": {"samples": torch.zeros(1, 3, 32, 32)}}
    call("NinodesKSampler", model=call("NinodesForecastSteps", model=model), cfg=1.0, **inputs)
    ran, sampler = network.calls - before, pack("nodes.run.running").RECENT[-1]
    assert (sampler.steps.total, sampler.steps.skipped) == (20, 20 - ran)
    assert (ran < 20) == (threshold > 0)
    assert (f"ran on {ran} of 20" if threshold else "all 20 steps ran") in outcome().summary


@on_one_host
def test_no_patch_of_another_pack_makes_it_crash():
    def with_an_empty_cell():
        def patch(given):
            return given["denoised"] if given else sigma_end

        if not patch:
            sigma_end = 0
        return patch

    class Touchy:
        __slots__ = ()

        def __call__(self, given):
            return given["denoised"]

        def __getattr__(self, name):
            raise KeyError(name)

    def in_halves(run, x, *others):
        return torch.cat([run(half, others[0][:1], *others[1:]) for half in x.split(1)])

    full = sample(MODELS[True])[0]
    for patch in (with_an_empty_cell(), Touchy(), partial(lambda given, sigma_end: given["denoised"], sigma_end="x")):
        (model := MODELS[True].clone()).set_model_sampler_post_cfg_function(patch)
        for node in ("KSampler", "NinodesKSampler"):
            assert error_between(sample(model, 2, node)[0], full) < 1e-5
            assert "another pack's patch may change the guidance" in outcome().reason
    for wrapper in (in_halves, lambda run, *given: (run(*given) + run(*given)) / 2):
        (model := MODELS[True].clone()).add_wrapper("predict_noise", wrapper)
        assert error_between(sample(model, 2)[0], full) < 1e-5
        assert (outcome().steps.forecast, "other pictures" in outcome().summary) == (0, True)


@on_one_host
@pytest.mark.parametrize("flow", MODELS, ids=["flow", "noise"])
@pytest.mark.parametrize(("steps", "speed", "cfg"), [(20, 2, 1.0), (8, 2, 1.0), (20, 1.5, 1.0), (12, 2, 4.0)])
def test_every_sampler_that_it_advises_is_forecast(flow, steps, speed, cfg):
    sample(MODELS[flow], speed, steps=steps, cfg=cfg, sampler_name="euler_ancestral")
    advised = re.split(", | or ", outcome().reason.partition(". Use ")[2])
    assert ("uni_pc" in advised) == (flow and (steps, speed) == (20, 2))
    for name in advised:
        sample(MODELS[flow], speed, steps=steps, cfg=cfg, sampler_name=name)
        assert outcome().steps.forecast > 0


@pytest.mark.parametrize("node", ["KSampler", "NinodesKSampler"])
def test_real_architectures_with_cfg_and_batches_and_nothing_kept(flux, sd15, wan, node):
    for model, shape, width in (
        (flux, (2, 16, 4, 4), 4096),
        (sd15[0], (2, 4, 4, 4), 768),
        (wan, (1, 16, 2, 4, 4), 4096),
    ):
        inputs = {
            "positive": prompt(width),
            "negative": prompt(width, seed=2),
            "latent_image": latent(*shape),
            "cfg": 3.0,
        }
        full, _ = sample(model, node=node, steps=8, **inputs)
        assert error_between(sample(model, 1, node, steps=8, **inputs)[0], full) == 0
        ours, calls = sample(model, 2, node, steps=8, **inputs)
        assert len(calls) == outcome().steps.real == 4
        assert 0 < distance(ours, full) < full.std()  # seeded weights are no denoisers, so this is all that holds
        assert not any(model.wrappers.values())


@on_one_host
def test_runs_and_clones_share_nothing_even_after_cancel(cancel_at_progress):
    model = call("NinodesForecastSteps", model=call("NinodesForecastSteps", model=MODELS[True], speed=2), speed=4)
    with pytest.raises(management.InterruptProcessingException):
        sample(model, seed=9)
    (first, calls), _, (again, _) = sample(model), sample(model, seed=5), sample(model)
    assert (len(calls), error_between(first, again)) == (5, 0)
    assert "the model ran on 5 of 20 steps, and forecasts were" in outcome().summary


def test_masks_partial_denoise_and_two_stages():
    start = sample(MODELS[True], seed=3)[0]
    masked = {"samples": start, "noise_mask": (torch.arange(32) > 15).float().expand(1, 1, 32, 32)}
    for settings in ({"latent_image": masked}, {"latent_image": {"samples": start}, "denoise": 0.5}):
        full, (ours, calls) = sample(MODELS[True], **settings)[0], sample(MODELS[True], 4, **settings)
        assert len(calls) == 5
        assert distance(ours, full) < distance(sample(MODELS[True], steps=5, **settings)[0], full) / 2
    assert distance(sample(MODELS[True], 4, latent_image=masked)[0][..., :16], start[..., :16]) < 1e-6

    def stages(speed, steps):
        common = {"node": "KSamplerAdvanced", "steps": steps}
        first, _ = sample(MODELS[True], speed, end_at_step=steps // 2, return_with_leftover_noise="enable", **common)
        return sample(
            MODELS[True],
            speed,
            latent_image={"samples": first},
            start_at_step=steps // 2,
            add_noise="disable",
            **common,
        )[0]

    assert distance(stages(2, 20), stages(None, 20)) < distance(stages(None, 10), stages(None, 20)) / 2


def test_a_change_of_prompt_control_or_guidance_forces_a_real_step(sd15):
    from comfy.controlnet import ControlBase

    class Control(ControlBase):
        def copy(self):
            self.copy_to(other := Control())
            return other

        def get_control(self, x, sigma, *others):
            acts = self.timestep_range[1] <= sigma[0] <= self.timestep_range[0]
            return {"output": [torch.full((len(x), 320, 4, 4), 0.5 * float(acts))]}

    model, text = sd15[0], prompt(768)
    inputs = {
        "positive": text,
        "negative": prompt(768, seed=2),
        "latent_image": latent(1, 4, 4, 4),
        "cfg": 2.0,
        "steps": 12,
    }
    _, sigmas = sample(model, **inputs)
    early, late = (
        call("ConditioningSetTimestepRange", conditioning=text, start=a, end=b) for a, b in ((0, 0.3), (0.3, 1))
    )
    controlled = [[text[0][0], {"control": Control().set_cond_hint(torch.zeros(1, 3, 8, 8), 1.0, (0.0, 0.3))}]]
    rescaled = model.clone()

    def set_cfg(run, x, sigma, *others):
        run.class_obj.cfg = 2.0 if float(sigma[0]) > sigmas[4] else 1.0
        return run(x, sigma, *others)

    rescaled.add_wrapper("predict_noise", set_cfg)
    assert sigmas[4] not in sample(model, 3, **inputs)[1]
    for each, change in (
        (model, {"positive": early + late}),
        (model, {"positive": controlled}),
        (rescaled, {}),
    ):
        _, calls = sample(each, 3, **inputs | change)
        assert sigmas[4] in calls
        assert 4 < len(calls) <= 8
        assert "each change of prompt or guidance" in outcome().summary


def with_an_unknown_patch_of_stocks(model):
    """As a later ComfyUI may add, whatever it calls its range."""
    scope = {"__name__": "comfy_extras.nodes_of_tomorrow"}
    (model := model.clone()).add_wrapper("apply_model", eval("lambda run, *a, **k: run(*a, **k)", scope))
    return model


def test_stocks_patches_that_have_no_range_are_forecast():
    for name in ("RescaleCFG", "APG"):
        sample(call(name, model=MODELS[False]), 2, cfg=2.0)
        assert outcome().steps.forecast > 0


@on_one_host
@pytest.mark.parametrize(
    ("settings", "alter", "words"),
    [
        ({"sampler_name": "euler_ancestral"}, None, "adds fresh noise"),
        ({"sampler_name": "dpmpp_2m_sde"}, None, "adds fresh noise"),
        ({"sampler_name": "euler_cfg_pp"}, None, "can follow"),
        ({"sampler_name": "gradient_estimation"}, None, "magnifies the errors"),
        ({"sampler_name": "lms"}, None, "magnifies the errors"),
        ({"sampler_name": "deis"}, None, "magnifies the errors"),
        ({"sampler_name": "dpmpp_2m", "steps": 8}, None, "under 15 steps"),
        ({"steps": 3}, None, "at least 3 real steps"),
        ({"steps": 12, "cfg": 6.0}, None, "at cfg 6 needs at least 7 real steps, in a run of 20 or more"),
        ({"sampler_name": "dpmpp_2m", "cfg": 9.0}, None, "above cfg 8"),
        ({"steps": 4, "scheduler": "beta"}, None, "under 6 steps"),
        ({"sampler_name": "uni_pc"}, unshifted, "shift under 2, "),
        ({"sampler_name": "dpmpp_2m", "cfg": 6.0}, unshifted, "shift under 2 at cfg 6"),
        ({"sampler_name": "dpmpp_2m", "cfg": 5.0, "positive": TWO_PROMPTS}, None, "changes in a run at cfg 5"),
        ({}, lambda model: call("PatchModelAddDownscale", model=model), "only some of the steps"),
        ({}, with_an_unknown_patch_of_stocks, "only some of the steps"),
        ({}, lambda model: call("EasyCache", model=model), "skips steps already"),
        ({}, lambda model: call("LazyCache", model=model), "skips steps already"),
    ],
    ids=str,
)
def test_where_it_cannot_work_every_step_runs_and_it_says_why(settings, alter, words):
    model = alter(MODELS[True]) if alter else MODELS[True]
    assert error_between(sample(model, 3, **settings)[0], sample(model, **settings)[0]) == 0
    assert outcome().route == "stock"
    assert words in outcome().reason


@on_one_host
def test_few_steps_run_as_many_as_are_needed_and_a_bad_speed_is_refused():
    full, _ = sample(MODELS[True], steps=6)
    ours, calls = sample(MODELS[True], 6, steps=6)
    assert (len(calls), "more than speed 6 asks for" in outcome().summary) == (3, True)
    assert distance(ours, full) < distance(sample(MODELS[True], steps=3)[0], full)
    with pytest.raises(NinodesError, match="from 1 to 6"):
        call("NinodesForecastSteps", model=MODELS[True], speed=0.5)


def custom(model, guider=None, sigmas=None, start=None, sampler=None):
    guider = guider or call("BasicGuider", model=model, conditioning=prompt())
    sigmas = call("BasicScheduler", model=model, scheduler="simple") if sigmas is None else sigmas
    parts = {"noise": call("RandomNoise"), "sampler": sampler or call("KSamplerSelect", sampler_name="euler")}
    return call(
        "SamplerCustomAdvanced", guider=guider, sigmas=sigmas, latent_image=start or latent(1, 3, 32, 32), **parts
    )[0]


def test_custom_samplers_and_guiders():
    import comfy.samplers

    class Theirs(comfy.samplers.CFGGuider):
        def predict_noise(self, *arguments, **options):
            return super().predict_noise(*arguments, **options)

    model = call("NinodesForecastSteps", model=MODELS[True], speed=4)
    dual = call("DualCFGGuider", model=model, cond1=prompt(), cond2=prompt(), negative=prompt())
    custom(model, guider=dual)
    assert "at cfg 8 needs at least 9" in outcome().summary
    dual.set_cfg(3.0, 2.0)
    for given in ({}, {"guider": dual}, {"sampler": call("SamplerEulerAncestral", eta=0.0)}):
        custom(model, **given)
        assert outcome().steps.real == 5
    (theirs := Theirs(model)).set_conds(prompt(), prompt())
    for given, words in (
        ({"guider": theirs}, "another pack"),
        ({"sigmas": torch.linspace(0.1, 0.9, 13)}, "does not fall"),
    ):
        custom(model, **given)
        assert words in outcome().reason


def test_packed_audio_and_video():
    from comfy.conds import CONDConstant
    from comfy.nested_tensor import NestedTensor

    class Both(torch.nn.Module):
        dtype = torch.float32

        def forward(self, parts, timestep, **others):
            return [part - (3 * part).tanh() * (1 - timestep[0] / 1000) for part in parts]

    plain = trained.trained_model(True, Spectrum())
    plain.model.diffusion_model = Both()
    plain.model.extra_conds = lambda **given: {"latent_shapes": CONDConstant(given["latent_shapes"])}
    start = {"samples": NestedTensor([torch.ones(1, 3, 4, 8, 8), torch.ones(1, 8, 5, 2)])}
    full, ours = (
        custom(each, start=start)["samples"].unbind() for each in (plain, call("NinodesForecastSteps", model=plain))
    )
    fewer = custom(plain, start=start, sigmas=call("BasicScheduler", model=plain, scheduler="simple", steps=10))
    for right, part, other in zip(full, ours, fewer["samples"].unbind(), strict=True):
        assert 0 < distance(part, right) < distance(other, right) / 3
