"""The candidates on the layers of real models, at their sizes: each is checked against stock's way, and timed.

A check returns each way's "milliseconds" and "paper milliseconds" for one call, stock's first; the "winner" and the
"share saved"; the call's "flops" or "bytes"; and the times of the "kernels" that it has launched.
"""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..device.blas import LIBRARIES
from ..device.trials import WrongError
from ..operations import gemm
from ..operations.attention import rewrites
from ..operations.attention.fused import FusedAttention
from ..operations.convolution import choice
from ..operations.convolution.calls import Call, by_engine, by_torch
from ..operations.convolution.description import Conv
from ..operations.linear import forms
from ..operations.linear.fused import FusedLinear, Operands
from ..policy import DTYPES, MIXED, VAE_PRECISIONS, policy_for
from ..store import Store, store_for
from ..tuning.candidates import Candidate, applicable
from ..tuning.tuner import Race, Tuner
from ..vae import statistics
from ..vae.plan import tilings
from ..vae.workspace import Workspace
from .rig import Check, Rig
from .stopwatch import KernelTimes, on_paper


class AttentionCase(NamedTuple):
    """One attention call of a model."""

    tokens: int
    heads: int = 40
    size: int = 128
    precision: str = "bf16"
    masked: bool = False


MODELS = {
    "Flux": (4608, "bf16", ((3072, 9216), (3072, 12288), (12288, 3072), (3072, 21504), (15360, 3072))),
    "WAN 14B": (18_600, "fp16", ((5120, 5120), (5120, 13824), (13824, 5120))),
    "LTX-2": (14_080, "bf16", ((4096, 4096), (4096, 16384), (16384, 4096))),
}
"""The tokens of a usual picture or clip, the usual precision, and the inputs and outputs of the large linear layers."""
CLIP, CLIP_TFLOP = "attention at 33,600 tokens", 925
"""That of WAN 2.2 14B at 640x640x81, which takes this much in one pass of the model."""
ATTENTION = {
    **{f"attention at {tokens:,} tokens": AttentionCase(tokens) for tokens in (4096, 16_000, 33_600)},
    "attention in fp16 at 33,600 tokens": AttentionCase(33_600, precision="fp16"),
    **{
        f"attention in {precision}, heads of {size}{', masked' * masked}": AttentionCase(
            4096, 24, size, precision, masked
        )
        for size, masked in ((64, False), (64, True), (128, True))
        for precision in ("fp16", "bf16")
    },
}
"""In bf16 and with heads of 128, unless the name says otherwise."""
_CONVOLUTIONS = {"a VAE's": (128, 128, VAE_PRECISIONS[1:]), "ESRGAN's": (160, 32, ("fp32", MIXED))}
"""The inputs and outputs of a layer at 512x512, and the precisions that it runs in."""
Way = Candidate[Callable[[], Callable[[], Tensor]]]
"""Its `run` prepares, and returns the function that is timed."""


def checks() -> Iterator[Check]:
    """Each is optional, as the races of the nodes leave out what fails."""
    for model, (tokens, precision, layers) in MODELS.items():
        for inputs, outputs in layers:
            yield Check(
                f"{model} linear {inputs}x{outputs}", partial(_linear, tokens, inputs, outputs, precision), True
            )
    for precision in ("bf16", "fp16"):
        token = partial(_linear, 1, 4096, 12288, precision)
        yield Check(f"one token in {precision}", token, True)
        yield Check(f"one token in {precision}, from fp8", partial(token, in_fp8=True), True)
    yield from (Check(name, partial(_attention, case), True) for name, case in ATTENTION.items())
    for name, (inputs, outputs, precisions) in _CONVOLUTIONS.items():
        for precision in precisions:
            yield Check(f"{name} convolution in {precision}", partial(_convolution, inputs, outputs, precision), True)
    yield from (Check(f"a VAE's product in {name}", partial(_product, name), True) for name in ("fp32", MIXED))
    yield from (Check(f"a VAE's GroupNorm in {name}", partial(_statistics, name), True) for name in DTYPES)


