"""The linear kernel's own source. Run with pytest under TRITON_INTERPRET=1."""

import pytest
import torch
from plain_vaes import CPU, hardware, noise
from torch.nn import functional as F

from rocm_ninodes.kernels.compiler import launcher
from rocm_ninodes.kernels.launch import Kernels
from rocm_ninodes.kernels.ops import LINEAR_OPERATIONS
from rocm_ninodes.operations.linear.forms import FUSED, FUSED_ORDERS
from rocm_ninodes.operations.linear.fused import FusedLinear, Operands

DTYPES = [torch.float16, torch.bfloat16]
THIN = FUSED_ORDERS[f"{FUSED}+thin"]


@pytest.fixture(scope="module")
def fused():
    made = FusedLinear(hardware("gfx1151", "cuda"), CPU)
    kernels = Kernels({each: launcher(each) for operation in LINEAR_OPERATIONS for each in operation.variants})
    made._kernels = dict.fromkeys(DTYPES, kernels)
    return made


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FUSED_ORDERS)
def test_it_is_as_near_to_fp64_as_torch_and_repeats_wherever_a_row_lies(fused, name, dtype):
    order = FUSED_ORDERS[name]
    rows, outputs = order.tile[0] + 5, order.tile[1] + 16
    x, weight, bias = (noise(*shape).to(dtype) for shape in ((rows, 384), (outputs, 384), (outputs,)))
    x[-1] = x[0]
    result, truth = fused(Operands(weight, bias), order, x), F.linear(x.double(), weight.double(), bias.double())
    ours, torchs = (each - truth for each in (result, F.linear(x, weight, bias)))
    assert (ours.abs().max() <= 1.5 * torchs.abs().max(), ours.norm() <= 1.5 * torchs.norm()) == (True, True)
    assert torch.equal(result[-1], result[0])
    assert torch.equal(fused(Operands(weight, bias), order, x), result)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_fp8_byte_has_its_value_in_every_place_of_a_word(fused, dtype):
    stored = torch.zeros(256, 128, dtype=torch.uint8)
    for place in range(4):
        stored.zero_()[:, place] = torch.arange(256)
        weight, x = stored.view(torch.float8_e4m3fn), torch.eye(128, dtype=dtype)[place : place + 1]
        result = fused(Operands(weight, None, torch.tensor(0.5)), THIN, x)
        torch.testing.assert_close(result[0].float(), weight[:, place].float() / 2, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("order", [FUSED_ORDERS[FUSED], THIN])
def test_a_nan_reaches_its_row_or_output_and_no_other(fused, dtype, order):
    x, weight, bias = (noise(*shape).to(dtype) for shape in ((5, 128), (16, 128), (16,)))
    x[4, 7] = weight[15, 100] = bias[2] = torch.nan
    operands = Operands(weight, bias)
    assert torch.equal(fused(operands, order, x).isnan(), F.linear(x.float(), weight.float(), bias.float()).isnan())


def test_rows_beyond_2_to_the_31_values_are_reached(fused):
    """Only the last launch runs, and only the pages that are touched take memory."""
    rows, inputs, order = 2**31 // 1024 + 200, 1024, FUSED_ORDERS[FUSED]
    x, weight = torch.empty(rows, inputs, dtype=torch.float16), noise(16, inputs).half()
    x[-3:] = noise(3, inputs)
    *_, (down, across, run) = fused._plan(x, Operands(weight, None), order)
    (variant, grid, scalars), out = run.args, torch.empty(rows, 16, dtype=torch.float16)
    skipped = (down.stop - down.start - 3) // 128 * 128
    tail = slice(down.start + skipped, down.stop)
    run.func(variant, (2, 1, 1), (tail.stop - tail.start, *scalars[1:]), x[tail], weight[across], out[0], out[tail])
    assert (x[tail].storage_offset() > 2**31, grid[0] > 1) == (True, True)
    assert torch.allclose(out[-3:].float(), x[-3:].float() @ weight.float().T, rtol=1e-3, atol=1e-3)
