"""The shipped code objects and their launcher, against a stand-in for the HIP runtime."""

import contextlib
import ctypes
import json
import os
import shutil
import struct

import pytest
import stand_in_hip
import torch
from counting import python_calls
from plain_vaes import CPU, EAGER, hardware

from rocm_ninodes.device.flags import without_miopen
from rocm_ninodes.doctor import findings
from rocm_ninodes.errors import KernelError, NinodesError
from rocm_ninodes.kernels import backends, hip, launch, shipped, trial
from rocm_ninodes.kernels.backends import COMPILED, SHIPPED
from rocm_ninodes.kernels.launch import kernel_status
from rocm_ninodes.kernels.ops import VARIANTS
from rocm_ninodes.operations.attention.fused import FusedAttention
from rocm_ninodes.operations.attention.routing import Router
from rocm_ninodes.operations.linear.fused import FusedLinear
from rocm_ninodes.operations.linear.routing import LinearForms
from rocm_ninodes.store import Store
from rocm_ninodes.tuning.tuner import Tuner

pytestmark = pytest.mark.skipif(os.name == "nt", reason="the stand-in opens the process itself as its library")
STRIX, FP32 = hardware("gfx1151", "cuda"), [each for each in VARIANTS.values() if each.dtype == "fp32"]
ATTENTION = VARIANTS["attention-fp16-128x128x64x0"]


