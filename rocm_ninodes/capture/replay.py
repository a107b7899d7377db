"""Replaying a capture without ComfyUI: every decision again, and the engine's whole computation."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import CaptureError, NinodesError
from ..hardware import Hardware
from ..latents import check_layout, check_values
from ..loading import header
from ..loading.completeness import check_complete
from ..loading.identity import container_of
from ..policy import Policy, choose_policy
from ..records.journal import journal
from ..sampling.headroom import batch_factor
from ..tuning.race import clear_winner
from ..vae.blending import stock_tile
from ..vae.plan import Job, make_plan
from .reader import load_capture
from .recompute import recompute
from .values import TAG, to_plain
from .weights import load_weights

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
    "header layout": header.check_spans,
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
        settings, weights = settings or Settings(), load_weights(path.parent, capture.get("weights"))
        device = torch.device(settings.device)
        computed, error, wrong = recompute(capture, weights, settings.precision, settings.tile_size, device)
        return Verdict(capture["node"], f"{computed}; {checked}", error, mismatch or wrong)


@contextmanager
def coherent() -> Iterator[None]:
    """Refuse a capture whose fields, though plain values, are not what a capture has."""
    try:
        yield
    except NinodesError:
        raise
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise CaptureError(f"its contents do not fit together ({type(error).__name__}: {error})") from error


def _redecide(entry: dict[str, Any], capture: dict[str, Any]) -> str | None:
    if entry["name"] not in DECISIONS:
        raise CaptureError(f"it holds a decision that this release does not know, {entry['name']!r}: update the pack")
    arguments = {name: _revive(value) for name, value in entry["arguments"].items()}
    job = arguments.get("job")
    most = 4 * _count(capture["inputs"])  # a VAE may fill up a picture's channels
    if job and (min(job.shape) < 1 or math.prod(job.shape) > most or len(job.weights) > 5000):
        raise CaptureError("it declares a job that is absurdly larger than its inputs")
    with journal() as entries, suppress(NinodesError):  # the journal has the error
        DECISIONS[entry["name"]](**arguments)
    now, then = (
        to_plain({key: decision[key] for key in ("result", "error") if key in decision})
        for decision in (entries[-1], entry)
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
