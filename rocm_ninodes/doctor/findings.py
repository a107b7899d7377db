"""The findings of `doctor`."""

import os
import platform
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch

from .. import __version__
from ..capture.reader import load_capture
from ..capture.values import without_home
from ..capture.writer import capture_dir
from ..commands.install import version_in
from ..device.flags import without_miopen
from ..device.linux_setup import linux_findings
from ..errors import NinodesError
from ..hardware import Hardware, describe
from ..kernels.launch import kernel_status
from ..layout import copies_in
from ..ledger.entries import MEASURED, condition_text, holds, own_entries
from ..ledger.metrics import MACHINE
from ..log import size_text
from ..operations import gemm
from ..operations.attention.rewrites import REWRITES
from ..operations.convolution import choice
from ..policy import AUTO_TILES, policy_for
from ..report.next_steps import MOST_STEPS
from ..selftest.session import STORE_KEY
from ..store import store_for
from ..text import printable
from ..tuning.candidates import Candidate
from ..tuning.race import NOISE, is_race
from ..vae import statistics
from .traps import TRAPS

FORMAT = 1
_VARIABLES = ("ROCM_NINODES_", "HSA_OVERRIDE_", "COMFYUI_ENABLE_MIOPEN", "TORCH_ROCM_", "TORCH_BLAS_", "PYTORCH_")
_FIELDS: list[Sequence[Candidate[Any]]] = [choice.CANDIDATES, gemm.CANDIDATES, statistics.CANDIDATES, REWRITES]
_ON_KERNELS = {candidate.name for field in _FIELDS for candidate in field if candidate.kernel}
Findings = dict[str, Any]


def examine(
    device: torch.device | None = None,
    *,
    comfyui: Path | None = None,
    recent: Sequence[str] | None = None,
    dynamic_vram: bool = False,
) -> Findings:
    """Plain values that JSON can hold, with no home folder in them. `recent` defaults to the newest captures."""
    device = device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    hardware, advice = describe(device), []
    try:
        policy = policy_for(hardware)
    except NinodesError as error:
        policy = policy_for(hardware, {})
        advice.append(_advice(f"Every node will fail: {error}", "docs/policy.md"))
    races, captured, running, off = [], [], "unknown", None
    try:
        with without_miopen(hardware):  # the store that ComfyUI has written
            races, (running, off) = store_for(hardware).items(), kernel_status(hardware, device)
        captured = list(_captured()) if recent is None else list(recent)
    except NinodesError as error:
        advice.append(_advice(str(error), "docs/policy.md"))
    versions = {"pack": __version__, "python": platform.python_version(), "system": platform.system()}
    setup = linux_findings()
    findings: Findings = {
        "format": FORMAT,
        "versions": {**versions, "torch": torch.__version__, "rocm": torch.version.hip or ""},
        "device": asdict(hardware),
        "policy": {**asdict(policy), "attention_margin": policy.attention_margin},
        "environment": {
            key: without_home(value)
            for key, value in sorted(os.environ.items())
            if key.startswith(_VARIABLES) and not key.endswith("_DIR")
        },
        "dynamic_vram": dynamic_vram,
        "kernels": kernel_gains(races),
        "selftest": _last_selftest(dict(races).get(STORE_KEY)),
        "kernels_running": without_home(running),
        "recent": captured,
        "setup": [finding.text for finding in setup if not finding.step],
    }
    if off:
        advice.append(
            _advice(f"This GPU runs without some or all of our fused kernels, because {off}.", "docs/kernels.md")
        )
    advice += [_advice(finding.text, finding.source) for finding in setup if finding.step]
    advice += _installs(comfyui) if comfyui else []
    advice += [_advice(trap.advice, trap.source, trap.step) for trap in TRAPS if trap.applies(findings)]
    return {**findings, "advice": [*advice, *_from_ledger(machine_metrics(hardware, not off))]}


def machine_metrics(hardware: Hardware, kernels_work: bool = False) -> dict[str, float]:
    """The catalog's machine metrics."""
    gpu, strix = hardware.kind == "cuda", hardware.arch == "gfx1151"
    with without_miopen(hardware):
        unfolds = not (torch.backends.cudnn if gpu else torch.backends.mkldnn).enabled
    return {
        "is_gfx1151": int(strix),
        "shares_host_memory": int(hardware.shares_host_memory),
        "convolution_unfolds": int(unfolds),
        "vae_in_fp32": int(strix or not gpu),
        "has_kernels": int(gpu and kernels_work),
    }


def kernel_gains(races: Sequence[tuple[str, Any]]) -> dict[str, Any] | None:
    """How the fused kernels did against the best other candidate, in the races that this device has run."""
    gains = {}
    for key, times in races:
        finished = {name: pair[1] for name, pair in times.items() if pair and name != NOISE} if is_race(times) else {}
        fused = [finished.pop(name) for name in list(finished) if name in _ON_KERNELS]
        if fused and finished and min(*fused, *finished.values()) > 0:
            gains[key] = min(finished.values()) / min(fused)
    if not gains:
        return None
    worst = min(gains, key=gains.__getitem__)
    return {
        "shapes": len(gains),
        "geometric_mean": geometric_mean(gains.values()),
        "worst": gains[worst],
        "worst_shape": worst,
    }


