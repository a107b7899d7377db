"""Benchmark results: their file, their table, and whether one is a regression from another."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from ..comparison.judging import ALLOWED, differs, is_noisy, is_slower, spread
from ..errors import NinodesError
from ..log import size_text
from ..records.outcome import OURS, STOCK
from ..text import read_json
from .forecasting import FEWER, FORECAST

FORMAT = 1
MAGIC = "rocm-ninodes benchmark"
MAX_BYTES = 16 << 20
_MEMORY_NOISE = 16 << 20
"""The allocator's own granularity."""

Results = dict[str, Any]
COLUMNS = ("node", "variant", "route", "median", "spread", "speed", "peak memory", "difference")
NO_DIFFERENCE = "no difference beyond the noise"
TOO_NOISY = "too noisy to tell"
_ROUTES: dict[Any, str] = {OURS: "our code", STOCK: "stock's code", "blended": "blended tiles"}


def load_results(path: Path) -> Results:
    """A results file, checked so far that `regressions` can read it."""
    results = read_json(path, MAX_BYTES, "a results file")
    if not isinstance(results, dict) or results.get("magic") != MAGIC or type(results.get("format")) is not int:
        raise NinodesError(f"{path.name} is not a results file of `rocm-ninodes bench`.")
    if results["format"] > FORMAT:
        raise NinodesError(f"{path.name} has format {results['format']}, and this release reads up to {FORMAT}.")
    try:
        str(results["machine"]["device"])
        for case in results["cases"].values():
            rows(case), fallbacks(case)
        if any(_shared(results, results)):
            regressions(results, results)
    except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError):
        raise NinodesError(f"{path.name} is damaged: a case in it lacks its measurements.") from None
    return results


def rows(case: dict[str, Any]) -> list[list[str]]:
    """A case's table, under COLUMNS. Speed is the median of stock under the same conditions, over the row's."""
    table = []
    keys = list(case["variants"][STOCK]["nodes"])
    for key in [*keys, None] if len(keys) > 1 else keys:
        parts = {
            label: variant if key is None else variant["nodes"][key] for label, variant in case["variants"].items()
        }
        for label, part in parts.items():
            seconds = median(part["seconds"])
            other = None if faults(case) else baseline_of(label, parts)
            difference = "" if part.get("difference") is None or label == STOCK else f"{part['difference']:.1e}"
            table.append(
                [
                    "whole workflow" if key is None else f"{key} ({part['class_type']})",
                    label,
                    _ROUTES.get(part.get("route"), ""),
                    f"{seconds:.2f} s",
                    f"{spread(part['seconds']):.0%}",
                    "" if other is None else _speed(parts[other]["seconds"], part["seconds"]),
                    "" if key is None else size_text(median(part["peak_bytes"])),
                    "WRONG" if part.get("fault") else difference,
                ]
            )
    return table


def _speed(stock: Sequence[float], ours: Sequence[float]) -> str:
    if differs(stock, ours):
        return f"{median(stock) / median(ours):.2f}x"
    return TOO_NOISY if is_noisy(stock, ours) else NO_DIFFERENCE


def baseline_of(label: str, labels: Collection[str]) -> str | None:
    """The variant of stock that does the same work under the same conditions as one of ours."""
    if not label.startswith((OURS, FORECAST, FEWER)) or label.endswith(" frames"):
        return None
    return twin if (twin := label.replace(OURS, STOCK)) in labels and twin != label else STOCK


def faults(case: Mapping[str, Any]) -> list[str]:
    """Each wrong result of ours, in any run of a case."""
    return [f"{where} {node['fault']}" for where, node in _our_nodes(case) if node.get("fault")]


def fallbacks(case: Mapping[str, Any], loaders: bool = True) -> list[str]:
    """Each node of ours that did not take its own route. Under DynamicVRAM no loader does.

    Stock's code with our attention or linear layers inside it is the route of some VAEs.
    """
    return [
        f"The node {where} ran {_ROUTES[node['route']]}, because {node.get('reason')}"
        for where, node in _our_nodes(case)
        if node.get("route") not in (None, OURS)
        and not any(node.get("choices") or ())
        and (loaders or "Loader" not in node["class_type"])
    ]


def _our_nodes(case: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for label, variant in case["variants"].items():
        if label.startswith((OURS, FORECAST)):
            yield from ((f"{key} ({label})", node) for key, node in variant["nodes"].items())


def worse_counts(old: Mapping[str, float], new: Mapping[str, float]) -> list[str]:
    """What has grown by over 5% among counts, which have no noise."""
    grown = (name for name in old if new.get(name, 0) > (1 + ALLOWED) * old[name])
    return [f"{old[name]:,.0f} {name} became {new[name]:,.0f}" for name in grown]


def is_hungrier(old: Sequence[float], new: Sequence[float]) -> bool:
    """Whether `new` takes over 5% more memory than `old`, by more than the runs differ among themselves."""
    noise = sum(max(runs) - min(runs) for runs in (old, new))
    return median(new) - median(old) > max(ALLOWED * median(old), noise, _MEMORY_NOISE)


def regressions(old: Results, new: Results) -> list[str]:
    """What has become worse in our nodes, a sentence each. Raises if the two have nothing to compare."""
    found, compared = [f"{name}: {fault}" for name, case in new["cases"].items() for fault in faults(case)], 0
    for name, label, key, (before, after), (stock_before, stock_after) in _shared(old, new):
        compared += 1
        where = f"{name}, {label}, {key}"
        if before.get("route") == OURS and after.get("route") not in (None, OURS):
            found.append(f"{where}: it now runs {_ROUTES[after['route']]}")
        if before.get("choices") == after.get("choices"):  # a race that goes the other way changes the counts
            found += [
                f"{where}: {count}" for count in worse_counts(before.get("counts") or {}, after.get("counts") or {})
            ]
        drift = median(stock_after["seconds"]) / median(stock_before["seconds"])
        if is_slower(before["seconds"], after["seconds"], drift):
            found.append(f"{where}: {median(before['seconds']):.2f} s became {median(after['seconds']):.2f} s")
        memory = [median(node["peak_bytes"]) for node in (before, after)]
        if is_hungrier(before["peak_bytes"], after["peak_bytes"]):
            found.append(f"{where}: {size_text(memory[0])} became {size_text(memory[1])}")
    if not compared and not found:
        raise NinodesError("The two results share no case of the same size and weights. Run the same cases for both.")
    return found


def _shared(old: Results, new: Results) -> Iterator[tuple[str, str, str, list[Any], list[Any]]]:
    for name in (name for name in old["cases"] if name in new["cases"]):
        cases = old["cases"][name], new["cases"][name]
        if any(cases[0].get(field) != cases[1].get(field) for field in ("title", "weights")):
            continue
        for label in (
            label for label in cases[0]["variants"] if label.startswith(OURS) and label in cases[1]["variants"]
        ):
            ours, stock = ([case["variants"][side]["nodes"] for case in cases] for side in (label, STOCK))
            for key in (key for key in ours[0] if all(key in nodes for nodes in (*ours, *stock))):
                yield name, label, key, [nodes[key] for nodes in ours], [nodes[key] for nodes in stock]