def _noise(rig: Rig, precision: str, *shape: int) -> Tensor:
    generator = torch.Generator(rig.device).manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=DTYPES.get(precision, torch.float32), device=rig.device)


def _linear(rows: int, inputs: int, outputs: int, precision: str, rig: Rig, in_fp8: bool = False) -> dict[str, Any]:
    if not rig.full:
        rows, outputs, precision = min(rows, forms.FEW_ROWS), 16, "fp32"
    size = min(rows, forms.SAMPLE_ROWS[0])
    weight, bias, x = (_noise(rig, precision, *shape) for shape in ((outputs, inputs), (outputs,), (size, inputs)))
    operands = Operands(weight, bias)
    if in_fp8:
        operands = Operands(weight.to(torch.float8_e4m3fn), bias, torch.tensor(0.5, device=rig.device))
    layer = forms.Layer(weight, operands, x.dtype, rows, FusedLinear(rig.hardware, rig.device))
    entrants = applicable(forms.CANDIDATES, layer)
    if in_fp8:
        entrants = [replace(entrants[0], run=_dequantizing), *(form for form in entrants if form.kernel)]
    race = forms.race("selftest", layer, x)
    found = _race(rig, [_way(form, race.prepare, form.run) for form in entrants], race.samples, race.before_each)
    return found | ({"flops": 2 * rows * weight.numel()} if rows > 1 else {"bytes": operands.weight.nbytes})


def _dequantizing(layer: forms.Layer) -> forms.Multiply:
    """What stock does for each token that a text encoder writes."""
    stored, bias, scale = layer.operands
    assert scale is not None
    return lambda x: functional.linear(x, stored.to(x.dtype) * scale.to(x.dtype), bias)


def _as_today(q: Tensor, k: Tensor, v: Tensor, heads: int, **options: Any) -> Tensor:
    return rewrites.in_torch(q, *rewrites.as_stock_lays_out(k, v), heads, **options)


def _attention(case: AttentionCase, rig: Rig) -> dict[str, Any]:
    """On strided heads, against today's stock. It also returns "rates", in TFLOPS with every copy included."""
    case = case if rig.full else case._replace(tokens=16, heads=2, precision="fp32")
    q, k, v = _noise(rig, case.precision, 3, 1, *case[:3]).transpose(2, 3)
    options: dict[str, Any] = {"skip_reshape": True, "skip_output_reshape": True}
    if case.masked:
        options["mask"] = (torch.arange(case.tokens, device=rig.device) < case.tokens - 7).view(1, 1, 1, -1)
    call = rewrites.Call(_as_today, q, k, v, case.heads, options, None, FusedAttention(rig.hardware, rig.device), True)
    sample = call.sample()
    usable = [rewrite for rewrite in rewrites.REWRITES[1:] if not (rewrite.kernel and rewrite.objection(call))]
    ways = [_way(rewrite, partial, rewrite.run, sample) for rewrite in (rewrites.STOCK, *usable)]
    found, flops = _race(rig, ways, q.shape[2] / sample.q.shape[2]), 4 * q.numel() * k.shape[2]
    rates: dict[str, float] = {}
    for way in ways:
        rates[way.label] = max(flops / max(found["milliseconds"][way.name], 1e-9) / 1e9, rates.get(way.label, 0))
    return {**found, "flops": flops, "rates": rates}


def _workspace(rig: Rig, precision: str) -> Workspace:
    """As the nodes have it."""
    ws = rig.workspace(precision, {}, kernels=True)
    ws.tiling, ws.store = next(tilings(rig.device.type, policy_for(rig.hardware))), store_for(rig.hardware)
    return ws


def _in_precision(ws: Workspace, candidates: Sequence[Candidate[Any]], *case: object) -> list[Candidate[Any]]:
    """Those that are its own, in the BLAS library that is in use."""
    usable = (way for way in applicable(candidates, ws, *case) if not way.name.endswith(tuple(LIBRARIES)))
    return [way for way in usable if way.coarse == ws.mixed or way.name == way.reference]


