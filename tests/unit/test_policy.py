import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from places import ROOT
from plain_vaes import CPU, GB, hardware

from rocm_ninodes import hardware as detection
from rocm_ninodes.device import meter
from rocm_ninodes.errors import NinodesError, NonFiniteError
from rocm_ninodes.latents import check_layout, check_values, diagnosed
from rocm_ninodes.policy import Policy, policy_for, requested_dtype
from rocm_ninodes.sampling.headroom import batch_factor
from rocm_ninodes.sampling.watch import StepWatch
from rocm_ninodes.vae.blending import blend_arguments, stock_tile

TUNED = Policy("gfx1151", GB, GB, True)


def detected(monkeypatch, arch, total, free, host, dedicated=None):
    properties = SimpleNamespace(
        name="GPU", gcnArchName=arch, major=9, minor=0, pci_domain_id=0, pci_bus_id=1, pci_device_id=0
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free * GB, total * GB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 0)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 0)
    monkeypatch.setattr(
        detection.psutil, "virtual_memory", lambda: SimpleNamespace(total=host * GB, available=(host - 2) * GB)
    )
    monkeypatch.setattr(detection, "limited", lambda *sizes: sizes)
    if dedicated:
        monkeypatch.setattr(detection, "_dedicated_memory", lambda properties: dedicated * GB)
    return policy_for(detection.describe(torch.device("cuda", 0)), {})


@pytest.mark.parametrize(
    ("machine", "profile", "available", "shared"),
    [
        (("gfx1151:xnack-", 120, 120, 102), "gfx1151", 100, True),  # counted once
        (("gfx1151", 62, 120, 124), "gfx1151", 62, True),  # more free than total
        (("gfx1151", 96, 90, 32), "gfx1151", 90, False),  # a BIOS carve-out
        (("gfx1151", 64, 60, 62, 64), "gfx1151", 60, False),  # one that only the driver tells of
        (("gfx1100", 24, 20, 64), "generic", 20, False),
        (("NVIDIA H100", 80, 70, 32), "generic", 70, False),
    ],
)
def test_the_device_decides_the_profile_and_the_budget(monkeypatch, machine, profile, available, shared):
    policy = detected(monkeypatch, *machine)
    assert (policy.profile, policy.budget, policy.shared) == (profile, int(0.8 * available * GB), shared)


def test_the_environment_overrides_profile_and_budget():
    policy = policy_for(hardware(), {"ROCM_NINODES_PROFILE": " GFX1151 ", "ROCM_NINODES_MEMORY_GB": "1.5"})
    assert (policy.tuned, policy.budget, policy.room(GB)) == (True, 1.5 * GB, 0.5 * GB)
    assert policy.vae_dtype("auto", torch.bfloat16) == torch.float32
    assert policy.vae_dtype("fp16", torch.bfloat16) == torch.float16
    assert policy_for(hardware(), {}).vae_dtype("auto", torch.bfloat16) == torch.bfloat16


@pytest.mark.parametrize("setting", ["PROFILE=fast", "MEMORY_GB=lots", "MEMORY_GB=0", "MEMORY_GB=nan", "MEMORY_GB=inf"])
def test_a_bad_variable_is_named(setting):
    name, value = f"ROCM_NINODES_{setting}".split("=")
    with pytest.raises(NinodesError, match=f"{name} is '{value}'"):
        policy_for(hardware(), {name: value})


def test_an_unknown_precision_lists_the_choices():
    with pytest.raises(NinodesError, match="auto, fp32, bf16, fp16"):
        requested_dtype("fp8")


