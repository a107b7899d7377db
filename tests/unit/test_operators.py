"""The operators that stand for our kernels in a compiled graph."""

import importlib.util
import sys

import pytest
import torch
from plain_vaes import noise
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from rocm_ninodes.operations import operators
from rocm_ninodes.operations.operators import fused_attention, fused_linear

X, WEIGHT = noise(2, 5, 32).half(), noise(16, 32).half()
Q, K = noise(2, 5, 4, 64).half().transpose(1, 2), noise(2, 2, 7, 64).half()


@pytest.mark.parametrize(
    ("operator", "arguments"),
    [
        (fused_linear, (X, WEIGHT, None)),
        (fused_linear, (X.transpose(0, 1), WEIGHT, WEIGHT[:, 0])),
        (fused_attention, (Q, Q, Q, None, None, False)),
        (fused_attention, (Q.contiguous(), K, K, noise(2, 1, 1, 7) > -1, 0.2, True)),
    ],
)
def test_the_fake_forms_pass_torchs_check(operator, arguments):
    assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_outside_a_run_they_are_torchs_functions_and_within_one_they_ask_it():
    expected = F.scaled_dot_product_attention(Q, K, K, scale=0.2, enable_gqa=True).transpose(1, 2)
    assert torch.equal(fused_attention(Q, K, K, None, 0.2, True), expected)
    mode = type("Passing", (TorchFunctionMode,), {"__torch_function__": lambda _, f, t, a=(), k=None: f(*a, **k or {})})
    with operators.serving(mode(), operators.MULTIPLYING, lambda x, weight, bias: x.new_zeros(2, 5, 16)):
        assert not fused_linear(X, WEIGHT, None).any()
    assert torch.equal(fused_linear(X, WEIGHT, None), F.linear(X, WEIGHT))


def test_a_second_copy_of_the_pack_has_operators_of_its_own(monkeypatch):
    spec = importlib.util.spec_from_file_location("another_copy", operators.__file__)
    copy = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, copy)
    spec.loader.exec_module(copy)
    token = copy.MULTIPLYING.set(lambda x, weight, bias: x.new_zeros(2, 5, 16))
    assert (bool(copy.fused_linear(X, WEIGHT, None).any()), bool(fused_linear(X, WEIGHT, None).any())) == (False, True)
    copy.MULTIPLYING.reset(token)
