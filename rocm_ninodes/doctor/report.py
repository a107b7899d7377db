"""What an artist reads of one run. Every sentence is made from one `Account`, so no two can disagree."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ..accuracy import MIXED_WORDS
from ..log import size_text
from ..records.outcome import BLENDED, OURS, RunOutcome
from ..sampling.advice import CLOSE, FAR
from ..text import printable
from .account import (
    FORECAST,
    FORGOTTEN,
    FUSED,
    SAVED,
    SAVED_BY_FUSED,
    SIXTEEN_BITS,
    SLOWER,
    Account,
    Fidelity,
    Stage,
    direction,
    fidelity_of,
    helps,
    loads,
    samples,
)

MOST_STEPS = 3
"""Suggestions fill the list up to this. What a run itself advises is never left out."""
NOTHING = "Nothing to change."
WORDS = {
    Fidelity.EXACT: "exact",
    Fidelity.NEARLY_EXACT: "nearly exact",
    Fidelity.ROUNDED: "not exact but rounded to 16 bits",
    Fidelity.APPROXIMATE: "approximate",
}
_LONG_SECONDS, _LONG_SHARE, _MANY_STEPS = 10, 0.3, 12
"""Work is worth a coarser setting if it takes this long, and this share of our nodes' time."""
_LEAST_SAVING = 0.05


@dataclass(frozen=True)
class Report:
    """As plain text."""

    notice: str
    """The verdict, and what helped."""
    text: str
    """The notice, each stage, and what to do next."""


def report(account: Account) -> Report:
    """A saving is named only where a race has measured it."""
    stages = [each for each in account.stages if each.work or each.unknown or _warnings(each)]
    notice = "No ROCm node ran in this workflow."
    if any(each.work for each in stages):
        notice = " ".join([*_verdict(stages), *_gain(stages)])
    elif any(each.outcomes or each.doubt == FORGOTTEN for each in account.stages):
        notice = "It is not known that any work of the ROCm nodes reached an output."
    else:
        stages = []
    parts = [[notice], *([[account.note]] if account.note else []), *map(_lines, stages), _ending(account, stages)]
    return Report(printable(notice), "\n\n".join("\n".join(map(printable, lines)) for lines in parts if lines))


def _verdict(stages: Sequence[Stage]) -> Iterator[str]:
    stages = [each for each in stages if each.pictures]
    if not any(each.work for each in stages):
        yield "No picture was made from what the ROCm nodes did."
        return
    pictures = {picture for each in stages for picture in each.pictures}
    levels = {max(each.fidelity for each in stages if picture in each.pictures) for picture in pictures}
    level, subject = max(levels), "The picture" if len(levels) == 1 else "The coarsest picture"
    blamed = _named(title for each in stages for title in each.blamed(level))
    unknown = _named(each.title for each in stages if each.unknown)
    if unknown and level == Fidelity.EXACT:
        yield f"It is not known how faithful the picture is, because of {unknown}."
    elif level == Fidelity.EXACT:
        rounds = any(samples(outcome) and outcome.precision in SIXTEEN_BITS for each in stages for outcome in each.work)
        yield "The picture is exact, apart from the model's own 16-bit rounding." if rounds else "The picture is exact."
    elif unknown and level < Fidelity.APPROXIMATE:
        yield f"{subject} is at best {WORDS[level]}, because of {blamed}. The effect of {unknown} is not known."
    else:
        yield f"{subject} is {WORDS[level]}, because of {blamed}."


def _gain(stages: Sequence[Stage]) -> Iterator[str]:
    fresh = [outcome for each in stages if not each.cached for outcome in each.work]
    if not fresh:
        yield "No ROCm node ran again: ComfyUI had kept the results."
    elif helped := _listed(name for each in fresh for name in helps(each)):
        yield f"What helped: {helped}."
    else:
        yield "Nothing was made faster this time."
    if (saved := sum(each.saved for each in stages)) >= _LEAST_SAVING:
        yield f"Timed on this device, the faster arithmetic saved about {_time(saved)}."
    if count := sum(len(_warnings(each)) for each in stages):
        yield "There is a warning." if count == 1 else f"There are {count} warnings."


