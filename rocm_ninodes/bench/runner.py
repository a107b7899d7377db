"""Running a case: a warm-up, then rounds in which the variants take turns."""

import itertools
import json
import math
import shutil
from collections.abc import Callable, Collection
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..accuracy import breach_by_fp64
from ..commands.server import Server
from ..errors import NinodesError
from ..workflows.building import instrument, sources_of
from ..workflows.twins import BLENDING
from .case import OURS, STOCK, Case, Variant
from .checking import bound_for, difference, fault_of, psnr

_NEAR = 0.1
"""Beyond this difference no rounding is to blame, and fp64 is not asked."""
_serials = itertools.count()


def machine_facts(server: Server) -> dict[str, Any]:
    """The device, the policy and the versions, as the server sees them."""
    return _facts(server)


def measurable(server: Server, kinds: Collection[str]) -> list[str]:
    """Those of these node types that the probe can run in their place."""
    return list(_facts(server, kinds=list(kinds))["plain"])


def _facts(server: Server, **question: object) -> dict[str, Any]:
    entry = server.run({"facts": instrument("Facts", serial=next(_serials), **question)})
    return dict(json.loads(entry["outputs"]["facts"]["text"][0]))


def run_case(
    server: Server, case: Case, runs: int, report: Callable[[str], None], traces: Path | None = None
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The case's results as docs/benchmark.md describes them, and each variant's last picture as a PNG."""
    variants: dict[str, Any] = {}
    first: dict[str, dict[str, Path]] = {}

    @cache
    def in_fp64() -> dict[str, Path]:
        report("stock in fp64, to settle a difference")
        try:
            return run_once(server, case, case.variants[STOCK], "keep", "fp64")[0]
        except NinodesError:  # it may not fit, and the difference then stands
            return {}

    for label, variant in case.variants.items():
        report(f"warm-up, {label}")
        first[label], _ = run_once(server, case, variant, "keep")
        nodes = {
            key: {
                "class_type": variant.workflow[key]["class_type"],
                "first_seconds": record_of(prefix)["seconds"],
                "model_bytes": record_of(prefix)["model_bytes"],
                "steps": record_of(prefix)["steps"],
                "seconds": [],
                "peak_bytes": [],
                **dict.fromkeys(("difference", "psnr", "fault", "route", "reason")),
            }
            for key, prefix in first[label].items()
        }
        variants[label] = {"seconds": [], "memory_share": 0.0, "approximate": False, "nodes": nodes}
        _check(case, variants, label, first[label], first, in_fp64)

    for index in range(runs):
        for label in list(case.variants)[:: -1 if index % 2 else 1]:
            report(f"run {index + 1} of {runs}, {label}")
            prefixes, seconds = run_once(server, case, case.variants[label], "keep")
            result = variants[label]
            result["seconds"].append(seconds)
            _check(case, variants, label, prefixes, first, in_fp64)
            for key, prefix in prefixes.items():
                record = record_of(prefix)
                result["memory_share"] = max(result["memory_share"], record["memory_share"])
                for field in ("seconds", "peak_bytes"):
                    result["nodes"][key][field].append(record[field])
                prefix.with_suffix(".npy").unlink(missing_ok=True)

    # Counting and profiling slow a run down, so they get runs of their own.
    for label, variant in case.variants.items():
        if case.counted or label == OURS:
            report(f"counting operations, {label}")
            for key, prefix in run_once(server, case, variant, "count")[0].items():
                variants[label]["nodes"][key] |= {
                    name: record_of(prefix)[name] for name in ("flops", "counts", "choices")
                }
        if traces is not None:
            report(f"profiling, {label}")
            traces.mkdir(parents=True, exist_ok=True)
            for key, prefix in run_once(server, case, variant, "profile")[0].items():
                shutil.move(prefix.with_suffix(".trace.json"), traces / f"{file_stem(f'{label} {key}')}.json")

    shots = {label: [prefix.with_suffix(".png") for prefix in prefixes.values()] for label, prefixes in first.items()}
    pictures = {label: path.read_bytes() for label, paths in shots.items() for path in paths if path.is_file()}
    return {"title": case.title, "weights": case.weights, "variants": variants}, pictures


def _check(
    case: Case,
    variants: dict[str, Any],
    label: str,
    run: dict[str, Path],
    first: dict[str, dict[str, Path]],
    in_fp64: Callable[[], dict[str, Path]],
) -> None:
    """Note one run's routes, and judge its results by stock's first ones. The worst of all runs stays."""
    records = {key: record_of(prefix) for key, prefix in run.items()}
    variant, theirs = variants[label], [record_of(prefix) for prefix in first[STOCK].values()]
    bound = bound_for([*records.values(), *theirs])
    rough = {key for key, record in records.items() if record["approximate"]}
    rough |= {key for key, entry in case.variants[STOCK].workflow.items() if entry["class_type"] in BLENDING}
    variant["approximate"] |= bool(rough)
    unsteady = label != STOCK and any(node["fault"] for node in variants[STOCK]["nodes"].values())
    for key, prefix in run.items():
        node, result, stock = variant["nodes"][key], _output(prefix), _output(first[STOCK][key])
        if not case.variants[label].comparable:
            fault = fault_of(result, _output(first[label][key]), bound)
        else:
            approximate = label != STOCK and rough.intersection(sources_of(case.variants[label].workflow, [key]))
            fault = fault_of(result, stock, None if approximate or unsteady else bound)
            near = label != STOCK and bound.largest < math.inf and (difference(result, stock) or 1) < _NEAR
            if fault and near and key in in_fp64() and (truth := _output(in_fp64()[key])) is not None:
                assert result is not None
                assert stock is not None
                node["judged_in_fp64"], fault = True, breach_by_fp64(result, stock, truth, bound) and fault
        node["fault"] = node["fault"] or fault
        if (found := difference(result, stock)) is not None and found >= (node["difference"] or 0):
            node["difference"] = found
            node["psnr"] = psnr(result, stock) if prefix.with_suffix(".png").is_file() else None
        if node["route"] in (None, OURS):
            node["route"], node["reason"] = records[key]["route"], records[key]["reason"]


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


def _output(prefix: Path) -> Tensor | None:
    path = prefix.with_suffix(".npy")
    return torch.from_numpy(np.load(path)) if path.is_file() else None
