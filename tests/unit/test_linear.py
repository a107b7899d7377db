"""The forms of a linear layer, and the choice among them. The kernel's reference stands in for it here."""

import importlib.util
import os
import subprocess
import sys

import linear_counts
import pytest
import torch
from counting import python_calls
from forcing import prefer
from hypothesis import given
from hypothesis import strategies as st
from places import ROOT, lacks
from plain_vaes import CPU, EAGER, hardware, noise
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from rocm_ninodes.kernels import backends, launch
from rocm_ninodes.kernels.operation import MOST_SMALL_BYTES
from rocm_ninodes.operations.attention.fused import LAUNCH_FLOPS
from rocm_ninodes.operations.linear import forms
from rocm_ninodes.operations.linear.forms import FUSED, FUSED_ORDERS, PLAIN
from rocm_ninodes.operations.linear.fused import FusedLinear
from rocm_ninodes.operations.linear.routing import LinearForms, Quantized
from rocm_ninodes.store import Store
from rocm_ninodes.tuning import tuner

needs_triton = pytest.mark.skipif(lacks("Triton", importlib.util.find_spec("triton")), reason="Triton is optional")


class Products(TorchDispatchMode):
    """The bytes between the weight's rows, in each product."""

    def __init__(self):
        super().__init__()
        self.strides = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.__name__.startswith(("mm", "addmm")):
            self.strides.append(args[-1].stride(1) * args[-1].itemsize)
        return func(*args, **kwargs or {})


class Scaled(torch.Tensor):
    """A weight that is its `stored` values times their scale."""

    __torch_function__ = torch._C._disabled_torch_function_impl


def scaled(outputs, inputs):
    stored = (noise(outputs, inputs) * 40).to(torch.float8_e4m3fn), torch.tensor(0.125)
    weight = (stored[0].float() * stored[1]).bfloat16().as_subclass(Scaled)
    weight.stored = stored
    return weight


@pytest.fixture
def mode(monkeypatch, tmp_path):
    """`launched` has each launch's variant, and `dequantized` each weight that was."""

    def load(variant, *where):
        return lambda *arguments: made.launched.append(variant.name) or EAGER[variant](*arguments)

    def quantized(weight):
        def dequantize():
            made.dequantized.append(weight)
            return weight.as_subclass(torch.Tensor)

        return Quantized(dequantize, weight.stored) if hasattr(weight, "stored") else None

    monkeypatch.setattr(launch, "_devices", {})
    monkeypatch.setattr(launch, "failures", lambda *given: {})
    monkeypatch.setattr(backends.SHIPPED, "unavailable_reason", lambda: None)
    monkeypatch.setattr(backends.SHIPPED, "load", load)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(forms, "LEAST_WEIGHTS", 1024)
    cautious = tuner.Tuner(Store(tmp_path / "races"), CPU, cautious=True)
    made = LinearForms(cautious, FusedLinear(hardware("gfx1151", "cuda"), CPU), {}, quantized)
    made.launched, made.dequantized = [], []
    with torch.no_grad():
        yield made


def assert_right(result, x, weight, bias=None):
    expected = F.linear(x.double(), weight.double(), None if bias is None else bias.double())
    assert (result.shape, result.dtype, result.is_contiguous()) == (expected.shape, x.dtype, True)
    assert (result - expected).abs().max() <= 4 * torch.finfo(x.dtype).eps * expected.abs().max()


@needs_triton
def test_the_kernel_itself_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", str(ROOT / "tests" / "support" / "interpreted_linear.py")]
    settings = {**os.environ, "TRITON_INTERPRET": "1"}
    result = subprocess.run(command, env=settings, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:]


@needs_triton
@pytest.mark.parametrize("variant", linear_counts.LARGE, ids=lambda variant: variant.name)
def test_the_compiled_loop_keeps_its_counts(variant):
    found = linear_counts.loop_counts(variant)
    assert (found.wmma_share >= 0.95, found.lds_loads <= 1, found.barriers <= 2, found.loads_ahead) == (True,) * 4


@needs_triton
def test_its_loop_meets_no_bank_conflict_on_the_emulator():
    command = [sys.executable, "-m", "tools.emulate", "linear-bf16-128x256", "linear-fp16-256x128"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stdout.count("met 0 bank conflicts in loops")) == (0, 2), result.stderr


@pytest.mark.parametrize("model", linear_counts.SHAPES)
def test_the_launch_order_reads_for_under_half_of_the_arithmetics_time(model):
    shape = max(linear_counts.SHAPES[model], key=lambda shape: shape[1])
    assert linear_counts.traffic_share(shape, FUSED_ORDERS[FUSED]) <= 0.5


def test_without_bands_it_would_not():
    assert linear_counts.traffic_share((4096, 3072, 21504), FUSED_ORDERS[FUSED]._replace(band_rows=128)) > 1


