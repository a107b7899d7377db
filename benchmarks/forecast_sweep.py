"""Forecast steps against as many plain steps, over seeded mixes of model, sampler, schedule, speed and mid-run change.

The models are denoisers in closed form, so that a case takes a tenth of a second through ComfyUI's real samplers.
"""

import math
import random
from dataclasses import dataclass
from statistics import mean, median
from typing import Any, NamedTuple

import torch
from torch import Tensor

SAMPLERS = ("euler", "dpmpp_2m", "res_multistep", "uni_pc", "uni_pc_bh2", "heun", "dpm_2", "exp_heun_2_x0")
SCHEDULERS = (
    *("simple", "sgm_uniform", "karras", "exponential", "ddim_uniform", "beta", "normal", "linear_quadratic"),
    "kl_optimal",
)
HELD_OUT = range(1_000_000, 1_001_500)
"""The method was tuned on lower seeds."""
_TWO_CALLS = ("heun", "dpm_2", "exp_heun_2_x0")
_SHAPE = (1, 3, 32, 32)
_PATCH, _MODES = 12, 6


@dataclass(frozen=True)
class Case:
    """One run."""

    seed: int
    kind: str
    """"flow", or the `sampling` of stock's ModelSamplingDiscrete."""
    shift: float
    sampler: str
    scheduler: str
    steps: int
    speed: float
    cfg: float
    denoise: float
    change: str | None
    """"prompt" is announced by the conditioning. "cfg" is set by a wrapper when its time comes."""
    change_at: float


class Verdict(NamedTuple):
    """Of one case. The errors are root mean squares against the full run."""

    calls: int
    whole: int
    forecast: float
    fewer: float

    @property
    def gain(self) -> float:
        """In dB, over as many plain steps."""
        return 20 * math.log10(max(self.fewer, 1e-9) / max(self.forecast, 1e-9))


def draw(seed: int) -> Case:
    """The case of a seed."""
    pick = random.Random(seed)
    return Case(
        seed,
        pick.choice(["flow", "flow", "flow", "eps", "eps", "v_prediction"]),
        pick.choice([1.0, 3.0, 3.16, 5.0, 8.0]),
        pick.choice(SAMPLERS),
        pick.choice(SCHEDULERS),
        pick.choice([6, 8, 12, 15, 20, 20, 25, 30, 40, 50]),
        pick.choice([1.3, 1.5, 2, 2, 3, 4, 5, 6]),
        pick.choice([1.0, 1.0, 3.0, 6.0]),
        pick.choice([1.0, 1.0, 1.0, 0.6]),
        pick.choice([None, None, "prompt", "cfg"]),
        pick.choice([pick.uniform(0.02, 0.15), pick.uniform(0.15, 0.9)]),
    )


class Mixture(torch.nn.Module):
    """The ideal denoiser for patches from a mixture of Gaussians, from coarse to fine, that the prompt moves.

    Its output is rounded to 16 bits, as a real model's is.
    """

    dtype = torch.float32

    def __init__(self, sampling: Any, flow: bool, seed: int) -> None:
        super().__init__()
        self._sampling, self._flow, self.calls = [sampling], flow, 0  # in a list, so that it is no layer of this
        generator, patches = torch.Generator().manual_seed(seed), math.prod(_SHAPE) // _PATCH
        scale = 0.1 * (0.98 * torch.rand(patches, 1, 1, generator=generator) + 0.02) ** -1.1
        self._means = scale * torch.randn(patches, _MODES, _PATCH, generator=generator) * 0.6
        self._variance = (scale * (0.4 + torch.rand(patches, 1, _PATCH, generator=generator))) ** 2

    def forward(self, x: Tensor, timestep: Tensor, context: Tensor, transformer_options: Any, **others: Any) -> Tensor:
        """`[B, 3, 32, 32]` to the same, in the terms of the model's sampling."""
        self.calls += 1
        sampling, sigma = self._sampling[0], transformer_options["sigmas"][:1]
        x = x / sampling.calculate_input(sigma, torch.ones(1))
        alpha = 1 - 0.99 * sigma if self._flow else 1
        lean = context[:, 0, :_MODES].view(-1, 1, _MODES)
        means = self._means * (1 + 0.1 * lean.unsqueeze(-1))
        spread = alpha**2 * self._variance + sigma**2
        offset = x.view(len(x), -1, 1, _PATCH) - alpha * means
        shares = (0.5 * lean - (offset.square() / spread).sum(-1) / 2).softmax(-1).unsqueeze(-1)
        picture = (shares * (means + alpha * self._variance / spread * offset)).sum(2).view_as(x)
        zero = sampling.calculate_denoised(sigma, torch.zeros_like(x), x)
        unit = sampling.calculate_denoised(sigma, torch.ones(1), torch.zeros(1))
        return torch.as_tensor((picture - zero) / unit).to(torch.bfloat16 if self._flow else torch.float16).float()


