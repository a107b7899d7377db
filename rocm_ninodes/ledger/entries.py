"""Reading the ledger and checking its schema."""

import operator
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from ..errors import NinodesError
from ..text import read_bytes
from .metrics import COSTS, MACHINE, WORKLOAD

FORMAT = 1
MAX_BYTES = 1 << 20
Entry = dict[str, Any]
MEASURED = "measured"
_STATUSES = (MEASURED, "reported", "needs_gpu")
_BOTTLENECKS = ("compute", "memory_transfer", "latency", "api_overhead", "mixed")
_OPS = {"<": operator.lt, "<=": operator.le, "==": operator.eq, ">=": operator.ge, ">": operator.gt}
_FILES = ("baseline_db", "optimized_db", "description_md")


def read_ledger(path: Path) -> list[Entry]:
    """The entries. Raises NinodesError, with every problem, if the schema is broken."""
    try:
        ledger = yaml.safe_load(read_bytes(path, MAX_BYTES, "a ledger"))
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise NinodesError(f"{path.name} is not YAML: {error}") from None
    if (
        not isinstance(ledger, dict)
        or ledger.get("format") != FORMAT
        or not _is_list(ledger.get("optimizations"), dict)
    ):
        raise NinodesError(f"{path.name} must hold `format: {FORMAT}` and a list of entries under `optimizations`.")
    entries: list[Entry] = ledger["optimizations"]
    names = [entry["id"] if _is_text(entry.get("id")) else "an entry" for entry in entries]
    problems = [f"{name}: {each}" for name, entry in zip(names, entries, strict=True) for each in _problems(entry)]
    problems += [f"{name}: its id is used twice" for index, name in enumerate(names) if name in names[:index]]
    if problems:
        raise NinodesError("\n  ".join([f"{path.name} breaks its schema:", *problems]))
    return entries


def holds(precondition: Mapping[str, Any], metrics: Mapping[str, float]) -> bool:
    """Whether a precondition is met. One whose metric is not known is not."""
    name = precondition["metric"]
    return name in metrics and bool(_OPS[precondition["op"]](metrics[name], precondition["threshold"]))


def condition_text(precondition: Mapping[str, Any]) -> str:
    """A precondition as a formula."""
    return f"{precondition['metric']} {precondition['op']} {precondition['threshold']:g}"


def _problems(entry: Entry) -> Iterator[str]:
    for key in ("id", "technique", "description", "source_citation", "advice"):
        if not _is_text(entry.get(key)):
            yield f"{key} must be text"
    for key, choices in (("bottleneck_type", _BOTTLENECKS), ("status", _STATUSES)):
        if entry.get(key) not in choices:
            yield f"{key} must be one of {', '.join(choices)}"
    for key in ("failure_modes", "tests"):
        if not _is_list(entry.get(key), str):
            yield f"{key} must list at least one"
    if not _is_list(entry.get("preconditions"), dict) or not all(map(_is_precondition, entry["preconditions"])):
        yield f"preconditions must each have a metric of the catalog, an op of {' '.join(_OPS)} and a threshold"
    if entry.get("captures") and not _is_list(entry["captures"], str):
        yield "captures must be a list of paths"

    claim, pair = entry.get("measured_speedup_range"), entry.get("fixture_pair")
    if entry.get("status") != MEASURED:
        if claim is not None or pair is not None:
            yield "an entry that is not measured has no measured_speedup_range and no fixture_pair"
        return
    claim, pair = (each if isinstance(each, dict) else {} for each in (claim, pair))
    bounded = _is_number(claim.get("low")) and _is_number(claim.get("high")) and 1 < claim["low"] <= claim["high"]
    if not (bounded and claim.get("metric") in COSTS and _is_text(claim.get("device"))):
        yield f"measured_speedup_range needs 1 < low <= high, a device, and a metric of {', '.join(COSTS)}"
    if not all(_is_text(pair.get(key)) for key in _FILES):
        yield f"fixture_pair needs {', '.join(_FILES)}"


def _is_precondition(item: Mapping[str, Any]) -> bool:
    return (
        item.get("metric") in (*MACHINE, *WORKLOAD)
        and item.get("op") in tuple(_OPS)
        and _is_number(item.get("threshold"))
    )


def _is_list(value: object, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, kind) and item for item in value)


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _is_number(value: object) -> bool:
    return type(value) in (int, float)
