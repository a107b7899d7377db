"""The sentences of a report. All are made from one `Account`, so no two can disagree."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ..accuracy import MIXED_WORDS, UPSCALE_MIXED_WORDS
from ..log import size_text
from ..records.outcome import BLENDED, OURS, SIXTEEN_BITS, Fidelity, RunOutcome, Steps
from ..sampling.advice import likeness
from ..text import printable
from .account import Account, Stage
from .next_steps import next_steps

NOTHING = "Nothing to change."
WORDS = {
    Fidelity.EXACT: "exact",
    Fidelity.NEARLY_EXACT: "nearly exact",
    Fidelity.ROUNDED: "not exact but rounded to 16 bits",
    Fidelity.APPROXIMATE: "approximate",
}
_ENDINGS = {
    "nothing": "The workflow did not run, only this report. Run all of it, and mend any node that ComfyUI marks.",
    "stopped": "The run did not finish.",
    "part": "Only a part of the workflow ran.",
}
_LEAST_SECONDS, _LEAST_SHARE = 0.05, 0.01
"""A smaller saving, or a shorter node, is lost in the noise of a run."""


@dataclass(frozen=True)
class Report:
    """As plain text."""

    notice: str
    """The verdict, and what helped."""
    text: str
    """The notice, where the time went, each stage, and what to do next."""
    times: Sequence["Share"] = ()
    """Those of the text, for a chart."""


@dataclass(frozen=True)
class Share:
    """Of a run's time."""

    title: str
    seconds: float
    share: float
    words: str


def report(account: Account) -> Report:
    """A gain is said to have helped only where it was measured."""
    stages = [stage for stage in account.stages if stage.work or stage.unknown or stage.warnings]
    sentences = [_ENDINGS[account.ending]] if account.ending in _ENDINGS else []
    if account.ending in ("whole", "part"):
        sentences += [*_verdict(account.stages), *_gain(stages)] if stages else ["No ROCm node ran in this workflow."]
    if account.forecast_on and not any(steps.forecast for stage in stages for steps in _steps(stage)):
        sentences.append("Forecast steps (approximate) are on, but no step was forecast.")
    notice = " ".join(sentences)
    times = _shares(account.stages)
    heading = [f"Where the time went, of {duration(sum(share.seconds for share in times))}:"] if times else []
    spent = [*heading, *(f"  {share.title}: {share.words}" for share in times)]
    parts = [[notice], spent, *map(_lines, stages), _closing(account, stages)]
    return Report(printable(notice), "\n\n".join("\n".join(map(printable, lines)) for lines in parts if lines), times)


def _shares(stages: Sequence[Stage]) -> list[Share]:
    """Every node that took a noticeable share, the longest first."""
    whole = sum(stage.elapsed for stage in stages)
    least = max(_LEAST_SECONDS, _LEAST_SHARE * whole)
    times = sorted(
        ((stage.title, stage.elapsed) for stage in stages if stage.elapsed >= least), key=lambda row: -row[1]
    )
    if times and (rest := whole - sum(seconds for _, seconds in times)) >= least:
        times.append(("All other nodes", rest))
    return [
        Share(printable(title), seconds, seconds / whole, f"{duration(seconds)}, {seconds / whole:.0%}")
        for title, seconds in times
    ]


def _verdict(stages: Sequence[Stage]) -> Iterator[str]:
    stages = [stage for stage in stages if stage.pictures]
    if not any(stage.work or stage.unknown for stage in stages):
        yield "No picture was made from what the ROCm nodes did."
        return
    pictures = {picture for stage in stages for picture in stage.pictures}
    levels = {max(stage.fidelity for stage in stages if picture in stage.pictures) for picture in pictures}
    level, subject = max(levels), "The picture" if len(levels) == 1 else "The coarsest picture"
    blamed = _listed(
        _culprit(stage, outcome) for stage in stages for outcome in stage.work if outcome.fidelity == level
    )
    unknown = _named(stage.title for stage in stages if stage.unknown)
    unchecked = _named(stage.title for stage in stages if stage.unchecked)
    if level != Fidelity.EXACT:
        hedge = "at best " if (unknown or unchecked) and level != Fidelity.APPROXIMATE else ""
        yield f"{subject} is {hedge}{WORDS[level]}, because of {blamed}."
    elif unknown:
        yield f"It is not known how faithful the picture is, because of {unknown}."
    elif unchecked:
        yield f"The ROCm nodes' own work is exact. They had no part in {unchecked}, so that was not checked."
    else:
        work = [outcome for stage in stages for outcome in stage.work]
        apart = ["the model's own 16-bit rounding"] * any(outcome.precision in SIXTEEN_BITS for outcome in work)
        patched = (stage for stage in stages if any(steps.foreign for steps in _steps(stage)))
        apart += [f"the effect of {_named(stage.patches) or 'a patch from another pack'}" for stage in patched]
        yield f"The picture is exact, apart from {_listed(apart)}." if apart else "The picture is exact."


def _culprit(stage: Stage, outcome: RunOutcome) -> str:
    """The node or the setting that has made an outcome coarse."""
    if outcome.steps and outcome.steps.forecast:
        return _named([stage.forecaster]) if stage.forecaster else "the setting for forecast steps"
    if outcome.steps and outcome.steps.skipped:
        suspects = stage.step_caches if outcome.steps.stock_cache else stage.patches
        return _named(suspects, "or") or f'a step cache before "{stage.title}"'
    if outcome.role == "sample":
        return f'precision {outcome.precision} in "{stage.precision_from or stage.title}"'
    return _named([stage.title])