class Trial:
    """A case in the real nodes. `host` is the tests' `comfy_host`."""

    def __init__(self, host: Any, case: Case) -> None:
        self._host, self._case, flow = host, case, case.kind == "flow"
        model = host.pack("nodes.probe.trained").trained_model(flow, torch.nn.Identity())
        if flow:
            model = host.call("ModelSamplingSD3", model=model, shift=case.shift)
        else:
            model = host.call("ModelSamplingDiscrete", model=model, sampling=case.kind)
        sampling = model.get_model_object("model_sampling")
        self._model, self._denoiser = model, Mixture(sampling, flow, case.seed)
        model.model.diffusion_model = self._denoiser
        self._positive = host.prompt(8, seed=case.seed)
        if case.change == "prompt":
            ranges = ((self._positive, 0.0, case.change_at), (host.prompt(8, seed=case.seed + 1), case.change_at, 1.0))
            self._positive = []
            for text, start, end in ranges:
                self._positive += host.call("ConditioningSetTimestepRange", conditioning=text, start=start, end=end)
        if case.change == "cfg":
            level = sampling.percent_to_sigma(case.change_at)

            def set_cfg(run: Any, x: Tensor, sigma: Tensor, *others: Any) -> Any:
                run.class_obj.cfg = case.cfg if float(sigma[0]) > level else 4.0 if case.cfg == 1 else 1.0
                return run(x, sigma, *others)

            model.add_wrapper("predict_noise", set_cfg)

    def sample(self, steps: int, speed: float | None = None, noise: int = 0) -> tuple[Tensor, int]:
        """The latent, and how often the guider ran the model."""
        host, case, calls = self._host, self._case, []
        model = host.call("NinodesForecastSteps", model=self._model, speed=speed) if speed else self._model.clone()

        def counted(run: Any, *given: Any) -> Any:
            calls.append(1)
            return run(*given)

        model.add_wrapper("calc_cond_batch", counted)
        start = self._denoiser._means[:, 0].reshape(_SHAPE) if case.denoise < 1 else torch.zeros(_SHAPE)
        settings = {"seed": case.seed + noise, "steps": steps, "cfg": case.cfg, "denoise": case.denoise}
        names = {"sampler_name": case.sampler, "scheduler": case.scheduler}
        conds = {"positive": self._positive, "negative": host.prompt(8, seed=case.seed + 2)}
        result = host.call("KSampler", model=model, latent_image={"samples": start}, **settings, **names, **conds)
        return result["samples"], len(calls)

    def plain_steps(self, calls: int) -> int:
        """As many as make these calls, or one call more."""
        return calls // 2 + 1 if self._case.sampler in _TWO_CALLS else calls

    def verdict(self, noise: int = 0) -> Verdict:
        """The full run, the forecast one, and one of as many plain steps. Each `noise` gives another picture."""
        case = self._case
        (full, whole), (ours, calls) = (self.sample(case.steps, speed, noise) for speed in (None, case.speed))
        fewer = full if calls == whole else self.sample(min(self.plain_steps(calls), case.steps), None, noise)[0]
        return Verdict(calls, whole, *(float((result - full).square().mean().sqrt()) for result in (ours, fewer)))


def sweep(host: Any) -> list[dict[str, Any]]:
    """A row for each sampler. A case that loses is run again on other noise, which tells bad luck from a bad plan."""
    gains: dict[str, list[float]] = {name: [] for name in SAMPLERS}
    again: dict[str, dict[int, float]] = {name: {} for name in SAMPLERS}
    for case in map(draw, HELD_OUT):
        verdict = (trial := Trial(host, case)).verdict()
        if verdict.calls < verdict.whole:
            gains[case.sampler].append(verdict.gain)
            if not verdict.gain >= 0:
                again[case.sampler][case.seed] = round(mean(trial.verdict(noise).gain for noise in range(1, 9)), 1)
    return [
        {"sampler": name, "forecast": len(found), "median gain": round(median(found), 1)}
        | {"least gain": round(min(found), 1), "losses, with their mean gain on 8 other pictures": again[name]}
        for name, found in gains.items()
    ]
