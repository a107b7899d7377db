"""Running a case: a warm-up, then rounds in which the variants take turns."""

import itertools
import json
import math
import shutil
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np
import torch
from torch import Tensor

from ..accuracy import bound_for, breach_by_fp64
from ..commands.server import Server, Workflow
from ..comparison.judging import likeness_of
from ..comparison.prompts import instrumented
from ..errors import NinodesError
from ..records.outcome import OURS, STOCK
from ..text import read_json
from ..workflows.building import probe_node, sources_of
from ..workflows.twins import BLENDING, is_link
from .case import Case

_NEAR = 0.1
"""Beyond this difference no rounding is to blame, and fp64 is not asked."""
_MODEL_INPUTS = ("model", "guider", "vae")
_serials = itertools.count()


class Probed(NamedTuple):
    """What the probe has written about one node in one run."""

    prefix: Path
    """Of its files."""
    record: dict[str, Any]

    def result(self) -> Tensor | None:
        """What the node gave, under the condition "keep"."""
        path = self.prefix.with_suffix(".npy")
        return torch.from_numpy(np.load(path)) if path.is_file() else None


def machine_facts(server: Server) -> dict[str, Any]:
    """The device, the policy and the versions, as the server sees them."""
    entry = server.run({"facts": probe_node("Facts", serial=next(_serials))})
    return dict(json.loads(entry["outputs"]["facts"]["text"][0]))


@cache
def output_count(server: Server, kind: str) -> int:
    """How many outputs a type of node has. One that the server lacks has none."""
    return len(server.call(f"/object_info/{quote(kind, safe='')}").get(kind, {}).get("output", ()))


def run_once(
    server: Server, workflow: Workflow, measured: Sequence[str], *conditions: str
) -> tuple[dict[str, Probed], float]:
    """Run a workflow with these nodes measured, also if ComfyUI has their results. Gives them, and the whole time."""
    prefixes = {key: str(server.folder / f"probe-{next(_serials)}") for key in measured}
    kept = [[key, slot] for key in measured for slot in range(output_count(server, workflow[key]["class_type"]) or 1)]
    name = f"bench {next(_serials)}"
    stopwatch = probe_node("Stopwatch", comparison=name, prefixes=prefixes, kept=kept, conditions=conditions)
    stages = {key: [each for each in _MODEL_INPUTS if is_link(workflow[key]["inputs"].get(each))] for key in measured}
    events = server.run(instrumented(workflow, stopwatch, stages, kept, comparison=name, run=0))["events"]
    whole = (events["execution_success"]["timestamp"] - events["execution_start"]["timestamp"]) / 1000
    nodes = {key: Probed(Path(path), read_json(Path(f"{path}.json"))) for key, path in prefixes.items()}
    return nodes, whole - sum(probed.record["overhead_seconds"] for probed in nodes.values())


