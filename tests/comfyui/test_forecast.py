"""Forecast steps in the real samplers. Quality is judged on a denoiser in closed form."""

import types

import pytest
import torch
from comfy_host import NinodesError, call, error_between, latent, management, on_one_host, pack, prompt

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
    return next(each for each in reversed(pack("nodes.run").RECENT) if each.node == "NinodesForecastSteps.sample")


@pytest.mark.parametrize("flow", MODELS, ids=["flow", "noise"])
@pytest.mark.parametrize("scheduler", ["simple", "karras", "exponential", "beta", "linear_quadratic"])
@pytest.mark.parametrize(
    "sampler_name", ["euler", "heun", "dpm_2", "dpmpp_2m", "uni_pc", "res_multistep", "ipndm", "lms"]
)
@on_one_host
def test_it_is_never_worse_than_fewer_steps(flow, scheduler, sampler_name):
    settings = {"sampler_name": sampler_name, "scheduler": scheduler}
    full, whole = sample(MODELS[flow], **settings)
    for speed in (2, 5):
        ours, calls = sample(MODELS[flow], speed, **settings)
        if sampler_name == "uni_pc" and not flow:
            assert (distance(ours, full), "uni_pc does better" in outcome().reason) == (0, True)
            continue
        fewer, _ = sample(MODELS[flow], steps=20 // speed, **settings)
        assert len(calls) == len(whole) // speed
        lucky = (flow, scheduler, sampler_name, speed) == (False, "exponential", "res_multistep", 5)  # the docs name it
        assert distance(ours, full) < distance(fewer, full) * (1.2 if lucky else 1)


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
        assert len(calls) == outcome().figures["real"] == 4
        assert 0 < distance(ours, full) < full.std()  # seeded weights are no denoisers, so this is all that holds
        assert not any(model.wrappers.values())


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
        call("ConditioningSetTimestepRange", conditioning=text, start=a, end=b) for a, b in ((0, 0.37), (0.37, 1))
    )
    controlled = [[text[0][0], {"control": Control().set_cond_hint(torch.zeros(1, 3, 8, 8), 1.0, (0.0, 0.37))}]]
    sigma_end, ranged, rescaled = (
        model.get_model_object("model_sampling").percent_to_sigma(0.37),
        model.clone(),
        model.clone(),
    )
    ranged.set_model_sampler_post_cfg_function(lambda given: given["denoised"] * (1 + (given["sigma"][0] < sigma_end)))

    def set_cfg(run, x, sigma, *others):
        run.class_obj.cfg = 2.0 if float(sigma[0]) > sigmas[5] else 1.0
        return run(x, sigma, *others)

    rescaled.add_wrapper("predict_noise", set_cfg)
    assert sigmas[5] not in sample(model, 3, **inputs)[1]
    for each, change in (
        (model, {"positive": early + late}),
        (model, {"positive": controlled}),
        (ranged, {}),
        (rescaled, {}),
    ):
        _, calls = sample(each, 3, **inputs | change)
        assert sigmas[5] in calls
        assert len(calls) == 4
        assert outcome().choices == {"changes of prompt or guidance": 1}


@pytest.mark.parametrize(
    ("settings", "alter", "words"),
    [
        ({"sampler_name": "euler_ancestral"}, None, "adds fresh noise"),
        ({"sampler_name": "dpmpp_2m_sde"}, None, "adds fresh noise"),
        ({"sampler_name": "euler_cfg_pp"}, None, "can follow"),
        ({"steps": 3}, None, "at least 3 real steps"),
        ({}, lambda model: call("EasyCache", model=model), "skips steps already (easycache)"),
        ({}, lambda model: call("LazyCache", model=model), "skips steps already"),
    ],
    ids=str,
)
def test_where_it_cannot_work_every_step_runs_and_it_says_why(settings, alter, words):
    model = alter(MODELS[True]) if alter else MODELS[True]
    assert error_between(sample(model, 3, **settings)[0], sample(model, **settings)[0]) == 0
    assert outcome().route == "stock"
    assert words in outcome().reason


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
    for given in ({}, {"guider": dual}, {"sampler": call("SamplerEulerAncestral", eta=0.0)}):
        custom(model, **given)
        assert outcome().figures["real"] == 5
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
