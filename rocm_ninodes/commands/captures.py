"""`replay` and `inspect`."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..capture.reader import load_capture
from ..capture.replay import Settings, Verdict, replay
from ..capture.values import TAG
from ..errors import CaptureError, NinodesError
from ..log import size_text
from ..text import printable
from .rerun import Rerunner, rerunner
from .server import Host

_SHOWN = ("format", "node", "summary", "error", "versions", "hardware", "policy", "inputs", "output", "weights")


def find_captures(paths: Sequence[Path]) -> list[Path]:
    """The files that were named, and every .pkl under the folders."""
    for path in paths:
        if not path.exists():
            raise NinodesError(f"{path} does not exist.")
    found = [file for path in paths for file in (sorted(path.rglob("*.pkl")) if path.is_dir() else [path])]
    if not found:
        raise NinodesError("There is no capture (.pkl) there. Start ComfyUI with ROCM_NINODES_DEBUG=1 to record some.")
    return found


def replay_all(paths: Sequence[Path], settings: Settings, host: Host | None = None, models: Sequence[Path] = ()) -> int:
    """Print a row for each capture. Returns 0 if all match, 1 after a mismatch, and 2 after a refusal."""
    try:
        torch.empty(1, device=settings.device)
    except (RuntimeError, AssertionError) as error:
        raise NinodesError(f"--device {settings.device} cannot be used: {str(error).splitlines()[0]}") from None
    files, status = find_captures(paths), 0
    with ExitStack() as stack:
        rerun = stack.enter_context(rerunner(host, models)) if host else None
        for path in files:
            started = time.perf_counter()
            try:
                verdict = _verdict(path, settings, rerun)
            except NinodesError as error:
                print(printable(f"REFUSED   {path.name}: {error}")[:600], flush=True)
                status = 2
                continue
            error_text = "" if verdict.error is None else f"  error {verdict.error:.1e}"
            seconds = time.perf_counter() - started
            row = f"{path.name}  {verdict.node}  checked: {verdict.checked}{error_text}  {seconds:.2f} s"
            if verdict.mismatch:
                row = f"MISMATCH  {row}: {verdict.mismatch}"
            else:
                row = f"skipped   {row}, because {verdict.skipped}" if verdict.skipped else f"ok        {row}"
            print(printable(row), flush=True)
            status = max(status, int(verdict.mismatch is not None))
    return status


def inspect_all(paths: Sequence[Path]) -> int:
    """Print what each capture holds. Returns 2 if one was refused."""
    status = 0
    for path in find_captures(paths):
        try:
            capture = load_capture(path)
        except CaptureError as error:
            print(printable(f"REFUSED   {path.name}: {error}")[:600])
            status = 2
            continue
        shown = {key: capture[key] for key in _SHOWN if capture.get(key) is not None}
        shown["cost"] = f"{capture['seconds']:.2f} s, peak memory +{size_text(capture['peak_bytes'] % 2**63)}"
        shown["decisions"] = ", ".join(
            str(decision.get("name")) for decision in capture["decisions"] if isinstance(decision, dict)
        )
        print(*(printable(line)[:300] for line in _outline(path.name, shown, 0)), sep="\n")
    return status


def _verdict(path: Path, settings: Settings, rerun: Rerunner | None) -> Verdict:
    verdict = replay(path, settings)
    if rerun is None:
        return verdict
    whole = rerun(path, settings)
    if isinstance(whole, str):
        return replace(verdict, skipped=verdict.skipped and whole)
    return replace(whole, mismatch=verdict.mismatch or whole.mismatch)


def _outline(label: str, value: Any, depth: int) -> Iterator[str]:
    indent = "  " * depth
    if isinstance(value, dict) and value.get(TAG) == "record":
        value = value.get("fields")
    if isinstance(value, Tensor):
        yield f"{indent}{label}: tensor {list(value.shape)} {str(value.dtype).removeprefix('torch.')}"
    elif isinstance(value, dict | list | tuple) and value:
        yield f"{indent}{label}:"
        items = [item for item in (value.items() if isinstance(value, dict) else enumerate(value)) if item[0] != TAG]
        for key, item in items[:24]:
            yield from _outline(str(key), item, depth + 1)
        if len(items) > 24:
            yield f"{indent}  and {len(items) - 24} more"
    else:
        yield f"{indent}{label}: {f'{len(value)} bytes' if isinstance(value, bytes) else value}"
