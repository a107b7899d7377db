"""A check for each way in which the pack computes on a device. The references are plain torch on the CPU."""

import tempfile
from collections.abc import Iterator
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional

from ..device import blas
from ..device.subprocess import SKIPPED, TrialVerdict
from ..device.trials import SkippedError, WrongError
from ..kernels import trial
from ..kernels.backends import Backend, backends_for
from ..kernels.launch import kernel_mode
from ..kernels.operation import Variant
from ..kernels.ops import VARIANTS
from ..loading.header import read_header
from ..loading.reader import IN_FLIGHT, PIECE_BYTES, Reader
from ..operations import gemm
from ..operations.attention import rewrites
from ..operations.attention.fused import FusedAttention
from ..operations.convolution import choice
from ..operations.convolution.description import Conv
from ..policy import DTYPES, MIXED
from ..tuning.candidates import Candidate
from ..vae import layers, statistics
from ..vae.conv3x3 import conv3x3
from .rig import Check, Rig, expect_close
from .seeded import seeded

_LAYERS = {"an image layer": (64, 1, 1), "an upsampling": (32, 1, 2), "a stride": (32, 1, 0.5)}
_LAYERS |= {"a video layer": (32, 3, 1), "a last layer": (3, 1, 1)}
"""The outputs, taps and scale of layers with 32 inputs."""


def checks() -> Iterator[Check]:
    """The kernels and libraries come first, because the candidates that use them go by their verdict."""
    for name, variant in VARIANTS.items():
        yield Check(f"kernel {name}", partial(_kernel, variant), True, partial(_trial_key, variant))
    for library in blas.LIBRARIES:
        yield Check(f"library {library}", partial(_library, library), True, partial(_library_key, library))
    for kind, candidates, run in (
        ("convolution", choice.CANDIDATES, _convolution),
        ("product", gemm.CANDIDATES, _product),
        ("statistics", statistics.CANDIDATES, _statistics),
    ):
        for candidate in candidates:
            yield Check(f"{kind} {candidate.name}", partial(run, candidate), candidate.name != candidate.reference)
    yield Check("attention of a VAE", _vae_attention)
    yield from (Check(f"attention {rewrite.name}", partial(_rewrite, rewrite), True) for rewrite in rewrites.REWRITES)
    yield Check("reader", _reader)


def _kernel(variant: Variant, rig: Rig) -> None:
    if rig.device.type != "cuda" or kernel_mode() == "off":
        raise SkippedError("it needs a GPU" if rig.device.type != "cuda" else "ROCM_NINODES_KERNELS is off")
    backend = _backend(variant, rig.hardware.arch)
    if failure := _not_prepared(backend, rig.hardware.arch).get(variant):
        raise (SkippedError if failure["status"] == SKIPPED else RuntimeError)(failure["reason"])
    trial.forget_failures(variant, rig.hardware)
    trial.try_on(variant, backend, rig.hardware.arch, rig.device)


def _backend(variant: Variant, target: str) -> Backend:
    """The first that has the variant."""
    reasons = []
    for backend in backends_for(target):
        if not (reason := backend.unavailable_reason() or backend.integrity_error(variant)):
            return backend
        reasons.append(reason)
    raise SkippedError(", and ".join(reasons))


def _trial_key(variant: Variant, rig: Rig) -> str:
    return trial.trial_key(variant, _backend(variant, rig.hardware.arch))


@cache
def _not_prepared(backend: Backend, target: str) -> dict[Variant, TrialVerdict]:
    return backend.prepare(list(VARIANTS.values()), target, lambda: None)


def _library_key(library: str, rig: Rig) -> str:
    return blas.trial_key(library)


def _library(library: str, rig: Rig) -> None:
    if objection := blas.no_trial(library, rig.device):
        raise SkippedError(objection)
    blas.check(library, rig.device)


def _precisions(candidate: Candidate[Any]) -> list[str]:
    return [MIXED] if candidate.coarse else list(DTYPES)


def _convolution(candidate: Candidate[Any], rig: Rig) -> None:
    objections = []
    for precision, (label, (outputs, taps, scale)) in product(_precisions(candidate), _LAYERS.items()):
        dtype = DTYPES.get(precision, torch.float32)
        x, weight = (
            seeded("x", 2 if taps > 1 else 1, 14, 34, 32).to(dtype),
            seeded("w", outputs, 32, taps, 3, 3, scale=0.05),
        )
        weights = {"c.weight": weight.to(dtype), "c.bias": seeded("b", outputs).to(dtype), "n.gamma": torch.ones(32)}
        ws = rig.workspace(precision, weights, kernels=candidate.kernel)
        objections.append(candidate.objection(ws, Conv(weight, weights["c.bias"], scale)))
        if objections[-1] is None:
            ws.algorithm, ws.product, placed = candidate.name, "blas", x.to(rig.device)
            result = conv3x3(
                ws, "c", placed, before=layers.rms_norm(ws, "n", placed) if scale == 1 else None, scale=scale
            )
            expected = _plain_convolution(x.float(), weights["c.weight"].float(), weights["c.bias"].float(), scale)
            expect_close(f"{label} in {precision}", result, expected, torch.float16 if candidate.coarse else dtype)
    if all(objections):
        raise SkippedError(objections[0])