def _lines(stage: Stage) -> list[str]:
    if not stage.work:
        lines = [f"{stage.title}:"]
    elif stage.cached:
        lines = [f"{stage.title}: kept by ComfyUI from an earlier run. That time:"]
    else:
        memory = size_text(max(each.peak_bytes for each in stage.work))
        lines = [f"{stage.title}: {_time(stage.seconds)}, {memory} of extra memory."]
    lines += dict.fromkeys(f"  {' '.join(_sentences(stage, each))}" for each in stage.work)
    if stage.unknown:
        lines.append(f"  Its effect on the result is not known, because {stage.unknown}.")
    return lines + [f"  Warning: {text}" for text in _warnings(stage)]


def _warnings(stage: Stage) -> list[str]:
    return list(dict.fromkeys(text for each in stage.outcomes for text in each.warnings))


def _sentences(stage: Stage, outcome: RunOutcome) -> Iterator[str]:
    if outcome.node == FORECAST:
        yield _forecast(stage, outcome)
        if outcome.figures.get("step caches"):
            yield f"{WORDS[Fidelity.APPROXIMATE].capitalize()}: {_cause(outcome, Fidelity.APPROXIMATE)}."
        return
    yield _work(outcome)
    if helped := _listed(helps(outcome)):
        yield f"What helped: {helped}."
    if not stage.cached and (saved := outcome.figures.get(SAVED, 0)) >= _LEAST_SAVING:
        fused = outcome.figures.get(SAVED_BY_FUSED, 0)
        part = f", {_time(fused)} of it by {FUSED}" if fused >= _LEAST_SAVING else ""
        yield f"About {_time(saved)} saved{part}."
    level = fidelity_of(outcome)
    if level != Fidelity.EXACT:
        yield f"{WORDS[level].capitalize()}: {_cause(outcome, level)}."
    elif direction(outcome) and not stage.unknown:
        yield "Exact."
    if outcome.figures.get("step caches") == 0:
        yield "The step cache skipped no step."


def _work(outcome: RunOutcome) -> str:
    because = f", because {outcome.reason}" if outcome.reason else ""
    if loads(outcome):
        return "Loaded the file." if outcome.route == OURS else f"Loaded the file as stock does{because}."
    if samples(outcome):
        if outcome.route != OURS:
            return f"Sampled as stock does{because}."
        steps = _counted(outcome.figures.get("steps", 0), "step")
        return f"Sampled {steps} in {outcome.precision}." if outcome.precision else "Had no steps to run."
    done = f"{direction(outcome).capitalize()}d {_size(outcome.size)}".rstrip()
    if outcome.precision:
        done += f" with precision {outcome.precision}"
    if outcome.route == BLENDED:
        return f"{done}, in tiles{because}."
    return f"{done}." if outcome.route == OURS else f"{done}, by stock's code{because}."


def _size(size: Sequence[int]) -> str:
    if not size:
        return ""
    count, frames, width, height = size
    what = _counted(count, "picture") if frames == 1 else f"{_counted(count, 'clip')} of {frames} frames"
    return f"{what} at {width}x{height} pixels"


def _cause(outcome: RunOutcome, level: Fidelity) -> str:
    if level == Fidelity.NEARLY_EXACT:
        return MIXED_WORDS
    if outcome.route == BLENDED:
        return "its tiles are blended"
    if level == Fidelity.APPROXIMATE:
        return f"a step cache skipped {_counted(outcome.figures.get('step caches', 0), 'step')}"
    if outcome.weights_in:
        return f"its weights were loaded in {outcome.weights_in}, so it is about as coarse as stock's"
    return "that is as coarse as stock's usually is on a GPU"


