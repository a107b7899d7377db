"""The convolution service, on plain torch models."""

import random
from functools import partial

import pytest
import torch
from forcing import prefer
from torch import nn
from torch.nn import functional as F

from rocm_ninodes.accuracy import is_close
from rocm_ninodes.kernels.launch import Kernels
from rocm_ninodes.kernels.ops import VAE_OPERATIONS
from rocm_ninodes.operations.context import Context, Tiling
from rocm_ninodes.operations.convolution import calls
from rocm_ninodes.operations.convolution.routing import OURS, Convolutions
from rocm_ninodes.store import Store
from rocm_ninodes.tuning import tuner

CPU = torch.device("cpu")
REFERENCES = {
    variant: lambda grid, *arguments, variant=variant: variant.reference(*arguments)
    for operation in VAE_OPERATIONS
    for variant in operation.variants
}


@pytest.fixture(autouse=True)
def _small_layers_count(monkeypatch):
    monkeypatch.setattr(calls, "LEAST_PIXELS", 16)
    with torch.inference_mode():
        yield


def service(tmp_path, device=CPU, algorithm=None, mixed=False, launches=None):
    """Ours is taken without a race where `launches` or a GPU's kernels are given."""
    store = Store(tmp_path / "races")

    def context(dtype):
        kernels = launches and Kernels(dict(launches), "references", forced=True)
        if device.type == "cuda":
            from rocm_ninodes.hardware import describe
            from rocm_ninodes.kernels.launch import kernels_for

            kernels = Kernels(
                kernels_for(describe(device), device, dtype, mixed=mixed).launches, "its own", forced=True
            )
        tiling = Tiling(24, 1, 1, frames=1, weight_values=1 << 15)
        return Context(device, dtype, tiling, store=store, algorithm=algorithm, kernels=kernels, mixed=mixed)

    return Convolutions(tuner.Tuner(store, device, cautious=True), context)


@pytest.mark.parametrize("seed", range(24))
def test_any_shape_layout_and_padding_gives_torchs_result(seed, device, tmp_path):
    draw = random.Random(seed)
    inputs, outputs, taps = (
        draw.choice([32, 48, 20]),
        draw.choice([32, 3, 128]),
        draw.choice([(), (), (1,), (3,), (3,)]),
    )
    padding = [*(draw.randint(0, 1) * (size > 1) for size in taps), draw.randint(0, 1), draw.randint(0, 1)]
    size = [draw.randint(1, 3), *(draw.randint(3, 6) for _ in taps), draw.randint(6, 30), draw.randint(6, 30)]
    dtype, mixed = draw.choice([(torch.float32, False), (torch.float32, True), (torch.float16, False)])
    x = torch.randn(*size, inputs + 16)[..., : draw.choice([inputs, inputs + 16])][..., :inputs].movedim(-1, 1)
    x = draw.choice([x, x.contiguous(), x.clone(), x.transpose(-1, -2)])
    weight, bias = torch.randn(outputs, inputs, *taps, 3, 3) / 16, draw.choice([None, torch.randn(outputs)])
    given = [None if tensor is None else tensor.to(dtype) for tensor in (x, weight, bias)]
    convolve = partial(F.conv3d if taps else F.conv2d, padding=padding)
    expected = convolve(*(None if tensor is None else tensor.float() for tensor in given))
    given = [None if tensor is None else tensor.to(device) for tensor in given]
    with service(tmp_path, device, mixed=mixed, launches=REFERENCES) as ours:
        result = convolve(*given)
    assert (ours.uses, result.stride(1)) == (1, 1)
    assert is_close(result.cpu().float(), expected, torch.float16 if mixed else dtype)


@pytest.mark.parametrize(
    "layer",
    [
        partial(nn.Conv2d, 32, 32, 3, stride=2, padding=1),
        partial(nn.Conv2d, 32, 32, 3, dilation=2),
        partial(nn.Conv2d, 32, 32, 3, groups=2),
        partial(nn.Conv2d, 32, 32, 3, padding=2),
        partial(nn.Conv2d, 32, 32, 5, padding="same"),
        partial(nn.Conv2d, 32, 32, 3, dtype=torch.float64),
        partial(nn.Conv3d, 1, 4, 3),
    ],
)
def test_what_the_engine_cannot_do_runs_as_in_stock(layer, tmp_path):
    layer = layer()
    x = torch.randn(1, 32, 12, 12, dtype=layer.weight.dtype)
    with service(tmp_path, launches=REFERENCES) as ours:
        result = layer(x)
    assert (ours.uses, torch.equal(result, layer(x))) == (0, True)


