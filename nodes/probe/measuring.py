"""What `bench` adds to Compare's instruments: its conditions, its exact gauges, and files for another process."""

import copy
import json
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any
from unittest.mock import patch

import comfy.model_management as management
import comfy.model_patcher
import comfy.utils
import folder_paths
import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ...rocm_ninodes.bench.gauges import TodaysAttention, flop_counter, measure_exactly, unfolding
from ...rocm_ninodes.bench.workflows import MODEL_FOLDERS
from ...rocm_ninodes.device.meter import Reading
from ...rocm_ninodes.hardware import describe
from ...rocm_ninodes.ledger.tracer import Tracer
from ...rocm_ninodes.operations.attention import rewrites
from ...rocm_ninodes.operations.convolution import choice
from ...rocm_ninodes.operations.linear import forms
from ...rocm_ninodes.policy import dtype_name
from ...rocm_ninodes.records.outcome import BLENDED, OURS, STOCK, Fidelity, RunOutcome
from ..compare.recorder import Timer, image_of
from ..host.execution import Execution
from ..host.patchers import compute_dtype
from ..run.recording import weight_sample
from ..run.running import RECENT

_RACED = {candidate.name for field in (choice.CANDIDATES, forms.CANDIDATES, rewrites.REWRITES) for candidate in field}
_CONDITIONS: dict[str, Any] = {
    "unfolding": unfolding,
    "today's attention": TodaysAttention,
    "no mmap": lambda: patch.object(comfy.utils, "DISABLE_MMAP", True),  # what the flag --disable-mmap sets
}


class Probe:
    """The recorder of one run. It writes each measured node's cost, result and picture to files of its prefix."""

    def __init__(
        self, execution: Execution, prefixes: dict[str, str], kept: list[list[Any]], conditions: list[str]
    ) -> None:
        self._prompt = execution.prompt
        self._prefixes = prefixes
        self._kept = kept
        self._conditions = conditions
        self._readings: dict[str, Reading] = {}
        self._records: dict[str, dict[str, Any]] = {}
        self._given_in: dict[str, list[str]] = defaultdict(list)
        """By node, the precisions of the models that it takes."""
        self._outputs: dict[str, dict[int, Any]] = defaultdict(dict)
        self.timer = Timer(execution, self._gauge, self._readings)

    def look(self, stage: str, model: Any) -> Any:
        """Note the precision of a model, a guider or a VAE. Under the condition "fp64", give a VAE in that."""
        if hasattr(patcher := getattr(model, "model_patcher", model), "get_model_object"):
            self._given_in[stage].append(dtype_name(compute_dtype(patcher)))
        elif hasattr(model, "vae_dtype"):
            model = in_fp64(model) if "fp64" in self._conditions else model
            self._given_in[stage].append(dtype_name(model.vae_dtype))
        return model

    def keep(self, run: int, index: int, values: Sequence[Any]) -> None:
        """Take one output of a measured node, and write the node's files when all have come."""
        started = time.perf_counter()
        key, slot = self._kept[index]
        self._outputs[key][slot] = values[0] if len(values) == 1 else list(values)
        if len(self._outputs[key]) < sum(link[0] == key for link in self._kept):
            return
        outputs = [value for _, value in sorted(self._outputs.pop(key).items())]
        if "keep" in self._conditions:
            _save(outputs, self._prefixes[key])
        record = self._records[key] | asdict(self._readings[key])
        record["precisions"] = record["precisions"] or [*self._given_in[key], *_precisions(outputs)]
        record["model_bytes"] = outputs[0].model_size() if hasattr(outputs[0], "model_size") else None
        record["overhead_seconds"] += time.perf_counter() - started
        Path(self._prefixes[key] + ".json").write_text(json.dumps(record), encoding="utf-8")

    def _gauge(self, key: str) -> Any:
        return self._measuring(key) if key in self._prefixes else nullcontext(Reading())

    @contextmanager
    def _measuring(self, key: str) -> Iterator[Reading]:
        started = time.perf_counter()
        device = management.get_torch_device()
        inputs = self._prompt[key]["inputs"]
        before = describe(device)
        earlier = list(RECENT)
        if "cold" in self._conditions:
            _drop_cached_pages(json.loads(inputs["spec"]) if "spec" in inputs else inputs)
        with ExitStack() as stack:
            for name in (name for name in _CONDITIONS if name in self._conditions):
                stack.enter_context(_CONDITIONS[name]())
            counter = stack.enter_context(flop_counter()) if "count" in self._conditions else None
            tracer = stack.enter_context(Tracer()) if "count" in self._conditions else None
            is_profiled = "profile" in self._conditions
            profiler = stack.enter_context(torch.profiler.profile(record_shapes=True)) if is_profiled else None
            yield (reading := stack.enter_context(measure_exactly(device)))
        if profiler is not None:
            profiler.export_chrome_trace(self._prefixes[key] + ".trace.json")
        self._records[key] = {
            **_told_by([outcome for outcome in RECENT if not any(outcome is old for old in earlier)]),
            "flops": counter and counter.get_total_flops(),
            "counts": tracer and tracer.counts(),
            "samples": "model" in inputs or "guider" in inputs,
            "memory_share": 1 - (before.host_available - reading.peak_bytes) / before.host_total,
            "overhead_seconds": time.perf_counter() - started - reading.seconds,
        }