def _forecast(stage: Stage, outcome: RunOutcome) -> str:
    who = f'"{stage.forecaster}"' if stage.forecaster else "It"
    real, forecast, miss = (outcome.figures.get(name) for name in ("real", "forecast", "miss"))
    if not forecast:
        return f"{who} forecast nothing{f', because {outcome.reason}' if outcome.reason else ''}."
    effect = "How far that moved the result is not known"
    if miss is not None and miss <= CLOSE:
        effect = "The result should be very near the full run's"
    elif miss is not None:
        effect = "Small details may differ from the full run's" if miss <= FAR else "The result will differ clearly"
    share = f"{forecast:g} of the model's {forecast + (real or 0):g} passes"
    return (
        f"{WORDS[Fidelity.APPROXIMATE].capitalize()}: {who if stage.forecaster else 'it'} forecast {share}. {effect}."
    )


def _ending(account: Account, shown: Sequence[Stage]) -> list[str]:
    steps = list(dict.fromkeys(_advice(account)))
    for step in dict.fromkeys(_suggestions(account, may_coarsen=not steps)):
        if len(steps) < MOST_STEPS:
            steps.append(step)
    if steps:
        return ["Next steps:", *(f"{index}. {step}" for index, step in enumerate(steps, 1))]
    return [] if any(_warnings(each) or each.unknown for each in shown) else [NOTHING]


def _advice(account: Account) -> Iterator[str]:
    """Each is addressed to the node that has the setting."""
    for stage in account.stages:
        for outcome in stage.outcomes:
            advice, where = outcome.advice, f'"{stage.title}"'
            if outcome.node == FORECAST:
                where = f'"{stage.forecaster or stage.title}"'
                if not advice and outcome.figures.get("forecast") and not outcome.figures.get("miss", 0) <= CLOSE:
                    advice = ["For a result nearer the full run's, lower speed."]
            elif stage.by_switch and SLOWER in outcome.figures:
                where += " (first swap it for its ROCm twin, which the node's menu does)"
            elif stage.settings and not (outcome.weights_in and len(advice) == 1):  # that advice is about the loader
                where += f" ({stage.settings})"
            yield from (f"{where}: {step}" for step in advice)
    computed = [each for stage in account.stages if not stage.cached for each in stage.work if not loads(each)]
    if account.on_gpu and account.kernels_off and computed:
        yield f"This GPU may be slower than it could be, because {account.kernels_off}."


def _suggestions(account: Account, may_coarsen: bool) -> Iterator[str]:
    """The most pressing first. A coarser setting is offered only for a run that has nothing else to mend."""
    yield from (each.suggestion for each in account.stages if each.suggestion)
    if not may_coarsen or any(each.unknown or each.fidelity == Fidelity.APPROXIMATE for each in account.stages):
        return
    least = max(_LONG_SECONDS, _LONG_SHARE * sum(each.seconds for each in account.stages))
    for stage in (each for each in account.stages if each.seconds >= least and each.pictures):
        skips = any(each.node == FORECAST or "step caches" in each.figures for each in stage.work)
        if not skips and any(each.figures.get("steps", 0) >= _MANY_STEPS for each in stage.work):
            yield f'For quick drafts, put ROCm Forecast Steps before "{stage.title}". It changes the picture a little.'
        fine = any(direction(each) and each.route == OURS and each.precision == "fp32" for each in stage.work)
        if account.on_gpu and fine:
            where = f" ({stage.settings})" if stage.settings else ""
            yield f'To speed up "{stage.title}"{where}, try precision mixed.'


def _named(titles: Iterable[str]) -> str:
    return _listed(f'"{title}"' for title in titles)


def _listed(names: Iterable[str]) -> str:
    *first, last = list(dict.fromkeys(names)) or [""]
    return f"{', '.join(first)} and {last}" if first else last


def _counted(count: float, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:g} {noun}s"


def _time(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
