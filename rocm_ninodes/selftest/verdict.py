"""What a self-test's results mean for the owner."""

from collections.abc import Iterator
from typing import Any

from ..accuracy import MIXED_WORDS
from ..device.linux_setup import linux_findings
from ..device.subprocess import PASSED
from ..policy import MIXED
from ..text import printable
from .races import CLIP, CLIP_TFLOP
from .rates import SelfTest
from .timings import PLAIN
from .worker import FAULTS, KERNELS, UNAVAILABLE

_WORTH_IT = 1.15
"""A time counts as longer only by this factor, beyond the spread of the runs."""


def conclusion(report: SelfTest) -> dict[str, Any]:
    """The "precision" to use, which is None if no GPU or no decode was right, and the sentences of the "verdict"."""
    setup = [finding.text for finding in linux_findings()]
    if report["device"]["kind"] == "cpu":
        return {"precision": None, "verdict": [_no_gpu(report), *_on_checks(report["checks"], " on the CPU"), *setup]}
    precision, advice = _precision(report)
    return {"precision": precision, "verdict": [*_on_checks(report["checks"]), *_on_attention(report), advice, *setup]}


def _no_gpu(report: SelfTest) -> str:
    if not report["versions"]["rocm"]:
        return (
            "No GPU was tested, because this torch has no ROCm. Install AMD's build of torch for gfx1151 in ComfyUI's "
            "Python, and run the self-test with that Python."
        )
    if report["asked for"] == "cpu":
        return "No GPU was tested, because the CPU was asked for."
    return "No GPU was tested: torch has ROCm, and sees none. Check the driver, and on Linux the render group."


def _on_checks(checks: dict[str, Any], where: str = "") -> Iterator[str]:
    passed, kernels = sum(check["status"] == PASSED for check in checks.values()), checks.get(KERNELS, {})
    if faults := [name for name, check in checks.items() if check["status"] in FAULTS]:
        named = ", ".join(faults[:5] if len(faults) <= 5 else [*faults[:5], "and more"])
        yield f"{passed} checks passed{where}, and {len(faults)} did not: {named}. Please report this."
        if any("fused" in name for name in faults):
            yield "Until it is mended, start ComfyUI with ROCM_NINODES_KERNELS=off."
    elif where or kernels.get("off") or any(check["status"] == UNAVAILABLE for check in checks.values()):
        yield f"{passed} checks passed{where}, and the others could not run."
    else:
        yield f"All {passed} checks that can run here passed."
    if off := kernels.get("off"):
        yield printable(f"Fused kernels are off, so this GPU is slower than it could be: {off}.")
    if (running := kernels.get("running")) and not where and not (off and off in running):
        yield printable(f"Kernels: {running}.")


def _on_attention(report: SelfTest) -> Iterator[str]:
    if report["device"]["full_size"] and "rates" in (check := report["checks"].get(CLIP, {})):
        stock, ours = (CLIP_TFLOP / check["rates"][way] for way in ("stock", check["winner"]))
        gain = f"{ours:.0f} s with our {check['winner']}" if ours < stock else "none of our ways is clearly faster"
        yield (
            f"At these rates, the attention in one pass of WAN 2.2 14B at 640x640x81 takes {stock:.0f} s in today's "
            f"stock, and {gain}. A clip takes from 4 passes to 40."
        )


def _precision(report: SelfTest) -> tuple[str | None, str]:
    named = {way: report["checks"][f"decode {way}"] for way in ("fp32", MIXED, "bf16", PLAIN)}
    right = {way: check for way, check in named.items() if check["status"] == PASSED}
    if "fp32" not in right:
        return None, "The exact decode is not right here: use stock's VAE nodes."

    def ratio(way: str, other: str) -> float:
        return float(right[way]["seconds"] / right[other]["seconds"])

    def is_slower(way: str, other: str) -> bool:
        return other in right and ratio(way, other) > _WORTH_IT + right[way]["spread"] + right[other]["spread"]

    exact = "auto" if report["device"]["arch"] == "gfx1151" else "fp32"
    if is_slower("fp32", PLAIN):
        warning = f"Warning: the exact decode takes {ratio('fp32', PLAIN):.2f}x the time of stock's bf16 here."
        if MIXED in right and not any(is_slower(MIXED, other) for other in (PLAIN, "bf16")):
            return MIXED, f"{warning} Use precision mixed, which takes {ratio(MIXED, PLAIN):.2f}x, and {MIXED_WORDS}."
        if "bf16" in right:
            return "bf16", f"{warning} For speed, set precision to bf16 in ROCm VAE Decode: it is never the slower."
        return None, f"{warning} For speed, use stock's VAE nodes."
    pace = f", in {ratio('fp32', PLAIN):.2f}x the time of stock's bf16" if PLAIN in right else ""
    if is_slower("fp32", MIXED):
        gain = f"it is {ratio('fp32', MIXED):.1f}x as fast as {exact} here, and {MIXED_WORDS}"
        return MIXED, f"For speed, use precision mixed: {gain}. Use {exact} for the exact picture{pace}."
    other = "is not clearly faster" if MIXED in right else "did not pass"
    return exact, f"Use precision {exact}: it gives the exact picture{pace}, and mixed {other} here."
