"""A self-test as one short page, which reads as well in a terminal as in an issue."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import groupby
from typing import Any

from ..device.rates import Rates
from ..device.subprocess import SKIPPED
from ..log import size_text
from ..text import printable
from .rates import SelfTest, kernel_times
from .timings import DECODE_SIZES
from .worker import FAULTS, UNAVAILABLE

_MOST_FAULTS = 20
_RATES = {
    "bandwidth": "memory, GB/s",
    "fp32": "products in fp32",
    "linear": "linear layers in 16 bits",
    "product": "other products in 16 bits",
    "stock_attention": "stock's attention",
    "fused_linear": "our linear kernel",
    "fused_attention": "our attention kernel",
    "fused_convolution": "our convolution kernel",
}


def as_markdown(report: SelfTest) -> str:
    """The verdict comes first. Its last line of data is what `benchmarks.models` reads."""
    device, versions, checks = report["device"], report["versions"], report["checks"]
    memory = f"{size_text(device['device_total'])}, {'shared' if device['shares_host_memory'] else 'its own'}"
    facts = [f"device: {device['name']} ({device['arch']}), {memory}"]
    facts.append(", ".join(f"{name} {version or 'none'}" for name, version in versions.items()))
    parts = ["# ROCm Ninodes self-test", *map(_as_text, report["verdict"]), _block([*facts, *_troubles(checks)])]
    if host := report.get("comfyui"):  # only the self-test from ComfyUI's menu has this
        lines = (f"{title}: {f'OFF, because {lack}' if lack else 'passed'}" for title, lack in host["lacks"].items())
        parts.append(_block([f"What the pack needs of ComfyUI {host['version']}", *lines]))
    if device["full_size"]:
        parts.append("Rates are in TFLOPS unless marked. In brackets is what the paper clock assumes.")
        parts += [_machine(report), _layers(checks), DECODE_SIZES, _decodes(checks), *_kernels(report)]
    else:
        parts.append("At the small size, times say nothing about real work, and are left out.")
    parts.append(_block([json.dumps({"format": report["format"], "rates": report["rates"]})]))
    return "\n\n".join(parts) + "\n"


def _troubles(checks: dict[str, Any]) -> Iterator[str]:
    faults = [(name, check) for name, check in checks.items() if check["status"] in (*FAULTS, UNAVAILABLE)]
    yield from (f"{check['status'].upper()}: {name}: {check['reason']}" for name, check in faults[:_MOST_FAULTS])
    if len(faults) > _MOST_FAULTS:
        yield f"and {len(faults) - _MOST_FAULTS} more, which --json lists"
    skipped = defaultdict(list)
    for name, check in checks.items():
        if check["status"] == SKIPPED:
            skipped[check["reason"]].append(name)
    yield from (f"{len(names)} left out, such as {names[0]}, because {reason}" for reason, names in skipped.items())


def _machine(report: SelfTest) -> str:
    rows = []
    for name, assumed in asdict(Rates()).items():
        unit = 1e9 if name == "bandwidth" else 1e12
        measured = f"{report['rates'][name] / unit:.3g}" if name in report["rates"] else "not measured"
        rows.append([_RATES[name], f"{measured} ({assumed / unit:.3g})"])
    for precision in ("fp32", "bf16", "fp16"):
        own = ((name, check) for name, check in report["checks"].items() if name.startswith(f"rate {precision} "))
        if rates := [f"{name.split()[-1]} {check['tflops']:.3g}" for name, check in own if "tflops" in check]:
            rows.append([f"{precision} by library", ", ".join(rates)])
    return _table(("The machine", "Rate"), rows)


def _layers(checks: dict[str, Any]) -> str:
    rows = []
    for name, check in checks.items():
        if "paper milliseconds" in check:
            stock, *others = times = check["milliseconds"]
            ways = [stock, min(others, key=times.get, default=stock)]
            work, unit = (check["flops"] / 1e9, "") if "flops" in check else (check["bytes"] / 1e6, ", GB/s")
            rates = (
                f"{work / max(times[way], 1e-9):.3g} ({work / check['paper milliseconds'][way]:.3g})" for way in ways
            )
            rows.append([name + unit, *rates, ways[1]])
    return _table(("Layer", "Today's stock", "Our fastest", "Which"), rows)


def _decodes(checks: dict[str, Any]) -> str:
    rows = [
        [
            name,
            f"{check['seconds']:.3g} ({check['paper seconds']:.3g})",
            f"{check['spread']:.0%}",
            f"{check['error']:.1e}",
        ]
        for name, check in checks.items()
        if "seconds" in check
    ]
    return _table(("Decode", "Seconds", "Spread", "Largest error"), rows)


def _kernels(report: SelfTest) -> Iterator[str]:
    """Each variant by its arithmetic, if that is what limits it on paper, and otherwise by its traffic."""
    lines = []
    for operation, variants in groupby(kernel_times(report).items(), lambda item: item[0].partition("-")[0]):
        field, unit, scale = ("bytes", ", GB/s", 1e9)
        if operation in ("attention", "matmul", "staged_conv"):
            field, unit, scale = "flops", "", 1e12
        rates = (
            f"{name.partition('-')[2]} {launch[field] / launch['seconds'] / scale:.3g} "
            f"({launch[field] / launch['paper seconds'] / scale:.3g})"
            for name, launch in variants
        )
        lines.append(f"- `{operation}`{unit}: {', '.join(rates)}")
    if lines:
        yield "Each kernel by itself:"
        yield "\n".join(lines)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _block(lines: Sequence[str]) -> str:
    """A driver's messages stay text in it."""
    return "\n".join(["```", *(printable(line).replace("`", "'") for line in lines), "```"])


def _as_text(sentence: str) -> str:
    return sentence.replace("<", "&lt;")
