"""A benchmark's results in sentences, for someone who will not read the tables."""

from collections.abc import Iterator, Mapping
from statistics import median
from typing import Any

from ..comparison.judging import Likeness, differs, is_noisy
from ..comparison.verdict import difference, verdict
from ..records.outcome import OURS, STOCK
from .forecasting import FEWER, FORECAST
from .results import NO_DIFFERENCE, TOO_NOISY, fallbacks, faults

_SCORES = dict.fromkeys((OURS, FORECAST), "Ours scores {:.1f} dB (higher is closer).")
_SCORES[FEWER] = "As few plain steps score {:.1f} dB."


def sentences(case: Mapping[str, Any]) -> list[str]:
    """What was compared, which was faster, whether the results agree, and where the time goes."""
    variants = case["variants"]
    label = OURS if OURS in variants else FORECAST
    opening = f"{case['title']}: stock's nodes against ours{' with forecast steps' if label == FORECAST else ''}."
    if wrong := faults(case):
        return [opening, f"OUR RESULT IS WRONG, so its times mean nothing: {'; '.join(wrong)}. Please report this."]
    key, *others = variants[STOCK]["nodes"]
    stock, ours = (variants[side] if others else variants[side]["nodes"][key] for side in (STOCK, label))
    likeness = _likeness(variants, label)
    return [
        opening,
        verdict(stock["seconds"], ours["seconds"], likeness, "result"),
        *_shares(variants[label]),
        *(_scores(variants) if likeness.cause else [difference(likeness, "result")]),
        *(f"{fallback}." for fallback in fallbacks(case)),
        *_precisions(variants),
    ]


def _likeness(variants: Mapping[str, Any], label: str) -> Likeness:
    """The worst of a variant's nodes, none of which is wrong."""
    nodes = variants[label]["nodes"].values()
    if fault := next((node["fault"] for node in variants[STOCK]["nodes"].values() if node.get("fault")), None):
        return Likeness(cause=f"stock itself {fault}")
    if variants[label].get("approximate"):
        return Likeness(cause="steps are skipped or tiles blended")
    largest = max((node["difference"] for node in nodes if node.get("difference") is not None), default=None)
    if any(node.get("judged_in_fp64") for node in nodes):
        return Likeness(largest, rounding="the rounding of stock's own fp32, which fp64 shows to be the less accurate")
    return Likeness(largest)


def _scores(variants: Mapping[str, Any]) -> Iterator[str]:
    """How near the last picture is to stock's."""
    for name, words in _SCORES.items():
        nodes = variants[name]["nodes"].values() if name in variants else ()
        yield from [words.format(node["psnr"]) for node in nodes if node.get("psnr")][-1:]


def _shares(variant: Mapping[str, Any]) -> Iterator[str]:
    seconds = {key: median(node["seconds"]) for key, node in variant["nodes"].items()}
    if len(seconds) > 1 and (whole := max(median(variant["seconds"]), sum(seconds.values()))):
        names = {key: node["class_type"].removeprefix("Ninodes") for key, node in variant["nodes"].items()}
        parts = [(seconds[key] / whole, f"{key} ({names[key]})") for key in seconds]
        parts = sorted([*parts, (1 - sum(seconds.values()) / whole, "other nodes")], reverse=True)[:4]
        listed = ", ".join(f"{name} {share:.0%}" for share, name in parts if share >= 0.01)
        yield f"Those times are the whole workflow's. Our time goes to {listed}."


def _precisions(variants: Mapping[str, Any]) -> Iterator[str]:
    for narrow in (name for name in ("bf16", "fp16") if f"{OURS}, {name}" in variants):
        labels = {"fp32": OURS, narrow: f"{OURS}, {narrow}"}
        runs = {name: variants[label]["nodes"]["decode"]["seconds"] for name, label in labels.items()}
        fast, slow = sorted(runs, key=lambda name: median(runs[name]))
        if differs(*runs.values()):
            times = f"{median(runs[fast]):.2f} s against {median(runs[slow]):.2f} s in {slow}"
            yield f"For our decode, precision {fast} is faster here: {times}."
        elif is_noisy(*runs.values()):
            yield f"For our decode, precision fp32 and {narrow} have runs {TOO_NOISY} apart, so keep the exact fp32."
        else:
            yield f"For our decode, precision fp32 and {narrow} show {NO_DIFFERENCE}, so keep the exact fp32."
