"""A benchmark's results in sentences, for someone who will not read the tables."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import Any

from .case import OURS, STOCK
from .forecasting import FEWER, FORECAST
from .results import NO_DIFFERENCE, TOO_NOISY, differs, fallbacks, faults, is_noisy

Case = Mapping[str, Any]


def sentences(case: Case) -> list[str]:
    """What was compared, which was faster, whether the results agree, and where the time goes."""
    variants = case["variants"]
    label = OURS if OURS in variants else FORECAST
    opening = f"{case['title']}: stock's nodes against {'ours with forecast steps' if label == FORECAST else OURS}."
    if wrong := faults(case):
        return [opening, f"OUR RESULT IS WRONG, so its times mean nothing: {'; '.join(wrong)}. Please report this."]
    return [
        opening,
        _speed(_seconds(variants[STOCK]), _seconds(variants[label]), len(variants[label]["nodes"]) > 1),
        *(f"{fallback}." for fallback in fallbacks(case)),
        *_agreement(variants, label),
        *_shares(variants[label]),
        *_precisions(variants),
    ]


def _seconds(variant: Mapping[str, Any]) -> Sequence[float]:
    nodes = list(variant["nodes"].values())
    seconds: Sequence[float] = (nodes[0] if len(nodes) == 1 else variant)["seconds"]
    return seconds


def _speed(stock: Sequence[float], ours: Sequence[float], is_whole: bool) -> str:
    times, ratio = f"{median(ours):.2f} s against stock's {median(stock):.2f} s", median(stock) / median(ours)
    times += " for the whole workflow" * is_whole
    if is_noisy(stock, ours):
        return f"The runs are {TOO_NOISY} which is faster: {times}. Run it again while the computer is idle."
    if not differs(stock, ours):
        return f"There is {NO_DIFFERENCE}: {times}."
    pace = f"Ours is {ratio:.2f}x as fast" if ratio > 1 else f"Ours is slower, and takes {1 / ratio:.2f}x the time"
    return f"{pace}, which exceeds the noise: {times}."


def _agreement(variants: Mapping[str, Any], label: str) -> Iterator[str]:
    stock, ours = (list(variants[side]["nodes"].values()) for side in (STOCK, label))
    if fault := next((node["fault"] for node in stock if node.get("fault")), None):
        yield f"The results cannot be compared, because stock itself {fault}."
    elif variants[label].get("approximate"):
        ratios = {
            name: [node["psnr"] for node in variants[name]["nodes"].values() if node.get("psnr")]
            for name in (label, FEWER)
            if name in variants
        }
        closeness = f" Ours scores {ratios[label][-1]:.1f} dB (higher is closer)" if ratios[label] else ""
        fewer = f", and as few plain steps score {ratios[FEWER][-1]:.1f} dB" if closeness and ratios.get(FEWER) else ""
        scores = f"{closeness}{fewer}." if closeness else ""
        yield f"The pictures differ, as steps are skipped or tiles blended.{scores}"
    elif found := [node["difference"] for node in ours if node.get("difference") is not None]:
        largest = max(found)
        closeness = (
            f"no value is off by more than {100 * largest:.2g}% of the full range" if largest else "they are equal"
        )
        if any(node.get("judged_in_fp64") for node in ours):
            yield "Ours is right by fp64, which decides where stock's own fp32 is the less accurate."
            yield f"Against stock, {closeness}."
        else:
            yield f"The results agree in every run: {closeness}."


def _shares(variant: Mapping[str, Any]) -> Iterator[str]:
    seconds = {key: median(node["seconds"]) for key, node in variant["nodes"].items()}
    if len(seconds) > 1 and (whole := max(median(variant["seconds"]), sum(seconds.values()))):
        names = {key: node["class_type"].removeprefix("Ninodes") for key, node in variant["nodes"].items()}
        parts = [(seconds[key] / whole, f"{key} ({names[key]})") for key in seconds]
        parts = sorted([*parts, (1 - sum(seconds.values()) / whole, "other nodes")], reverse=True)[:4]
        yield f"Our time goes to {', '.join(f'{name} {share:.0%}' for share, name in parts if share >= 0.01)}."


def _precisions(variants: Mapping[str, Any]) -> Iterator[str]:
    for narrow in (name for name in ("bf16", "fp16") if f"{OURS}, {name}" in variants):
        labels = {"fp32": OURS, narrow: f"{OURS}, {narrow}"}
        runs = {name: variants[label]["nodes"]["decode"]["seconds"] for name, label in labels.items()}
        fast, slow = sorted(runs, key=lambda name: median(runs[name]))
        if differs(*runs.values()):
            times = f"{median(runs[fast]):.2f} s against {median(runs[slow]):.2f} s in {slow}"
            yield f"For our decode, precision {fast} is faster here: {times}."
        elif is_noisy(*runs.values()):
            yield f"For our decode, the runs are {TOO_NOISY} whether {narrow} is faster, so keep the exact fp32."
        else:
            yield f"For our decode, precision fp32 and {narrow} show {NO_DIFFERENCE}, so keep the exact fp32."