@pytest.fixture
def runtime(monkeypatch, tmp_path):
    """`launched` has each launch, and `devices` each device that was made current. Trials pass but for `verdicts`."""
    made = stand_in_hip.StandIn(lambda *given: made.launched.append(given))
    made.launched, made.devices, made.verdicts = [], [], {}

    def run_each(module, names, arguments, *others):
        return {name: made.verdicts.get((arguments[0], name), {"status": "passed"}) for name in names}

    monkeypatch.setattr(ctypes, "CDLL", made.opener()), monkeypatch.setattr(trial, "run_each", run_each)
    monkeypatch.setattr(torch.cuda, "device", lambda index: contextlib.nullcontext(made.devices.append(index)))
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: stand_in_hip.STREAM, raising=False)
    monkeypatch.setattr(torch.cuda, "_exchange_device", made.devices.append)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", lambda before: None)
    monkeypatch.setattr(launch, "_devices", {}), monkeypatch.setenv("ROCM_NINODES_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(COMPILED, "unavailable_reason", lambda: "Triton is not installed")
    monkeypatch.setattr(findings, "describe", lambda device: STRIX)
    hip.runtime.cache_clear()
    yield made
    hip.runtime.cache_clear()
    made.mapping.close()


@pytest.fixture
def own_triton(runtime, monkeypatch):
    (
        monkeypatch.setattr(COMPILED, "unavailable_reason", lambda: None),
        monkeypatch.setattr(COMPILED, "compiler", lambda: "Triton 3"),
    )
    monkeypatch.setattr(COMPILED, "prepare", lambda *given: {})
    monkeypatch.setattr(COMPILED, "load", lambda each, *where: EAGER[each])


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.setattr(shipped, "FOLDER", shutil.copytree(shipped.FOLDER, tmp_path / "copy"))
    return shipped.FOLDER


def doctor():
    return findings.as_text(findings.examine(CPU))


def test_declared_types_lie_as_each_code_objects_own_metadata_says():
    for name, variant in VARIANTS.items():
        kernel = stand_in_hip.metadata((shipped.FOLDER / f"{name}.hsaco").read_bytes())
        listed = [(each[".value_kind"] == "global_buffer", each[".size"], each[".offset"]) for each in kernel[".args"]]
        assert listed == [(code == "Q", struct.calcsize(code), offset) for code, offset in hip.layout(variant)], name
        assert (kernel[".wavefront_size"], kernel[".group_segment_fixed_size"]) == (hip.WAVE, 0)


def test_a_launch_passes_floats_and_long_integers_whole_on_the_tensors_device(runtime):
    tensors, numbers = (
        [torch.empty(4) for _ in range(6)],
        [0.25, 1, -2, 2**31 - 1, 4, 5, *(2**33 + n for n in range(8))],
    )
    run = shipped.load(ATTENTION, torch.device("cuda", 1))
    run((3, 2, 1), *tensors, *numbers), run((0, 2, 1), *tensors, *numbers)
    assert runtime.launched == [(ATTENTION, (3, 2, 1), [*(each.data_ptr() for each in tensors), *numbers])]
    assert runtime.devices == [1, 1]
    with pytest.raises(struct.error):
        run((3, 2, 1), *tensors, 0.25, 2**31, *numbers[2:])


def test_they_run_without_triton_and_the_doctor_asks_for_none(runtime, caplog):
    assert "Kernels: shipped; not yet tried on this device\n" in doctor()
    with without_miopen(STRIX):  # as ComfyUI has it
        assert list(launch.kernels_for(STRIX, CPU, torch.float32).launches) == FP32
    assert ("Kernels: shipped\n" in doctor(), "Triton" in doctor(), caplog.text) == (True, False, "")
    assert kernel_status(hardware("gfx1100", "cuda"), CPU).running == "none, because Triton is not installed"


@pytest.mark.parametrize("function", ["hipModuleLoadData", "hipModuleGetFunction"])
def test_every_error_of_a_load_is_a_fallback_and_is_not_left_for_torch(runtime, function, caplog):
    for status in (*range(1, 1100), -1):
        runtime.errors[function] = status
        with pytest.raises(NinodesError, match=f"HIP error {status}: an error of the stand-in"):
            shipped.load(ATTENTION, CPU)
        assert runtime.last_error == 0
    assert launch.kernels_for(STRIX, CPU, torch.float32) is None
    (record,) = caplog.records
    assert "does not load (NinodesError: HIP error -1: an error of the stand-in), and Triton is" in record.getMessage()


@pytest.mark.parametrize("status", [1, 2, 209, 700, 719, 999])
def test_an_error_of_a_launch_turns_the_operation_off(runtime, status):
    kernels, runtime.errors["hipModuleLaunchKernel"] = launch.prepared([ATTENTION], STRIX, CPU, print), status
    given = {
        name: torch.ones(1, 1) if "*" in ATTENTION.argument_type(name) else 1 for name in ATTENTION.operation.parameters
    }
    with pytest.raises(KernelError, match=f"HIP error {status}"):
        kernels.run(ATTENTION, **given)
    assert (kernels.launches, runtime.last_error) == ({}, 0)


@pytest.mark.parametrize("fault", ["damaged", "missing", "wrong"])
def test_the_owners_triton_is_next_for_one_that_fails(runtime, own_triton, folder, fault, caplog):
    bad, path = FP32[0], folder / f"{FP32[0].name}.hsaco"
    if fault == "wrong":
        runtime.verdicts["shipped", bad.name] = {"status": "wrong", "reason": "it differs"}
    else:
        path.unlink() if fault == "missing" else path.write_bytes(path.read_bytes()[:-1] + b"!")
    kernels = launch.kernels_for(STRIX, CPU, torch.float32)
    assert [each for each in FP32 if kernels.launches[each] is EAGER[each]] == [bad]
    assert bad.name not in [listed["name"] for listed, _ in runtime.modules[1:]]
    words = {"damaged": "fails its checksum", "missing": "is missing", "wrong": "failed its trial (it differs"}[fault]
    (record,) = caplog.records
    assert ("with Triton, because the shipped" in record.getMessage(), words in record.getMessage()) == (True, True)
    launch._devices.clear()  # as `doctor` finds it
    running, off = kernel_status(STRIX, CPU)
    assert (running.startswith(f"{len(VARIANTS) - 1} shipped and 1 compiled here"), words in running, off) == (
        1,
        1,
        None,
    )


@pytest.mark.parametrize("change", [None, "[]", "{", {"source_sha256": "0"}, {"kernels": [{"file": 1}]}])
def test_a_manifest_that_is_damaged_or_of_other_source_loads_nothing(runtime, folder, change):
    path = folder / "manifest.json"
    if change is None:
        path.unlink()
    else:
        path.write_text(change if isinstance(change, str) else json.dumps(json.loads(path.read_bytes()) | change))
    assert (launch.kernels_for(STRIX, CPU, torch.float32), runtime.modules) == (None, [None])
    assert "install the pack again, and Triton is not installed" in doctor()


def test_without_a_loaded_runtime_none_is_opened(runtime):
    runtime.mapping.close()
    assert SHIPPED.unavailable_reason() == "torch has loaded no HIP runtime"


def test_a_warm_attention_call_with_its_launches_makes_few_python_calls(runtime, monkeypatch, tmp_path):
    def stock(q, k, v, heads, **options):
        raise AssertionError

    monkeypatch.setenv("ROCM_NINODES_KERNELS", "force"), monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    router = Router(Tuner(Store(tmp_path / "races"), CPU), FusedAttention(STRIX, CPU), lambda attention: True)
    attend, given = router.override(), torch.zeros(3, 2, 1024, 1280, dtype=torch.float16).unbind()
    attend(stock, *given, 20)
    launches = []
    monkeypatch.setattr(hip.runtime(), "hipModuleLaunchKernel", lambda *arguments: launches.append(1))
    assert python_calls(attend, stock, *given, 20) <= 150
    assert len(launches) == 3


@pytest.mark.parametrize("rows", [1, 1024])
def test_so_does_a_warm_linear_layer(runtime, monkeypatch, rows):
    monkeypatch.setenv("ROCM_NINODES_KERNELS", "force"), monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    x, weight = torch.zeros(rows, 1024, dtype=torch.float16), torch.zeros(1024, 1024, dtype=torch.float16)
    launches = []
    with torch.no_grad(), LinearForms(Tuner(None, CPU), FusedLinear(STRIX, CPU), {}):
        torch.nn.functional.linear(x, weight)
        monkeypatch.setattr(hip.runtime(), "hipModuleLaunchKernel", lambda *arguments: launches.append(1))
        assert python_calls(torch.nn.functional.linear, x, weight) < 100
    assert len(launches) == 1


def test_under_an_override_of_the_gpus_name_every_message_says_to_unset_it(runtime, monkeypatch):
    hidden = hardware("gfx1100", "cuda")
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "11.0.0"), monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    (
        monkeypatch.delattr(COMPILED, "unavailable_reason"),
        monkeypatch.setattr(backends, "missing_tool", lambda: "install Triton"),
    )
    monkeypatch.setattr(findings, "describe", lambda device: hidden)
    steps = [advice["text"] for advice in findings.examine(CPU)["advice"] if advice["step"]]
    assert launch.kernels_for(hidden, CPU, torch.float32) is None
    for message in (*steps, launch.reason_for(FP32, hidden, CPU)):
        assert ("HSA_OVERRIDE_GFX_VERSION" in message, "unset it" in message) == (True, True), message
        assert ("Triton" in message, "PROFILE" in message) == (False, False)
