"""An owner's rates, in the place of those that the paper clock assumes."""

import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from statistics import median
from typing import Any

from ..device.rates import Rates
from ..errors import NinodesError
from ..kernels.ops import VARIANTS
from ..operations.attention.rewrites import FUSED
from ..operations.linear.forms import FUSED as FUSED_LINEAR
from ..operations.linear.forms import PLAIN
from ..text import parse_json, read_bytes
from .races import CLIP
from .stopwatch import KernelTimes, larger_launch
from .timings import BANDWIDTH, UNFOLDED

FORMAT = 2
"""1 has no driver, no paper times, no kernels' times and no `rates`."""
SelfTest = dict[str, Any]
_MAX_BYTES = 4 << 20
_START = '{"format":'
_ADDED_BY_PASTING = re.compile(r"[\s>`\\]")
"""Line breaks, quote marks, backticks and Markdown's escapes. The line of rates needs none of them."""


def kernel_times(report: SelfTest) -> KernelTimes:
    """Over all checks."""
    found: KernelTimes = {}
    for check in report["checks"].values():
        for name, launch in check.get("kernels", {}).items():
            found[name] = larger_launch(launch, found.get(name, launch))
    return dict(sorted(found.items()))


def measured_rates(report: SelfTest) -> dict[str, float]:
    """Those fields of `Rates` that a report has measured, which takes a GPU and the full size."""
    checks, device = report["checks"], report["device"]
    if device["kind"] == "cpu" or not device["full_size"]:
        return {}
    kernels = {name: launch for name, launch in kernel_times(report).items() if name in VARIANTS}
    attention, clip = checks.get(CLIP, {}).get("rates", {}), checks.get(CLIP, {}).get("kernels", {})
    linears = [check for check in checks.values() if PLAIN in check.get("milliseconds", ()) and "flops" in check]

    def linear_rate(counts: Callable[[str], bool]) -> float:
        """The median over the layers, each in the fastest of these forms."""
        times = ((check, [time for name, time in check["milliseconds"].items() if counts(name)]) for check in linears)
        return float(median([1e3 * check["flops"] / min(own) for check, own in times if own] or [0]))

    def fastest(launches: KernelTimes, operation: str) -> float:
        own = (launch for name, launch in launches.items() if name.startswith(f"{operation}-"))
        return max((launch["flops"] / launch["seconds"] for launch in own), default=0)

    product = 1e12 * checks["rate bf16"].get("tflops", 0)
    stock = 1e12 * attention.get("stock", 0)
    if on_paper := checks.get(CLIP, {}).get("paper milliseconds"):  # the clock counts stock's copies by themselves
        stock = Rates.stock_attention * on_paper["stock"] / checks[CLIP]["milliseconds"]["stock"]
    found = {
        "bandwidth": 1e9 * checks[BANDWIDTH].get("gb_per_second", 0),
        "fp32": 1e12 * checks["rate fp32"].get("tflops", 0),
        "linear": linear_rate(lambda name: name == PLAIN) or product,
        "fused_linear": linear_rate(lambda name: name.startswith(FUSED_LINEAR)),
        "product": 1e12 * checks.get(UNFOLDED, {}).get("tflops", 0) or product,
        "stock_attention": stock,
        "fused_attention": fastest(clip, "attention") or 1e12 * attention.get(FUSED, 0),
        "fused_convolution": fastest(kernels, "staged_conv"),
    }
    return {name: float(f"{rate:.4g}") for name, rate in found.items() if rate}


def read_rates(path: Path) -> dict[str, float]:
    """From a self-test's Markdown, also as it was pasted into an issue, or from its JSON of any release."""
    report = _report_in(read_bytes(path, _MAX_BYTES, "a self-test"), path.name)
    try:
        if report["format"] not in (1, FORMAT):
            raise NinodesError(f"{path.name} is a self-test of a later release. Update the pack.")
        rates = measured_rates(report) if report["format"] == 1 else dict(report["rates"])
        is_sound = all(type(rate) in (int, float) and 0 < rate < math.inf for rate in rates.values())
    except (LookupError, TypeError, ValueError, AttributeError):
        is_sound = False
    if not is_sound or not rates.keys() <= {field.name for field in fields(Rates)}:
        raise NinodesError(f"{path.name} is not a self-test's file, or has been changed.")
    if not rates:
        raise NinodesError(f"{path.name} has no rates, because that self-test ran on a CPU or at the small size.")
    return rates


def _report_in(data: bytes, name: str) -> Any:
    """A whole JSON file, or the line of rates in a page."""
    with suppress(NinodesError):
        return parse_json(data, name)
    text = data.decode(json.detect_encoding(data), errors="replace")
    packed = re.sub("[\u201c\u201d]", '"', _ADDED_BY_PASTING.sub("", text))
    found = []
    for rest in packed.split(_START)[1:]:
        with suppress(ValueError, RecursionError):
            if (report := json.JSONDecoder().raw_decode(_START + rest)[0]) not in found:
                found.append(report)
        if len(found) > 1:
            raise NinodesError(f"{name} holds more than one self-test. Keep one.")
    if found:
        return found[0]
    if _START in packed:
        raise NinodesError(f"In {name}, the line that starts with {_START} is cut off or changed. Copy it again.")
    raise NinodesError(f"{name} lacks the line that starts with {_START} near a self-test's end. Use all of it.")