def _convolution(inputs: int, outputs: int, precision: str, rig: Rig) -> dict[str, Any]:
    ws, edge = _workspace(rig, precision), 512 if rig.full else 6
    x, weight = _noise(rig, precision, 1, edge, edge, inputs), _noise(rig, precision, outputs, inputs, 3, 3) / 32
    call = Call(x.movedim(3, 1), weight, _noise(rig, precision, outputs), (1, 1))
    stock = replace(call, x=call.x.contiguous())
    ways = [Way("stock", lambda: partial(by_torch, stock), "stock")]
    for algorithm in _in_precision(ws, choice.CANDIDATES, Conv(weight[:, :, None], weight)):
        way = _way(algorithm, partial, by_engine, ws, algorithm, call)
        ways.append(replace(way, reference="stock", coarse=ws.mixed))
    return {**_race(rig, ways), "flops": 2 * edge**2 * weight.numel()}


def _product(precision: str, rig: Rig) -> dict[str, Any]:
    """Of its attention, on a part of a picture of 1024x1024."""
    ws, (rows, size) = _workspace(rig, precision), (16384, 512) if rig.full else (8, 16)
    weights, x = _noise(rig, precision, 1, size, size, 1), _noise(rig, precision, 1, rows, 1, size)

    def prepare(candidate: Candidate[Any]) -> Callable[[], Tensor]:
        return partial(candidate.run(ws, weights), x, torch.empty_like(x))

    ways = [_way(way, prepare, way) for way in _in_precision(ws, gemm.CANDIDATES, gemm.Shape(1, size, size))]
    return {**_race(rig, ways), "flops": 2 * rows * size**2}


def _statistics(precision: str, rig: Rig) -> dict[str, Any]:
    ws, x = _workspace(rig, precision), _noise(rig, precision, 512**2 if rig.full else 64, 128)
    gain, bias = _noise(rig, "fp32", 2, 128)

    def prepare(candidate: Candidate[Any]) -> Callable[[], Tensor]:
        return lambda: candidate.run(ws, x, gain, bias, 1e-6).scale.to(x.dtype)

    return {**_race(rig, [_way(way, prepare, way) for way in applicable(statistics.CANDIDATES, ws)]), "bytes": x.nbytes}


def _way(candidate: Candidate[Any], prepare: Callable[..., Callable[[], Tensor]], *given: object) -> Way:
    run = partial(prepare, *given)
    return Way(candidate.name, run, candidate.reference, coarse=candidate.coarse, tiling_of=candidate.tiling_of)


def _race(
    rig: Rig, ways: Sequence[Way], samples: float = 1, before_each: Callable[[], None] = lambda: None
) -> dict[str, Any]:
    """In a store of its own, so that the choices which the nodes have made stay as they are."""
    with tempfile.TemporaryDirectory(prefix="rocm-ninodes-") as folder:
        store = Store(Path(folder) / "race.json")
        tuner = Tuner(store, rig.device, cautious=True)
        field = [*ways, replace(ways[0], name="again")] if len(ways) == 1 else ways  # one alone would not be timed
        winner = tuner.choose(
            "selftest", field, [], Race("selftest", lambda run: run(), samples, before_each=before_each)
        )
        times = store.get("selftest")
    if times is None:
        raise WrongError("torch's own result is not finite")
    if failed := [way.name for way in ways if times[way.name] is None]:
        raise WrongError(f"{' and '.join(failed)} failed or gave another result, and will not be used")
    seconds = {way.name: times[way.name][0] + samples * times[way.name][1] for way in ways}
    kernels: KernelTimes = {}
    return {
        "milliseconds": {name: 1000 * time for name, time in seconds.items()},
        "paper milliseconds": {way.name: 1000 * samples * on_paper(rig, way.run(), kernels) for way in ways},
        "winner": (winner if winner in ways else ways[0]).label,
        "share saved": 1 - seconds[winner.name] / seconds[ways[0].name] if winner in ways[1:] else 0.0,
        "kernels": kernels,
    }
