"""The sampler's candidates on the layer shapes of real denoisers: each is checked against stock's way, and timed."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..device.trials import WrongError
from ..sampling import attention, linear
from ..sampling.fused import FusedAttention
from ..store import Store
from ..tuning.candidates import Candidate, applicable
from ..tuning.tuner import Race, Tuner
from .rig import Check, Rig

MODELS = {
    "Flux": (4608, ((3072, 9216), (3072, 12288), (12288, 3072), (3072, 21504), (15360, 3072))),
    "WAN 14B": (18_600, ((5120, 5120), (5120, 13824), (13824, 5120))),
    "LTX-2": (14_080, ((4096, 4096), (4096, 16384), (16384, 4096))),
}
"""The tokens of a usual picture or clip, and the inputs and outputs of the large linear layers."""
TOKENS, CLIP_TFLOP = (4096, 16_000, 33_600), 925
"""A picture, a short clip, and WAN 2.2 14B at 640x640x81, whose attention takes this much in one pass of the model."""
_HEADS = 40


def checks() -> Iterator[Check]:
    """Each returns every candidate's "milliseconds" for one call, the "winner" and the "share saved"."""
    for model, (tokens, layers) in MODELS.items():
        for inputs, outputs in layers:
            yield Check(f"{model} linear {inputs}x{outputs}", partial(_linear, tokens, inputs, outputs), True)
    yield from (Check(f"attention at {token:,} tokens", partial(_attention, token), True) for token in TOKENS)


def _noise(rig: Rig, *shape: int) -> Tensor:
    generator, dtype = torch.Generator(rig.device).manual_seed(sum(shape)), torch.bfloat16 if rig.full else None
    return torch.randn(shape, generator=generator, dtype=dtype, device=rig.device)


def _linear(rows: int, inputs: int, outputs: int, rig: Rig) -> dict[str, Any]:
    size, outputs = (linear.SAMPLE_ROWS[0], outputs) if rig.full else (8, 16)
    layer = linear.Layer(_noise(rig, outputs, inputs), _noise(rig, outputs), linear.Scratch())
    prepare = partial(linear.entrant, layer, _noise(rig, size, inputs))
    return _race(rig, applicable(linear.CANDIDATES, layer), layer, prepare, rows / size if rig.full else 1)


def _as_today(q: Tensor, k: Tensor, v: Tensor, heads: int, **options: Any) -> Tensor:
    return attention.in_torch(q, *attention.as_stock_lays_out(k, v), heads, **options)


def _attention(tokens: int, rig: Rig) -> dict[str, Any]:
    """On strided heads, against today's stock. It also returns "rates", in TFLOPS with every copy included."""
    q, k, v = _noise(rig, 3, 1, tokens if rig.full else 16, _HEADS if rig.full else 2, 128).transpose(2, 3)
    options, fused = {"skip_reshape": True, "skip_output_reshape": True}, FusedAttention(rig.hardware, rig.device)
    call = attention.Call(_as_today, q, k, v, q.shape[1], options, None, fused, True)
    sample, usable = (
        call.sample(),
        [rewrite for rewrite in attention.REWRITES[1:] if not (rewrite.kernel and rewrite.objection(call))],
    )
    field = [
        Candidate(rewrite.name, rewrite.run, rewrite.reference, tiling_of=rewrite.tiling_of)
        for rewrite in (attention.STOCK, *usable)
    ]
    found = _race(rig, field, call, lambda run: partial(run, sample), q.shape[2] / sample.q.shape[2])
    rates: dict[str, float] = {}
    for candidate in field:
        rate = 4 * q.numel() * k.shape[2] / max(found["milliseconds"][candidate.name], 1e-9) / 1e9
        rates[candidate.label] = max(rate, rates.get(candidate.label, 0))
    return {**found, "rates": rates}


def _race(
    rig: Rig, field: Sequence[Candidate[Any]], case: object, prepare: Callable[[Any], Any], samples: float
) -> dict[str, Any]:
    """In a store of its own, so that the choices which the nodes have made stay as they are."""
    with tempfile.TemporaryDirectory(prefix="rocm-ninodes-") as folder:
        store = Store(Path(folder) / "race.json")
        tuner = Tuner(store, rig.device, cautious=True)
        winner, times = (
            tuner.choose("selftest", field, [case], Race("selftest", prepare, samples)),
            store.get("selftest"),
        )
    if times is None:
        raise WrongError("torch's own result is not finite")
    if failed := [candidate.name for candidate in field if times[candidate.name] is None]:
        raise WrongError(f"{' and '.join(failed)} failed or gave another result, and will not be used")
    seconds = {candidate.name: times[candidate.name][0] + samples * times[candidate.name][1] for candidate in field}
    return {
        "milliseconds": {name: 1000 * time for name, time in seconds.items()},
        "winner": winner.label,
        "share saved": tuner.seconds_saved / max(seconds[field[0].name], 1e-9),
    }