def _gain(stages: Sequence[Stage]) -> Iterator[str]:
    fresh = [outcome for stage in stages if not stage.cached for outcome in stage.work]
    helped = [name for outcome in fresh for name in _measured(outcome)]
    if not fresh:
        yield "No ROCm node ran again: ComfyUI had kept the results."
    elif not helped:
        yield "No gain was measured this time."
    else:
        yield f"What helped: {_listed(helped)}."
        if saved := sum(seconds for outcome in fresh for seconds in _measured(outcome).values()):
            yield f"By times taken on this device, about {duration(saved)} were saved."
    if count := sum(len(stage.warnings) for stage in stages):
        yield "There is a warning." if count == 1 else f"There are {count} warnings."


def _measured(outcome: RunOutcome) -> dict[str, float]:
    """The seconds that each gain has saved, of those that are known to have helped."""
    return dict.fromkeys(outcome.used, 0.0)


def _lines(stage: Stage) -> list[str]:
    if not stage.work:
        lines = [f"{stage.title}:"]
    elif stage.cached:
        lines = [f"{stage.title}: kept by ComfyUI from an earlier run. That time:"]
    else:
        memory = size_text(max(outcome.peak_bytes for outcome in stage.work))
        lines = [f"{stage.title}: {duration(stage.seconds)}, {memory} of extra memory."]
    lines += dict.fromkeys(f"  {' '.join(_sentences(stage, outcome))}" for outcome in stage.work)
    losses = (unused for outcome in stage.work for unused in outcome.aside if unused.lost)
    lines += dict.fromkeys(f"  A gain was lost: {unused.what}, because {unused.cause}." for unused in losses)
    if stage.unknown:
        lines.append(f"  Its effect on the result is not known, because {stage.unknown}.")
    return lines + [f"  Warning: {text}" for text in stage.warnings]


def _sentences(stage: Stage, outcome: RunOutcome) -> Iterator[str]:
    yield _work(outcome)
    measured = _measured(outcome)
    if measured and outcome.role != "forecast":
        names = (f"{name} (about {duration(time)})" if time else name for name, time in measured.items())
        yield f"What helped: {_listed(names)}."
    if outcome.kept_bytes:
        yield (
            f"{size_text(outcome.kept_bytes)} of spare memory holds the dequantized weights for the next run, "
            "until anything else needs it."
        )
    if outcome.fidelity != Fidelity.EXACT:
        yield f"{WORDS[outcome.fidelity].capitalize()}: {_cause(stage, outcome)}."
    elif outcome.size and not stage.unknown:
        yield "Exact."
    elif outcome.role == "sample" and outcome.steps and outcome.steps.stock_cache and not stage.unknown:
        yield "The step cache skipped no step."


def _work(outcome: RunOutcome) -> str:
    because, steps = f", because {outcome.reason}" if outcome.reason else "", outcome.steps
    if outcome.role == "load":
        return "Loaded the file." if outcome.route == OURS else f"Loaded the file as stock does{because}."
    if outcome.role == "write":
        return "Wrote a text."
    if outcome.role == "forecast":
        if not (steps and steps.forecast):
            return f"Forecast nothing{because}."
        return f"Forecast {steps.forecast} of the model's {steps.forecast + steps.real + steps.skipped} passes."
    if outcome.role == "sample":
        if outcome.route != OURS:
            return f"Sampled as stock does{because}."
        return f"Sampled {_counted(steps.total, 'step')} in {outcome.precision}." if steps else "Had no steps to run."
    done = f"{outcome.role.capitalize()}d"
    if outcome.size:
        count, frames, width, height = outcome.size
        what = _counted(count, "picture") if frames == 1 else f"{_counted(count, 'clip')} of {frames} frames"
        done += f" {what} {'to' if outcome.role == 'upscale' else 'at'} {width}x{height} pixels"
    if outcome.precision:
        done += f" with precision {outcome.precision}"
    way = {OURS: "", BLENDED: f", in tiles{because}"}.get(outcome.route, f", by stock's code{because}")
    return f"{done}{way}."


def _cause(stage: Stage, outcome: RunOutcome) -> str:
    if outcome.steps and outcome.steps.forecast:
        return likeness(outcome.steps.miss)
    if outcome.steps and outcome.steps.skipped:
        return f"{_culprit(stage, outcome)} skipped {outcome.steps.skipped} of the model's passes"
    if outcome.route == BLENDED:
        return "its tiles are blended"
    if outcome.role == "sample":
        return f"its precision is set to {outcome.precision}, where stock uses {outcome.stock_precision}"
    if outcome.weights_in:
        return f"its weights were loaded in {outcome.weights_in}, so it is about as coarse as stock's"
    if outcome.role == "upscale":
        return UPSCALE_MIXED_WORDS
    return MIXED_WORDS if outcome.precision == "mixed" else "that is as coarse as stock's usually is on a GPU"


def _closing(account: Account, shown: Sequence[Stage]) -> list[str]:
    if steps := next_steps(account):
        return ["Next steps:", *(f"{number}. {step.text}" for number, step in enumerate(steps, 1))]
    lost = any(unused.lost for stage in shown for outcome in stage.work for unused in outcome.aside)
    troubled = lost or any(stage.warnings or stage.unknown or stage.unchecked for stage in account.stages)
    return [NOTHING] if account.ending == "whole" and shown and not troubled else []


def _steps(stage: Stage) -> list[Steps]:
    return [outcome.steps for outcome in stage.work if outcome.steps]


def _named(titles: Iterable[str], joint: str = "and") -> str:
    return _listed((f'"{title}"' for title in titles), joint)


def _listed(names: Iterable[str], joint: str = "and") -> str:
    *first, last = list(dict.fromkeys(names)) or [""]
    return f"{', '.join(first)} {joint} {last}" if first else last


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def duration(seconds: float) -> str:
    """For a person."""
    return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