FLAGS = """
import contextlib, itertools, os, torch
from rocm_ninodes.device.flags import strict_math
b = torch.backends
SETUPS = ["pass", "b.cuda.matmul.allow_tf32 = True", "b.cudnn.allow_tf32 = False", "b.fp32_precision = 'tf32'",
    "b.cuda.matmul.fp32_precision = 'tf32'", "b.cudnn.conv.fp32_precision = 'ieee'",
    "torch.set_float32_matmul_precision('medium')", "b.cuda.matmul.allow_fp16_accumulation = True",
    "b.cuda.allow_fp16_bf16_reduction_math_sdp(True)"]
READS = ["b.cuda.matmul.allow_tf32", "b.cudnn.allow_tf32", "b.cuda.matmul.allow_fp16_accumulation",
    "b.cuda.matmul.allow_bf16_reduced_precision_reduction", "b.cuda.fp16_bf16_reduction_math_sdp_allowed()",
    "b.cuda.matmul.fp32_precision", "b.cudnn.conv.fp32_precision", "b.mkldnn.matmul.fp32_precision",
    "torch.get_float32_matmul_precision()", "b.fp32_precision"]
def read(text):
    try:
        return eval(text)
    except RuntimeError:
        return "raises"
for setup in SETUPS + SETUPS[::-1]:  # each on top of the last, so that the two interfaces get mixed
    exec(setup)
    before = list(map(read, READS))
    with contextlib.suppress(KeyboardInterrupt), strict_math():
        during = list(map(read, READS))
        raise KeyboardInterrupt
    assert during[:9] == [False] * 5 + ["ieee"] * 3 + ["highest"], (setup, during)
    assert list(map(read, READS)) == before, (setup, before, list(map(read, READS)))
"""


def test_math_flags_are_strict_during_a_run_and_restored_under_either_interface():
    result = subprocess.run([sys.executable, "-c", FLAGS], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_headroom_is_one_and_a_half_estimates_but_never_evicts_weights():
    full, least = (300, 500), (150, 250)  # a constant of a third
    factor = batch_factor(TUNED, full, least, 1e9)
    assert full[0] + (factor - 1) * 200 == 1.5 * full[0]
    assert batch_factor(TUNED, full, least, 170) == pytest.approx(1.2)
    assert batch_factor(TUNED, full, least, 10) == batch_factor(TUNED, (5, 5), (5, 5), 1e9) == 1
    assert batch_factor(Policy("generic", GB, GB, True), full, least, 1e9) == 1


def test_stock_gets_tiles_only_when_asked_or_short_of_memory():
    pixels = 2048**2
    assert stock_tile(TUNED, GB / 2, pixels, 0, 0, False) == 0
    assert stock_tile(TUNED, 99 * GB, pixels, 0, 320, False) == 320
    assert [stock_tile(TUNED, n * GB, pixels, 0, 0, False) for n in (2, 7, 16, 9999)] == [1024, 768, 512, 128]
    assert stock_tile(TUNED, 64 * GB, pixels, 0, 640, True) == 256


@given(*[st.integers(0, 4096)] * 4, st.sampled_from([1, 8, 16, 32, 64]), st.sampled_from([4, 8]))
def test_blended_tiles_always_advance(tile, overlap, frames, frame_overlap, scale, frame_scale):
    arguments = blend_arguments(tile, overlap, frames, frame_overlap, scale, frame_scale)
    assert arguments["tile_x"] // 2 > arguments["overlap"] >= 0
    assert arguments["tile_t"] > arguments["overlap_t"] >= 1


def test_latent_errors_name_their_cause():
    with pytest.raises(NinodesError, match=r"4 channels \(as in SD1.5.*16 channels \(as in Flux"):
        check_layout((1, 4, 8, 8), 16, 2, "VAE")
    with pytest.raises(NinodesError, match="neither an image"):
        check_layout((1, 4, 8), 4, 2, "VAE")
    with pytest.raises(NinodesError, match="Batch item 2"):
        check_values(torch.tensor([[0], [1], [-torch.inf]]), "latent", "")
    with pytest.raises(IndexError), diagnosed((1, 4, 8, 8), 4, 2, "VAE"):
        raise IndexError


def test_the_meter_sees_memory_that_is_gone_again(monkeypatch):
    readings, polled = iter([100, 164, 120]), threading.Event()

    def in_use():
        if (now := next(readings, None)) is None:
            polled.set()
        return now or 100

    monkeypatch.setattr(meter, "_gauge", lambda device: in_use)
    with meter.measure(CPU) as reading:
        assert polled.wait(30)
    assert reading.peak_bytes == 64
    assert reading.seconds >= 2 * meter._POLL_SECONDS


def test_a_gpu_verdict_is_read_only_once_it_has_arrived():
    arrived, watch = [], StepWatch()
    event = SimpleNamespace(query=lambda: bool(arrived), synchronize=lambda: arrived.append(True))
    watch._pending.append(("step 1", torch.tensor(False), event))
    watch.note("step 2", torch.tensor(torch.nan))
    assert not arrived
    with pytest.raises(NonFiniteError, match="step 1"):
        watch.note("the end", torch.zeros(1), wait=True)
