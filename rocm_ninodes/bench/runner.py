"""Running a case: a warm-up, then rounds in which the variants take turns."""

import itertools
import json
import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ..server import Server
from ..workflows.building import instrument
from .cases import STOCK, Case, Variant

_serials = itertools.count()


def machine_facts(server: Server) -> dict[str, Any]:
    """The device, the policy and the versions, as the server sees them."""
    entry = server.run({"facts": instrument("Facts", serial=next(_serials))})
    return dict(json.loads(entry["outputs"]["facts"]["text"][0]))


def run_case(
    server: Server, case: Case, runs: int, report: Callable[[str], None], traces: Path | None = None
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The case's results as docs/benchmark.md describes them, and each variant's last picture as a PNG."""
    variants: dict[str, Any] = {}
    kept: dict[str, dict[str, Path]] = {}
    for label, variant in case.variants.items():
        report(f"warm-up, {label}")
        kept[label], _ = run_once(server, case, variant, "keep")
        nodes = {
            key: {
                "class_type": variant.workflow[key]["class_type"],
                "first_seconds": record_of(prefix)["seconds"],
                "model_bytes": record_of(prefix)["model_bytes"],
                "seconds": [],
                "peak_bytes": [],
                "difference": _difference(prefix, kept[STOCK][key]),
                "psnr": _psnr(prefix, kept[STOCK][key]),
            }
            for key, prefix in kept[label].items()
        }
        variants[label] = {"seconds": [], "memory_share": 0.0, "nodes": nodes}

    for index in range(runs):
        for label in list(case.variants)[:: -1 if index % 2 else 1]:
            report(f"run {index + 1} of {runs}, {label}")
            prefixes, seconds = run_once(server, case, case.variants[label])
            result = variants[label]
            result["seconds"].append(seconds)
            for key, record in zip(prefixes, map(record_of, prefixes.values()), strict=True):
                result["memory_share"] = max(result["memory_share"], record["memory_share"])
                for field in ("seconds", "peak_bytes"):
                    result["nodes"][key][field].append(record[field])

    # Counting and profiling slow a run down, so they get runs of their own.
    for label, variant in case.variants.items():
        if case.counted:
            report(f"counting operations, {label}")
            for key, prefix in run_once(server, case, variant, "count")[0].items():
                variants[label]["nodes"][key]["flops"] = record_of(prefix)["flops"]
        if traces is not None:
            report(f"profiling, {label}")
            traces.mkdir(parents=True, exist_ok=True)
            for key, prefix in run_once(server, case, variant, "profile")[0].items():
                shutil.move(prefix.with_suffix(".trace.json"), traces / f"{file_stem(f'{label} {key}')}.json")

    shots = {label: [prefix.with_suffix(".png") for prefix in prefixes.values()] for label, prefixes in kept.items()}
    pictures = {label: path.read_bytes() for label, paths in shots.items() for path in paths if path.is_file()}
    return {"title": case.title, "weights": case.weights, "variants": variants}, pictures


def file_stem(text: str) -> str:
    """A text as part of a file name that suits every system."""
    return "-".join("".join(letter if letter.isalnum() else " " for letter in text).split())


def run_once(server: Server, case: Case, variant: Variant, *conditions: str) -> tuple[dict[str, Path], float]:
    """Each measured node's file prefix, and the whole time. A new prefix is a new input, which defeats the cache."""
    prefixes = {key: server.folder / f"probe-{next(_serials)}" for key in case.measured}
    workflow = dict(variant.workflow)
    for key, prefix in prefixes.items():
        settings = {"node": workflow[key]["class_type"], "prefix": str(prefix)}
        workflow[key] = instrument(
            "", **settings, conditions=[*variant.conditions, *conditions], **workflow[key]["inputs"]
        )
    events = server.run(workflow)["events"]
    whole = (events["execution_success"]["timestamp"] - events["execution_start"]["timestamp"]) / 1000
    return prefixes, whole - sum(record_of(prefix)["overhead_seconds"] for prefix in prefixes.values())


def record_of(prefix: Path) -> dict[str, Any]:
    """What the probe wrote about one node."""
    return dict(json.loads(prefix.with_suffix(".json").read_bytes()))


def _difference(prefix: Path, reference: Path) -> float | None:
    """The largest difference: in pixels of 0 to 1, or relative to the largest value if that is above 1."""
    if (pair := _outputs(prefix, reference)) is None:
        return None
    largest = float(np.abs(pair[0] - pair[1]).max() / max(1.0, np.abs(pair[1]).max()))
    return largest if np.isfinite(largest) else None


def _psnr(prefix: Path, reference: Path) -> float | None:
    """In dB, for pictures that differ."""
    pair = _outputs(prefix, reference) if prefix.with_suffix(".png").is_file() else None
    error = float(np.square(pair[0] - pair[1]).mean()) if pair else 0.0
    return -10 * math.log10(error) if 0 < error < math.inf else None


def _outputs(*prefixes: Path) -> list[np.ndarray] | None:
    paths = [each.with_suffix(".npy") for each in prefixes]
    arrays = [np.load(path) for path in paths if path.is_file()]
    return arrays if len(arrays) == 2 and arrays[0].shape == arrays[1].shape and arrays[0].size else None
