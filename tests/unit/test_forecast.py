import gc
import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from plain_vaes import noise
from torch.utils._python_dispatch import TorchDispatchMode

from rocm_ninodes.sampling.advice import likeness, speed_advice
from rocm_ninodes.sampling.forecast import Forecaster
from rocm_ninodes.sampling.needs import Needs
from rocm_ninodes.sampling.schedule import Schedule, allowed_calls


def schedule_of(steps, flow=True, start=1.0, end=0.0, power=1.0):
    places = (end + (start - end) * (1 - step / steps) ** power for step in range(steps + 1))
    times = [3 * place / (1 + 2 * place) for place in places]
    schedule = Schedule(times if flow else [time / (1.01 - time) for time in times], flow, 0.75 if flow else 3.0)
    return schedule.rehearsed(lambda denoise, x: euler(schedule, denoise, x.double()))


def euler(schedule, denoise, x):
    for sigma, after in zip(schedule.sigmas, schedule.sigmas[1:], strict=False):
        picture = denoise(x, sigma)
        x = picture + after / sigma * (x - picture)
    return x


def forecast(schedule, model, x, calls, changes=(), unforeseen=(), **options):
    forecaster, ran = Forecaster(schedule, calls, changes, **options), []

    def denoise(x, sigma):
        step = schedule.sigmas.index(sigma)
        former = (lambda x: ran.append(step) or model(x, sigma, True)) if step in (*changes, *unforeseen) else None
        return forecaster.denoise(x, step, lambda x: ran.append(step) or model(x, sigma), former)

    result, remainder = euler(schedule, denoise, x), forecaster.remainder()
    return result if remainder is None else result + remainder, ran, forecaster


@given(
    steps=st.integers(4, 120),
    speed=st.floats(1.05, 6),
    flow=st.booleans(),
    start=st.sampled_from([1.0, 0.6]),
    end=st.sampled_from([0.0, 0.3]),
    power=st.sampled_from([0.6, 1, 2]),
)
def test_any_schedule_uses_its_calls_and_no_more(steps, speed, flow, start, end, power):
    calls = allowed_calls(steps, speed, 3)
    result, ran, _ = forecast(schedule_of(steps, flow, start, end, power), lambda x, sigma: x.tanh(), noise(4), calls)
    assert len(ran) == calls == max(3, math.floor(steps / speed + 1e-6))
    assert ran[0] == 0
    assert result.isfinite().all()


@given(changes=st.sets(st.integers(1, 19), max_size=8), calls=st.integers(3, 12))
def test_a_change_and_the_call_before_it_are_real_and_use_up_no_others(changes, calls):
    _, ran, _ = forecast(schedule_of(20), lambda x, sigma: x.tanh(), noise(4), calls, changes)
    assert changes | {step - 1 for step in changes} <= set(ran)
    assert calls <= len(ran) <= calls + 2 * len(changes)


@pytest.mark.parametrize("at", range(1, 20))
def test_an_unforeseen_change_is_asked_both_ways_and_costs_no_more_error_than_none(at):
    schedule, (a, b, jump, x) = schedule_of(20), noise(4, 50).double()

    def model(x, sigma, formerly=False, size=0):
        level = a + size * jump * (sigma <= schedule.sigmas[at] and not formerly)
        return x - sigma * (level + b * schedule.axis(sigma) ** 2)

    errors = []
    for each in (model, partial(model, size=5)):
        result, ran, forecaster = forecast(schedule, each, x, 4, unforeseen={at})
        errors.append(result - euler(schedule, each, x))
        assert ran.count(at) == 1 + forecaster.repeats == (1 if at - 1 in ran else 2)
    assert torch.allclose(*errors)


@pytest.mark.parametrize("flow", [True, False])
def test_hindsight_makes_a_straight_velocity_exact_up_to_the_last_real_step(device, flow):
    schedule, (a, b, x) = schedule_of(20, flow, end=0.2), noise(3, 50).double().to(device)
    seen = []

    def model(x, sigma):
        seen.append(x)
        return schedule.gain(sigma) * x - schedule.time(sigma) * (a + b * schedule.axis(sigma))

    full = euler(schedule, model, x)
    path, seen = seen, []
    result, ran, forecaster = forecast(schedule, model, x, 5)
    # The model is asked before the correction that its own answer allows, so only the last gap's damping is left.
    assert 0 < (seen[-1] - path[ran[-1]]).abs().max() < 0.05
    assert (result - full).abs().max() < 0.4 * (result - forecaster.remainder() - full).abs().max()


def test_a_mask_keeps_corrections_out_and_each_packed_part_is_judged_alone():
    schedule, mask = schedule_of(12, end=0.3), (torch.arange(1000) % 2).float()

    def model(x, sigma):
        return torch.cat([x[:990] * 0 + 1, (x[990:] * 0 + 1) * math.sin(20 * sigma)])

    whole, parts = (forecast(schedule, model, noise(1000), 6, parts=each, mask=mask)[2] for each in ((), (990, 10)))
    assert whole.miss() < 0.2 < 0.8 < parts.miss()
    assert not whole.remainder()[::2].any()
    assert whole.remainder()[1::2].any()


def test_it_keeps_four_latents_and_touches_each_a_few_times_a_step():
    class Counting(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += not func.is_view
            return func(*args, **kwargs or {})

    schedule, x = schedule_of(50), noise(12345)
    with Counting() as ours:
        _, ran, forecaster = forecast(schedule, lambda x, sigma: x, x, 25)
    del _
    gc.collect()
    held = [each for each in gc.get_objects() if type(each) is torch.Tensor and each.numel() == 12345 and each is not x]
    assert (len(held), len(ran), forecaster.repeats) == (4, 25, 0)
    assert ours.count < 25 * 50


def test_the_advice_names_the_next_speed_that_makes_a_difference():
    assert len({likeness(miss) for miss in (0.05, 0.2, 0.5, math.nan, None)}) == 4
    uni_pc = Needs(calls=8, steps=20, speed=2.0, per_change=0, spacing_weight=0)
    advised = [speed_advice(miss, 5, 20, uni_pc) for miss in (0.05, None, 0.2, math.nan)]
    assert [advice and advice.value for advice in advised] == [None, None, 2, 2]
    assert advised[2].text == "For a closer picture, set speed to 2. The model then runs 2 more times."
    assert speed_advice(0.5, 2, 20, uni_pc).value == 1