@given(rows=st.integers(1, 600_000), inputs=st.integers(1, 1024), outputs=st.integers(1, 20_000))
def test_launches_cover_a_call_and_each_is_short_and_small(rows, inputs, outputs):
    shape = rows, 32 * inputs, 16 * outputs
    shape = min(rows, int(1e14 // (shape[1] * shape[2])) + 1), *shape[1:]
    launches = linear_counts.launches_of(shape, FUSED_ORDERS[FUSED])
    assert sum(call.rows * call.outputs for _, call in launches) == shape[0] * shape[2]
    for grid, call in launches:
        assert (grid[0] * grid[2] * 128 >= call.rows, max(grid[1:]) < 2**16) == (True, True)
        assert 2 * call.rows * call.outputs * call.inputs <= LAUNCH_FLOPS
        assert max(call.x.nbytes, call.weight.nbytes, 2 * call.rows * call.out_row) <= MOST_SMALL_BYTES


@pytest.mark.parametrize("name", FUSED_ORDERS)
@pytest.mark.parametrize("has_bias", [True, False])
def test_each_fused_form_is_raced_and_runs_under_one_name(mode, monkeypatch, name, has_bias):
    prefer(monkeypatch, tuner, name)
    rows = 3 if "thin" in name else 1030
    x, weight = noise(2, rows, 1024).half(), noise(16, 1024).half()
    bias = noise(16).half() if has_bias else None
    with mode:
        F.linear(x, weight, bias)
        mode.launched.clear()
        result = F.linear(x, weight, bias=bias)
    assert_right(result, x, weight, bias)
    tile = "x".join(map(str, FUSED_ORDERS[name].tile))
    assert (mode.launched, mode.tuner.counts) == ([f"linear-fp16-{tile}"], {FUSED: 2})


def test_operands_that_lie_oddly_are_copied(mode, monkeypatch):
    prefer(monkeypatch, tuner, FUSED)
    x, weight, bias = noise(70, 200).half()[:, 3:131], noise(16 * 128 + 1).half()[1:].view(16, 128), noise(32).half()
    with mode:
        result = F.linear(x, weight, bias[::2])
    assert_right(result, x, weight, bias[::2])
    assert mode.tuner.counts == {FUSED: 1}


@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 512), (torch.bfloat16, 1024)])
def test_a_padded_weight_gives_the_plain_result(mode, monkeypatch, dtype, width):
    prefer(monkeypatch, tuner, "padded weight")
    x, weight, bias = noise(2, 39, width).to(dtype), noise(6, width).to(dtype), noise(6).to(dtype)
    with mode:
        F.linear(x, weight, bias)
    with Products() as seen, mode:
        result = F.linear(x, weight, bias)
    assert_right(result, x, weight, bias)
    assert seen.strides == [2176]


@pytest.mark.parametrize(("rows", "kernel", "copies"), [(1, "fp8_linear", 0), (63, "fp8_linear", 0), (64, "linear", 1)])
def test_scaled_fp8_is_read_as_stored_for_few_rows_and_dequantized_for_many(mode, monkeypatch, rows, kernel, copies):
    prefer(monkeypatch, tuner, FUSED, f"{FUSED}+thin")
    x, weight = noise(rows, 128).bfloat16(), scaled(16, 128)
    assert mode.reads_bytes(x, weight) == (not copies)
    with mode:
        F.linear(x, weight)
        mode.launched.clear(), mode.dequantized.clear()
        result = F.linear(x, weight)
    assert_right(result, x, weight.as_subclass(torch.Tensor))
    assert ([name.split("-")[0] for name in mode.launched], len(mode.dequantized)) == ([kernel], copies)


def test_what_is_small_odd_or_quantized_in_another_way_is_left_alone(mode):
    x = noise(70, 512).bfloat16()
    weight = noise(16, 512).bfloat16()
    with mode:
        F.linear(x, weight[:1]), F.linear(x[:0], weight), F.linear(x, weight[:6])
        (
            F.linear(x[:, :500], weight[:, :500].clone()),
            F.linear(x, weight.T.clone(memory_format=torch.contiguous_format).T),
        )
        F.linear(x, weight.as_subclass(Scaled)), F.linear(x, weight, weight[0, :1])
        with torch.autocast("cpu"):
            F.linear(x, weight)
        with torch.enable_grad():
            F.linear(x, weight)
        with pytest.raises(RuntimeError, match="dtype"):
            F.linear(x.double(), weight)
        assert not mode.tuner.store.items()
        F.linear(x, weight)
    ((key, times),) = mode.tuner.store.items()
    assert key.startswith("linear 512x16 bf16 on 64 rows, cold, kernels ")
    assert times.keys() == {PLAIN, FUSED, f"{FUSED}+tall", "noise"}


def test_a_launch_that_fails_turns_the_kernel_off_and_torch_goes_on(mode, monkeypatch, caplog):
    prefer(monkeypatch, tuner, FUSED)
    x, weight = noise(70, 128).half(), noise(16, 128).half()
    with mode:
        F.linear(x, weight)
        mode.launched = None
        assert torch.equal(F.linear(x, weight), torch.mm(x, weight.T))
    assert (mode.tuner.counts, "failed to launch" in caplog.text) == ({FUSED: 1}, True)


def test_a_stored_race_serves_another_size(mode, monkeypatch):
    prefer(monkeypatch, tuner, FUSED)
    with mode:
        for rows in (1100, 1500, 2047):
            F.linear(noise(rows, 128).half(), noise(16, 128).half())
    assert (len(mode.tuner.store.items()), mode.tuner.counts) == (1, {FUSED: 3})


@given(rows=st.integers(1024, 200_000), calls=st.integers(1, 500), entrants=st.integers(2, 9))
def test_a_large_layers_race_costs_a_share_of_its_calls(rows, calls, entrants):
    for size in forms.sample_sizes(rows):
        assert forms.is_affordable(size, rows, 1 << 26, calls, entrants) == (5 * entrants * size <= 0.6 * calls * rows)


def test_a_warm_call_that_stock_has_won_makes_few_python_calls(mode, monkeypatch):
    prefer(monkeypatch, tuner, PLAIN)
    x, weight = noise(70, 512).half(), noise(16, 512).half()
    with mode:
        F.linear(x, weight)
        assert python_calls(F.linear, x, weight) <= 20