def run_case(
    server: Server, case: Case, runs: int, report: Callable[[str], None], traces: Path | None = None
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The case's results as docs/benchmark.md describes them, and each variant's last picture as a PNG."""
    variants: dict[str, Any] = {}
    first: dict[str, dict[str, Probed]] = {}

    def run(label: str, *conditions: str) -> tuple[dict[str, Probed], float]:
        variant = case.variants[label]
        return run_once(server, variant.workflow, case.measured, *variant.conditions, *conditions)

    @cache
    def in_fp64() -> dict[str, Probed]:
        report("stock in fp64, to settle a difference")
        try:
            return run(STOCK, "keep", "fp64")[0]
        except NinodesError:  # it may not fit, and the difference then stands
            return {}

    for label, variant in case.variants.items():
        report(f"warm-up, {label}")
        first[label], _ = run(label, "keep")
        nodes = {
            key: {
                "class_type": variant.workflow[key]["class_type"],
                "first_seconds": record["seconds"],
                "model_bytes": record["model_bytes"],
                "steps": record["steps"],
                "seconds": [],
                "peak_bytes": [],
                **dict.fromkeys(("difference", "psnr", "fault", "route", "reason")),
            }
            for key, (_, record) in first[label].items()
        }
        variants[label] = {"seconds": [], "memory_share": 0.0, "approximate": False, "nodes": nodes}
        _check(case, variants, label, first[label], first, in_fp64)

    for index in range(runs):
        for label in list(case.variants)[:: -1 if index % 2 else 1]:
            report(f"run {index + 1} of {runs}, {label}")
            probed, seconds = run(label, "keep")
            result = variants[label]
            result["seconds"].append(seconds)
            _check(case, variants, label, probed, first, in_fp64)
            for key, (prefix, record) in probed.items():
                result["memory_share"] = max(result["memory_share"], record["memory_share"])
                for field in ("seconds", "peak_bytes"):
                    result["nodes"][key][field].append(record[field])
                prefix.with_suffix(".npy").unlink(missing_ok=True)

    # Counting and profiling slow a run down, so they get runs of their own.
    for label in case.variants:
        if case.counted or label == OURS:
            report(f"counting operations, {label}")
            for key, (_, record) in run(label, "count")[0].items():
                variants[label]["nodes"][key] |= {name: record[name] for name in ("flops", "counts", "choices")}
        if traces is not None:
            report(f"profiling, {label}")
            traces.mkdir(parents=True, exist_ok=True)
            for key, (prefix, _) in run(label, "profile")[0].items():
                shutil.move(prefix.with_suffix(".trace.json"), traces / f"{file_stem(f'{label} {key}')}.json")

    shots = [(label, each.prefix.with_suffix(".png")) for label in first for each in first[label].values()]
    pictures = {label: path.read_bytes() for label, path in shots if path.is_file()}
    return {"title": case.title, "weights": case.weights, "variants": variants}, pictures


def _check(
    case: Case,
    variants: dict[str, Any],
    label: str,
    run: dict[str, Probed],
    first: dict[str, dict[str, Probed]],
    in_fp64: Callable[[], dict[str, Probed]],
) -> None:
    """Note one run's routes, and judge its results by stock's first ones. The worst of all runs stays."""
    precisions: dict[bool, list[str]] = {True: [], False: []}
    for _, record in (*run.values(), *first[STOCK].values()):  # a node inherits the rounding of earlier ones
        precisions[record["samples"]] += record["precisions"]
    bound = bound_for(samplers=precisions[True], vaes=precisions[False])
    rough = {key for key, probed in run.items() if probed.record["approximate"]}
    rough |= {key for key, entry in case.variants[STOCK].workflow.items() if entry["class_type"] in BLENDING}
    variants[label]["approximate"] |= bool(rough)
    unsteady = any(entry["fault"] for entry in variants[STOCK]["nodes"].values())
    for key, probed in run.items():
        entry = variants[label]["nodes"][key]
        result = probed.result()
        stock = first[STOCK][key].result()
        is_excused = label != STOCK and (
            unsteady or rough.intersection(sources_of(case.variants[label].workflow, [key]))
        )
        found = likeness_of(result, stock, None if is_excused else bound)
        fault = found.fault
        is_near = label != STOCK and bound.largest < math.inf and (found.largest or 1) < _NEAR
        if not case.variants[label].comparable:
            fault = likeness_of(result, first[label][key].result(), bound).fault
        elif fault and is_near and key in in_fp64() and (truth := in_fp64()[key].result()) is not None:
            assert result is not None
            assert stock is not None
            entry["judged_in_fp64"] = True
            fault = breach_by_fp64(result, stock, truth, bound) and fault
        entry["fault"] = entry["fault"] or fault
        if found.largest is not None and found.largest >= (entry["difference"] or 0):
            entry["difference"] = found.largest
            entry["psnr"] = found.psnr if probed.prefix.with_suffix(".png").is_file() else None
        if entry["route"] in (None, OURS):
            entry.update(route=probed.record["route"], reason=probed.record["reason"])


def file_stem(text: str) -> str:
    """A text as part of a file name that suits every system."""
    return "-".join("".join(letter if letter.isalnum() else " " for letter in text).split())