def as_text(findings: Findings) -> str:
    """The findings for a person."""
    device, versions, policy, kernels = (findings[key] for key in ("device", "versions", "policy", "kernels"))
    pools = f"system {size_text(device['host_available'])} free of {size_text(device['host_total'])}"
    if device["kind"] != "cpu":
        relation = "the same memory" if device["shares_host_memory"] else "a pool of its own"
        pools += f"; GPU {size_text(device['device_free'])} free of {size_text(device['device_total'])}, {relation}"
    rules = "VAE in fp32, TF32 off" if policy["profile"] == "gfx1151" else "ComfyUI's precisions"
    steps = [advice["text"] for advice in findings["advice"] if advice.get("step", True)]
    lines = [
        {0: "No problem found on this machine.", 1: "One thing needs attention."}.get(
            len(steps), f"{len(steps)} things need attention."
        ),
        "",
        f"ROCm Ninodes {versions['pack']} on {versions['system']}, Python {versions['python']}",
        f"Device: {device['name']} ({device['arch']})",
        f"Torch: {versions['torch']}, ROCm: {versions['rocm'] or 'none'}",
        f"Memory: {pools}",
        *findings.get("setup", ()),
        f"Policy: {policy['profile']}; {rules}, tiles of {min(AUTO_TILES)} to {max(AUTO_TILES)}, "
        f"{policy['attention_margin']:g}x attention memory, budget {size_text(policy['budget'])}",
        f"Kernels: {findings.get('kernels_running', 'unknown')}",
        *(f"Set: {key}={value}" for key, value in findings["environment"].items()),
    ]
    if kernels:
        lines.append(
            f"Our GPU kernels run at {kernels['geometric_mean']:.2f}x the speed of the best other way, on average over "
            f"{kernels['shapes']} kinds of layer, and at worst {kernels['worst']:.2f}x. The faster way is always used."
        )
    if selftest := findings.get("selftest"):
        lines.append(_selftest_line(selftest))
    if findings["recent"]:
        lines += ["", "Latest captures:", *(f"- {line}" for line in findings["recent"])]
    shown = [f"{index}. {text}" for index, text in enumerate(steps[:MOST_STEPS], 1)]
    if len(steps) > MOST_STEPS:
        shown.append("Run this again after those, for the rest.")
    return "\n".join(map(printable, [*lines, "", *(["Next steps:", *shown] if steps else ["Nothing to change."])]))


def _last_selftest(stored: Any) -> dict[str, Any] | None:
    """Its "date", "precision" and "rates", whoever may have edited the store."""
    rates = stored.get("rates") if isinstance(stored, dict) else None
    is_sound = isinstance(rates, dict) and all(type(rate) is float and rate > 0 for rate in rates.values())
    return {"date": str(stored.get("date")), "precision": stored.get("precision"), "rates": rates} if is_sound else None


def _selftest_line(selftest: dict[str, Any]) -> str:
    rates, found = selftest["rates"], []
    if "fused_attention" in rates and "stock_attention" in rates:
        found.append(f"our attention runs at {rates['fused_attention'] / rates['stock_attention']:.2f}x stock's speed")
    if "fp32" in rates:
        found.append(f"fp32 products run at {rates['fp32'] / 1e12:.3g} TFLOPS")
    if selftest["precision"]:
        found.append(f"the VAE precision to use is {selftest['precision']}")
    return f"The self-test of {selftest['date']}: {'; '.join(found) or 'it measured no GPU at full size'}."


def _advice(text: str, source: str, step: bool = True) -> dict[str, Any]:
    """A `step` is something to change on this machine. The rest is background, and only in the JSON."""
    return {"text": without_home(text), "source": source, "step": step}


def _from_ledger(metrics: dict[str, float]) -> Iterator[dict[str, Any]]:
    """An entry's preconditions on the machine must hold. Those on the workload are named, for the owner to judge."""
    for entry in own_entries():
        if all(
            holds(precondition, metrics) for precondition in entry["preconditions"] if precondition["metric"] in MACHINE
        ):
            others = " and ".join(
                condition_text(precondition)
                for precondition in entry["preconditions"]
                if precondition["metric"] not in MACHINE
            )
            basis = (
                f"measured on {entry['measured_speedup_range']['device']}"
                if entry["status"] == MEASURED
                else "not measured by us"
            )
            yield _advice(
                entry["advice"], f"ledger entry {entry['id']}, {basis}" + (f", where {others}" if others else ""), False
            )


def _installs(comfyui: Path) -> list[dict[str, Any]]:
    copies = copies_in(comfyui / "custom_nodes")
    texts = [
        f"{copy} holds {version_in(copy)}, and this is {__version__}. Run `rocm-ninodes install` or `git pull`."
        for copy in copies
        if version_in(copy) != __version__
    ]
    if not copies:
        texts.append(
            f"The pack is not in {comfyui / 'custom_nodes'}. Run `rocm-ninodes install` on that folder's parent."
        )
    if len(copies) > 1:
        texts.append(f"There is a second copy of the pack: {' and '.join(copy.name for copy in copies)}. Keep one.")
    return [_advice(text, "docs/install.md") for text in texts]


def _captured() -> Iterator[str]:
    for path in sorted(capture_dir().glob("*.pkl"))[-6:]:
        with suppress(NinodesError):
            capture = load_capture(path)
            costs = f"{capture['seconds']:.2f} s; peak memory +{size_text(capture['peak_bytes'])}"
            yield f"{capture['node']}: {capture.get('summary') or 'failed'}; {costs}"
