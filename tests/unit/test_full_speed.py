"""Staying awake on Windows, and noticing a run that has slowed."""

import ctypes
import random
from types import SimpleNamespace

import pytest
from plain_vaes import hardware

from rocm_ninodes.device.awake import staying_awake
from rocm_ninodes.sampling.slowdown import Pass, slowdown


@pytest.mark.parametrize(("arch", "expected"), [("gfx1151", [0x80000003, 0x80000000]), ("gfx1100", [])])
def test_windows_is_asked_on_a_gfx1151_and_released_however_the_work_ends(arch, expected, monkeypatch):
    asked = []
    kernel32 = SimpleNamespace(SetThreadExecutionState=lambda flags: asked.append(flags.value))
    monkeypatch.setattr(ctypes, "windll", SimpleNamespace(kernel32=kernel32), raising=False)
    with pytest.raises(KeyboardInterrupt), staying_awake(hardware(arch, "cuda")):
        raise KeyboardInterrupt
    assert asked == expected


def passes(*seconds):
    return [Pass("the same", step, time) for step, time in enumerate(seconds, 1)]


def test_it_says_when_equal_passes_became_slower_and_by_how_much():
    assert slowdown(passes(9, 3, 3, 3, 12, 12, 11, 3)) == (5, 18, 4, 26)
    assert slowdown(passes(70, 64, 64, 250)).step == 4


@pytest.mark.parametrize(
    "run",
    [passes(60, 3, 3, 3), passes(3, 3, 30, 3, 3), passes(0.1, 0.1, 0.4, 0.4), passes(*range(30, 41)), []],
    ids=["a first step's races", "a hiccup", "a short run", "a little warmer", "no pass"],
)
def test_these_are_no_slowdown(run):
    assert slowdown(run) is None


@pytest.mark.parametrize("seed", range(30))
def test_any_mix_of_passes_sets_it_off_only_if_the_device_slows(seed):
    draw = random.Random(seed)
    costs = {work: draw.uniform(2, 20) for work in range(draw.randint(1, 3))}
    run = [Pass(work, 1, cost * draw.uniform(1, 4)) for work, cost in costs.items()]
    steps = [step for step in range(2, 30) if step in (2, 15, 16) or draw.random() < 0.6]  # the others are forecast
    for step in steps:
        works = list(costs) if step == 2 else draw.choices(list(costs), k=draw.randint(1, 2))
        run += [Pass(work, step, costs[work] * draw.uniform(1, 1.2)) for work in works]
    assert slowdown(run) is None
    assert slowdown(one._replace(seconds=one.seconds * (4 if one.step >= 15 else 1)) for one in run).step == 15