def in_fp64(vae: Any) -> Any:
    """A copy of one of stock's VAEs that computes in fp64."""
    other = copy.copy(vae)
    other.first_stage_model = copy.deepcopy(vae.first_stage_model).double()
    other.vae_dtype = torch.float64
    other.patcher = comfy.model_patcher.ModelPatcher(other.first_stage_model, vae.device, torch.device("cpu"))
    return other


def _drop_cached_pages(inputs: dict[str, Any]) -> None:
    for name in MODEL_FOLDERS.keys() & inputs.keys():
        if hasattr(os, "posix_fadvise") and (path := folder_paths.get_full_path(MODEL_FOLDERS[name], inputs[name])):
            with open(path, "rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _told_by(outcomes: Sequence[RunOutcome]) -> dict[str, Any]:
    """The part of a node's record that our code within it gives. "steps" are the real ones, and all."""
    worst = max(outcomes, key=lambda outcome: (OURS, STOCK, BLENDED).index(outcome.route), default=None)
    forecasts = [outcome.steps for outcome in outcomes if outcome.steps and outcome.steps.forecast]
    saved = sum(steps.total * steps.forecast / (steps.forecast + steps.real) for steps in forecasts)
    total = sum(outcome.steps.total for outcome in outcomes if outcome.steps and not outcome.parent)
    return {
        "route": worst and worst.route,
        "reason": worst and worst.reason,
        "choices": [{name: count for name, count in each.choices.items() if name in _RACED} for each in outcomes],
        "approximate": any(outcome.fidelity == Fidelity.APPROXIMATE for outcome in outcomes),
        "steps": [total - saved, total],
        "precisions": [outcome.precision for outcome in outcomes if outcome.precision],
    }


def _precisions(outputs: Sequence[Any]) -> list[str]:
    """Those of the VAEs that a node has loaded, and of a result in 16 bits."""
    dtypes = [value.vae_dtype for value in outputs if hasattr(value, "vae_dtype")]
    dtypes += [value.dtype for value in outputs[:1] if isinstance(value, Tensor) and value.itemsize == 2]
    return list(map(dtype_name, dtypes))


def _save(outputs: Sequence[Any], prefix: str) -> None:
    value = outputs[0]
    if isinstance(value, Tensor) and value.ndim == 4:
        image_of(value[len(value) // 2]).save(prefix + ".png")
    elif isinstance(value, dict) and isinstance(value.get("samples"), Tensor):
        value = value["samples"]
    elif hasattr(patcher := getattr(value, "patcher", value), "model_size"):
        value = weight_sample(patcher)
    else:  # a video with its audio, or prompts that hold what was encoded
        leaves = (part for leaf in tree_leaves(outputs) for part in getattr(leaf, "tensors", [leaf]))
        tensors = [leaf.flatten().float().cpu() for leaf in leaves if isinstance(leaf, Tensor)]
        value = torch.cat(tensors) if tensors else None
    if isinstance(value, Tensor):
        np.save(prefix + ".npy", value.float().cpu().numpy())
