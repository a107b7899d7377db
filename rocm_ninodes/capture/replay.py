"""Replaying a capture without ComfyUI: every decision again, and the engine's whole computation."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import CaptureError, NinodesError, NonFiniteError
from ..hardware import Hardware, describe
from ..journal import journal
from ..kernels.launch import kernels_for
from ..latents import check_layout, check_values
from ..loading import header
from ..loading.completeness import check_complete
from ..loading.identity import container_of
from ..policy import MIXED, Policy, choose_policy, policy_for, requested_vae_dtype
from ..race import clear_winner
from ..sampling.headroom import batch_factor
from ..store import store_for
from ..vae.blending import stock_tile
from ..vae.engine import run_plan
from ..vae.plan import Job, make_plan, weight_shapes
from .reader import load_capture
from .values import TAG, to_plain
from .weights import load_weights

TOLERANCE = 1e-4
"""For fp32: the largest difference, in pixels of 0 to 1 or relative to a latent's largest value."""
MIXED_TOLERANCE = 1.5e-3
"""The same for `mixed`."""
DECISIONS: dict[str, Callable[..., object]] = {
    "policy": choose_policy,
    "values": check_values,
    "latent layout": check_layout,
    "memory plan": make_plan,
    "stock tiles": stock_tile,
    "headroom": batch_factor,
    "race": clear_winner,
    "file type": container_of,
    "header length": header.check_length,
    "header layout": header.check_layout,
    "completeness": check_complete,
}
_RECORDS: dict[str, Callable[..., object]] = {"Hardware": Hardware, "Policy": Policy, "Job": Job}


@dataclass(frozen=True)
class Verdict:
    """What a replay checked, and how that went."""

    node: str
    checked: str
    error: float | None = None
    """The largest difference, if something was computed."""
    mismatch: str | None = None
    skipped: str | None = None
    """Why no model ran, if none did."""


@dataclass(frozen=True)
class Settings:
    """What to try in place of what was recorded."""

    tile_size: int | None = None
    precision: str = "auto"
    device: str = "cpu"


def replay(path: Path, settings: Settings | None = None) -> Verdict:
    """Replay one capture. Raises CaptureError if it cannot be used."""
    capture = load_capture(path)
    with coherent():
        mismatches = [_redecide(entry, capture) for entry in capture["decisions"]]
        checked = ", ".join(dict.fromkeys(entry["name"] for entry in capture["decisions"])) or "nothing"
        mismatch = next(filter(None, mismatches), None)
        if capture.get("computation") is None:
            return Verdict(
                capture["node"], f"{checked}; the model itself was not run", None, mismatch, "that needs --comfyui"
            )
        error, wrong = _recompute(capture, path.parent, settings or Settings())
        network = capture["computation"]["network"]
        return Verdict(capture["node"], f"{network} in full; {checked}", error, mismatch or wrong)


@contextmanager
def coherent() -> Iterator[None]:
    """Refuse a capture whose fields, though plain values, are not what a capture has."""
    try:
        yield
    except NinodesError:
        raise
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise CaptureError(f"its contents do not fit together ({type(error).__name__}: {error})") from error


def difference(result: Tensor, expected: Tensor, *dtypes: torch.dtype, mixed: bool = False) -> tuple[float, str | None]:
    """The largest difference, and what is wrong with it for results that were computed in `dtypes`, or `mixed`."""
    if result.shape != expected.shape:
        return math.inf, f"the shape is {list(result.shape)}, and {list(expected.shape)} was recorded"
    errors = (result.float().cpu() - expected.float()).abs() / max(1.0, float(expected.abs().max()))
    epsilon = max(torch.finfo(dtype).eps for dtype in (*dtypes, expected.dtype))
    if epsilon < TOLERANCE:
        bound = MIXED_TOLERANCE if mixed else TOLERANCE
        wrong = None if errors.max() <= bound else f"the largest difference is above {bound}"
    else:  # single values stray far in 16 bits, so the mean decides
        wrong = None if errors.mean() <= 2 * epsilon else f"the mean difference is above {2 * epsilon:.2g}"
    return float(errors.max()), wrong


def _redecide(entry: dict[str, Any], capture: dict[str, Any]) -> str | None:
    if entry["name"] not in DECISIONS:
        raise CaptureError(f"it holds a decision that this release does not know, {entry['name']!r}: update the pack")
    arguments = {name: _revive(value) for name, value in entry["arguments"].items()}
    job = arguments.get("job")
    if job and (min(job.shape) < 1 or math.prod(job.shape) > _count(capture["inputs"]) or len(job.weights) > 5000):
        raise CaptureError("it declares a job that is absurdly larger than its inputs")
    with journal() as entries, suppress(NinodesError):  # the journal has the error
        DECISIONS[entry["name"]](**arguments)
    now, then = (
        to_plain({key: each[key] for key in ("result", "error") if key in each}) for each in (entries[-1], entry)
    )
    return None if now == then else f"{entry['name']} gives {now}, and {then} was recorded"


def _revive(value: Any) -> Any:
    if isinstance(value, dict) and value.get(TAG) == "record":
        return _RECORDS[value["type"]](**value["fields"])
    return value


def _count(value: Any) -> int:
    """The tensor elements in a value."""
    if isinstance(value, dict | list | tuple):
        return sum(map(_count, value.values() if isinstance(value, dict) else value))
    return value.numel() if isinstance(value, Tensor) else 0


def _recompute(capture: dict[str, Any], folder: Path, settings: Settings) -> tuple[float | None, str | None]:
    computation = capture["computation"]
    weights, clip, device = (
        load_weights(folder, capture.get("weights")),
        computation["clip"],
        torch.device(settings.device),
    )
    dtype, decoding = (
        requested_vae_dtype(settings.precision) or computation["dtype"],
        computation["network"].endswith("decode"),
    )
    was_mixed = bool(computation.get("mixed"))
    hardware, mixed = describe(device), was_mixed if settings.precision == "auto" else settings.precision == MIXED
    policy = replace(policy_for(hardware), profile=capture["policy"]["fields"]["profile"])
    job = Job(
        computation["network"], weight_shapes(weights), tuple(clip.shape), dtype, torch.float32, device.type, mixed
    )
    plan = make_plan(job, policy, computation["tile"] if settings.tile_size is None else settings.tile_size)
    failure = (capture.get("error") or {}).get("type")
    try:
        result = run_plan(
            plan,
            weights,
            clip,
            device,
            store=store_for(hardware),
            kernels=kernels_for(hardware, device, dtype, mixed=mixed),
            prepare=None if decoding else lambda frames: frames * 2 - 1,
            finish=(lambda frames: ((frames + 1) / 2).clamp(0, 1)) if decoding else None,
        ).output
    except NonFiniteError:
        return None, None if failure == NonFiniteError.__name__ else "the result is not finite"
    if failure is not None:
        return None, f"it succeeds, and {failure} was recorded"

    output = capture["output"]["samples"] if isinstance(capture["output"], dict) else capture["output"]
    expected = output if decoding else output.movedim(1, -1)
    if result.numel() == expected.numel() and result.shape[2:] == expected.shape[-3:]:
        result = result.view(expected.shape)  # nodes join batch and frames in different ways
    return difference(result, expected, dtype, computation["dtype"], mixed=mixed or was_mixed)
