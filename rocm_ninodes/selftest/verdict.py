"""A selftest's results in words."""

from collections import defaultdict
from typing import Any

from ..accuracy import MIXED_WORDS
from ..device.subprocess import PASSED, SKIPPED
from ..policy import MIXED
from ..sampling.attention import FUSED
from ..text import printable, table
from .layers import CLIP_TFLOP, TOKENS
from .timings import BANDWIDTH, PLAIN, decode_size
from .worker import FAULTS, KERNELS, UNAVAILABLE

Report = dict[str, Any]
_WORTH_IT = 1.15
"""A coarser precision is advised only if it is this much faster, beyond the spread of the times."""


def conclusion(report: Report) -> dict[str, Any]:
    """The "precision" to use, which is None if no decode was right, and the sentences of the "verdict"."""
    checks = report["checks"]
    passed = sum(check["status"] == PASSED for check in checks.values())
    sentences = [f"All {passed} checks that can run here passed."]
    off = checks.get(KERNELS, {}).get("off")
    if off or any(check["status"] == UNAVAILABLE for check in checks.values()):
        sentences = [f"{passed} checks passed, and the others could not run."]
    if faults := [name for name, check in checks.items() if check["status"] in FAULTS]:
        named = ", ".join(faults[:5] if len(faults) <= 5 else [*faults[:5], "and more"])
        sentences = [
            f"{passed} checks passed, and {len(faults)} did not: {named}.",
            "Please report this, with the file that --json writes.",
        ]
        if any("fused" in name for name in faults):
            sentences.append("Until it is mended, start ComfyUI with ROCM_NINODES_KERNELS=off.")
    if off:
        sentences.append(printable(f"Fused kernels are off, so this GPU is slower than it could be: {off}."))
    if (running := checks.get(KERNELS, {}).get("running")) and not (off and off in running):
        sentences.append(printable(f"Kernels: {running}."))
    exact, mixed, plain = (
        checks[name] if checks[name]["status"] == PASSED else None for name in ("decode fp32", "decode mixed", PLAIN)
    )
    if exact is None:
        return {
            "precision": None,
            "verdict": [*sentences, "The exact decode is not right here: use stock's VAE nodes."],
        }
    precision = "auto" if report["device"]["arch"] == "gfx1151" or report["device"]["kind"] == "cpu" else "fp32"
    pace = f", in {exact['seconds'] / plain['seconds']:.2f}x the time of plain bf16" if plain else ""
    if mixed and (gain := exact["seconds"] / mixed["seconds"]) > _WORTH_IT + exact["spread"] + mixed["spread"]:
        sentences.append(
            f"For speed, use precision mixed: it is {gain:.1f}x as fast as {precision} here, and {MIXED_WORDS}. "
            f"Use {precision} for the exact picture{pace}."
        )
        precision = MIXED
    else:
        other = "is not clearly faster" if mixed else "did not pass"
        sentences.append(f"Use precision {precision}: it gives the exact picture{pace}, and mixed {other} here.")
    return {"precision": precision, "verdict": sentences}


def as_text(report: Report) -> str:
    """For a terminal. It ends with the verdict."""
    checks, device, versions = report["checks"], report["device"], report["versions"]
    lines = [f"{device['name']} ({device['arch']}), torch {versions['torch']}, ROCm {versions['rocm'] or 'none'}", ""]
    skipped = defaultdict(list)
    for name, check in checks.items():
        if check["status"] in (*FAULTS, UNAVAILABLE):
            lines.append(printable(f"{check['status'].upper()}: {name}: {check['reason']}"))
        elif check["status"] == SKIPPED:
            skipped[check["reason"]].append(name)
    lines += [f"{len(names)} left out, such as {names[0]}, because {reason}" for reason, names in skipped.items()]

    rates = [[name, f"{check['tflops']:.3g} TFLOPS"] for name, check in checks.items() if "tflops" in check]
    if "gb_per_second" in checks[BANDWIDTH]:
        rates.append([BANDWIDTH, f"{checks[BANDWIDTH]['gb_per_second']:.0f} GB/s"])
    decodes = [
        [name, f"{check['seconds']:.3f} s", f"{check['spread']:.0%}", f"{check['error']:.1e}"]
        for name, check in checks.items()
        if "seconds" in check
    ]
    width, edge = decode_size(device["full_size"])
    title = f"The Flux decoder at {edge}x{edge}, with seeded weights of width {width} (the real one has 128):"
    tables = [table(("matrix products and memory", ""), rates), "", title]
    tables.append(table(("", "time", "spread", "largest error"), decodes))
    races = [
        [name, f"{next(iter(check['milliseconds'].values())):.3g} ms", check["winner"], f"{check['share saved']:.0%}"]
        for name, check in checks.items()
        if "winner" in check
    ]
    if races and device["full_size"]:  # tiny samples show only that they work
        tables += [
            "",
            "The samplers' faster layers, for one call:",
            table(("", "stock", "fastest", "time saved"), races),
        ]
        tables += _attention(checks)
    return "\n".join([*lines, "", *tables, "", *report["verdict"]])


def _attention(checks: dict[str, Any]) -> list[str]:
    """Each way's rate, and what the longest means for a clip."""
    ways, found = (
        ("stock", "contiguous heads", FUSED),
        {name: check["rates"] for name, check in checks.items() if "rates" in check},
    )
    rows = [
        [name, *(f"{rates[way]:.1f}" if way in rates else "not run" for way in ways)] for name, rates in found.items()
    ]
    lines = ["", table(("TFLOPS", *ways), rows)] if rows else []
    if rates := found.get(f"attention at {TOKENS[-1]:,} tokens"):
        best = checks[f"attention at {TOKENS[-1]:,} tokens"]["winner"]
        stock, ours = (CLIP_TFLOP / rates[way] for way in ("stock", best))
        gain = "and none of our ways is clearly faster" if best == "stock" else f"and {ours:.0f} s with our {best}"
        lines.append(
            f"At these rates, the attention in one pass of WAN 2.2 14B at 640x640x81 takes {stock:.0f} s in "
            f"today's stock, {gain}. A clip takes from 4 passes to 40."
        )
    return lines