def test_torch_stays_unless_it_loses_and_a_warm_call_is_decided_once(tmp_path, monkeypatch):
    layer, x = nn.Conv2d(32, 32, 3, padding="same", padding_mode="circular"), torch.randn(1, 32, 12, 12)
    for winners in ((), (OURS,)):
        prefer(monkeypatch, tuner, *winners)
        with service(tmp_path) as ours:
            result = layer(x)
            monkeypatch.setattr(ours, "_decide", pytest.fail)
            layer(x)
        assert (ours.uses, is_close(result, layer(x), torch.float32)) == (2 * len(winners), True)


def test_a_kernel_that_fails_leaves_that_call_to_torch_and_the_next_to_another_algorithm(tmp_path):
    def fail(*arguments):
        raise OSError("no launch")

    layer, x = nn.Conv2d(32, 32, 3, padding=1), torch.randn(1, 32, 12, 12)
    with service(tmp_path, launches=dict.fromkeys(REFERENCES, fail)) as ours:
        results = [layer(x) for _ in range(2)]
    assert (ours.uses, all(is_close(result, layer(x), torch.float32) for result in results)) == (1, True)


def test_a_view_that_only_torchs_layout_allows_still_works(tmp_path):
    layer, x = nn.Conv2d(32, 32, 3, padding=1), torch.randn(2, 32, 12, 12)
    with service(tmp_path, launches=REFERENCES):
        result = layer(x).view(64, -1)
        with pytest.raises(RuntimeError, match="invalid for input"):
            layer(x).view(7, -1)
    assert is_close(result, layer(x).view(64, -1), torch.float32)


MEDDLING = {
    "nothing": lambda pieces, joined, kept: None,
    "a piece is written to": lambda pieces, joined, kept: pieces[1].mul_(2),
    "a piece is written to through an earlier view": lambda pieces, joined, kept: kept[0].add_(1),
    "a piece is assigned to": lambda pieces, joined, kept: pieces[0].__setitem__((..., 0), 5.0),
    "a piece is another's output": lambda pieces, joined, kept: torch.neg(pieces[0].clone(), out=pieces[0]),
    "the result is written to": lambda pieces, joined, kept: joined.zero_(),
    "the result is kept": lambda pieces, joined, kept: kept.append(joined),
    "a view of the result is kept": lambda pieces, joined, kept: kept.append(joined[:, :8]),
}


@pytest.mark.parametrize("meddling", MEDDLING)
@pytest.mark.parametrize("mixed", [False, True])
def test_a_dense_block_shares_one_buffer_unless_that_could_show(meddling, mixed, device, tmp_path):
    layers = [nn.Conv2d(32 * count, 32, 3, padding=1).to(device) for count in range(1, 5)]

    def block(x):
        pieces, kept, storages = [x, layers[0](x)], [x[:, :4]], set()
        for index, layer in enumerate(layers[1:]):
            joined = torch.cat(pieces, 1)
            pieces.append(F.leaky_relu(layer(joined), inplace=True).mul_(100 if index else 1))
            with torch._C.DisableTorchFunction():
                storages.add(joined.untyped_storage())
            MEDDLING[meddling](pieces, joined, kept)
            del joined
        kept[-1].neg_()
        return torch.cat([pieces[-1], *kept], 1), len(storages)

    x = torch.randn(2, 32, 7, 9).to(device)
    expected, _ = block(x.clone())
    with service(tmp_path, device, mixed=mixed, launches=REFERENCES):
        _, (result, buffers) = block(x.clone()), block(x.clone())
    assert (result - expected).abs().max() < (3e-3 if mixed else 1e-4) * expected.abs().max()
    assert buffers == (1 if meddling == "nothing" else 3)
