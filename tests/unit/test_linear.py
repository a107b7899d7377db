import pytest
import torch
from counting import python_calls
from forcing import prefer
from hypothesis import given
from hypothesis import strategies as st
from plain_vaes import noise
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from rocm_ninodes.operations import linear
from rocm_ninodes.operations.linear import LinearForms
from rocm_ninodes.store import Store
from rocm_ninodes.tuning import tuner


class Products(TorchDispatchMode):
    """The bytes between the rows of the activation and of the weight, in each product."""

    def __init__(self):
        super().__init__()
        self.strides = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.__name__.startswith(("mm", "addmm")):
            x, weight = args[-2:]
            self.strides.append((x.stride(0) * x.itemsize, weight.stride(1) * x.itemsize))
        return func(*args, **kwargs or {})


@pytest.fixture
def forms(monkeypatch, tmp_path):
    for name, value in {"LEAST_WEIGHTS": 1024, "SAMPLE_ROWS": (8, 4), "CHUNK_ROWS": 16}.items():
        monkeypatch.setattr(linear, name, value)
    shapes = {(6, 512): 100, (6, 1024): 100, (6, 500): 100, (7, 512): 1}
    with torch.no_grad():
        yield lambda device: LinearForms(tuner.Tuner(Store(tmp_path / "races"), device, cautious=True), shapes)


@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 512), (torch.bfloat16, 1024)])
@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize(
    ("name", "strides"),
    [
        ("plain linear", [(2048, 2048)]),
        ("padded weight", [(2048, 2176)]),
        ("padded weight and activation", [(2176, 2176)] * 3),
    ],
)
def test_each_form_gives_the_plain_result_with_its_strides(
    forms, monkeypatch, device, dtype, width, has_bias, name, strides
):
    prefer(monkeypatch, tuner, name)
    x, weight = noise(2, 19, width).to(device, dtype), noise(6, width).to(device, dtype)
    bias, mode = noise(6).to(device, dtype) if has_bias else None, forms(device)
    with mode:
        F.linear(x, weight, bias)
    with Products() as seen, mode:
        result = F.linear(x, weight, bias=bias)
    expected = F.linear(x, weight, bias).float().cpu()
    assert (result.float().cpu() - expected).abs().max() <= 4 * torch.finfo(dtype).eps * expected.abs().max()
    assert (seen.strides, result.is_contiguous()) == (strides, True)
    used = sum(map(len, mode.scratch.buffers.values()))
    assert 0 < used <= linear.scratch_bytes({(6, width): 1}, dtype.itemsize)


def test_what_is_small_rare_quantized_or_does_not_collide_is_left_alone(forms):
    class Quantized(torch.Tensor):
        pass

    x, mode = noise(40, 512), forms(torch.device("cpu"))
    with mode:
        F.linear(x, noise(1, 512)), F.linear(x, noise(7, 512)), F.linear(x[:3], noise(6, 512))
        F.linear(x[:, :500], noise(6, 500)), F.linear(x, noise(512, 6).T)
        F.linear(x, noise(6, 512).as_subclass(Quantized))
        with torch.autocast("cpu"):
            assert F.linear(x, noise(6, 512)).dtype == torch.bfloat16
        with pytest.raises(RuntimeError, match="dtype"):
            F.linear(x.double(), noise(6, 512))
        assert not mode.tuner.store.items()
        F.linear(x, noise(6, 512))
    assert [key for key, _ in mode.tuner.store.items()] == ["linear 512x6 fp32 on 8 rows"]


@given(rows=st.integers(1, 200_000), layers=st.integers(1, 500), entrants=st.integers(2, 9))
def test_a_race_costs_a_small_share_of_its_layers(rows, layers, entrants):
    size = linear.sample_rows(rows, layers, entrants)
    affordable = [each for each in linear.SAMPLE_ROWS if each <= rows and 5 * entrants * each <= 0.35 * layers * rows]
    assert size == max(affordable, default=0)


def test_a_warm_call_that_stock_has_won_makes_few_python_calls(forms, monkeypatch):
    prefer(monkeypatch, tuner, "plain linear")
    x, weight = noise(19, 512), noise(6, 512)
    with forms(x.device):
        F.linear(x, weight)
        assert python_calls(F.linear, x, weight) <= 20