def _plain_convolution(x: Tensor, weight: Tensor, bias: Tensor, scale: float) -> Tensor:
    if scale == 1:
        x = functional.silu(x * x.square().mean(3, keepdim=True).rsqrt())
    if scale == 2:
        x = x.repeat_interleave(2, 1).repeat_interleave(2, 2)
    before, stride = (0, 2) if scale < 1 else (1, 1)
    padded = functional.pad(x.movedim(3, 0), (before, 1, before, 1, weight.shape[2] - 1, 0))
    return functional.conv3d(padded, weight, bias, (1, stride, stride)).movedim(0, 3)


def _product(candidate: Candidate[Any], rig: Rig) -> None:
    shape, objections = gemm.Shape(3, 80, 48, 2), []
    for precision in _precisions(candidate):
        ws = rig.workspace(precision, {}, kernels=candidate.kernel)
        objections.append(candidate.objection(ws, shape))
        if objections[-1] is None:
            size = 1e7 if ws.dtype == torch.float32 else 1  # far beyond fp16
            values, weights = seeded("x", 2, 70, 3, 48, scale=size).to(ws.dtype), seeded("w", *shape).to(ws.dtype)
            result = candidate.run(ws, weights.to(rig.device))(
                values.to(rig.device), ws.buffers.get("ping", (1, 70, 3, 80))
            )
            expected = torch.einsum("tngc,gkct->ngk", values.float(), weights.float())[None]
            expect_close(f"a product in {precision}", result, expected, torch.float16 if candidate.coarse else ws.dtype)
    if all(objections):
        raise SkippedError(objections[0])


def _statistics(candidate: Candidate[Any], rig: Rig) -> None:
    ws = rig.workspace("fp32", {}, kernels=candidate.kernel)
    if objection := candidate.objection(ws):
        raise SkippedError(objection)
    x, gain, bias = seeded("x", 1500, 64) + 3, seeded("gain", 64), seeded("bias", 64)
    found = candidate.run(ws, *(tensor.to(rig.device) for tensor in (x, gain, bias)), 1e-6)
    expected = functional.group_norm(x.T[None], statistics.GROUPS, gain, bias, 1e-6)[0].T
    expect_close("a GroupNorm", x * found.scale.cpu() + found.shift.cpu(), expected, torch.float32)


def _vae_attention(rig: Rig) -> None:
    q, k, v = parts = seeded("qkv", 3, 300, 512)
    out = torch.empty(q.shape, device=rig.device)
    placed = parts.to(rig.device)
    layers.attend(rig.workspace("fp32", {}, kernels=False), placed[0], placed[1], placed[2], out)
    expect_close("one head of 512", out, (q @ k.T * 512**-0.5).softmax(1) @ v, torch.float32)


def _heads(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    mask: Tensor | None = None,
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
) -> Tensor:
    if not skip_reshape:
        q, k, v = (tensor.unflatten(2, (heads, -1)).transpose(1, 2) for tensor in (q, k, v))
    out = functional.scaled_dot_product_attention(q, k, v, mask)
    return out if skip_output_reshape else out.transpose(1, 2).flatten(2)


def _rewrite(candidate: Candidate[Any], rig: Rig) -> None:
    q, k, v = seeded("qkv", 3, 2, 200, 512).bfloat16().half().float()
    k, v = (tensor[:, torch.arange(200).clamp_max(39)] for tensor in (k, v))  # a prompt of 39 tokens, and its padding
    fused = FusedAttention(rig.hardware, rig.device)
    fused.forced = True  # at this length too
    for dtype in (torch.bfloat16 if candidate.kernel else torch.float32, torch.float16):
        a, b, c = (tensor.to(rig.device, dtype) for tensor in (q, k, v))
        call = rewrites.Call(_heads, a, b, c, 4, {}, 40, fused, True)
        if candidate.kernel and (objection := candidate.objection(call)):
            raise SkippedError(objection)
        expect_close(f"four heads in {dtype}", candidate.run(call), _heads(q, k, v, 4), dtype)


def _reader(rig: Rig) -> None:
    """More pieces than the reader has buffers, so that each buffer is used again."""
    stored = (torch.arange((IN_FLIGHT + 1) * PIECE_BYTES // 2 + 5, dtype=torch.int32) % 2039).half()
    with tempfile.TemporaryDirectory(prefix="rocm-ninodes-") as folder:
        path = Path(folder) / "weights.safetensors"
        safetensors.torch.save_file({"weight": stored}, path)
        with path.open("rb", buffering=0) as file:
            entry = read_header(path.name, file, path.stat().st_size).entries["weight"]
            reader = Reader(path.name, file, lambda count: None)
            copies = [reader.read(entry, rig.device, dtype).cpu() for dtype in (torch.float16, torch.float32)]
            reader.close()
    if not all(torch.equal(copy.half(), stored) for copy in copies):
        raise WrongError("a weight differs from the file")
