"""The sentences of a report. They state what happened, and leave it to Compare and `bench` to judge speed."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ..accuracy import MIXED_WORDS, UPSCALE_MIXED_WORDS
from ..log import size_text
from ..records.outcome import BLENDED, OURS, SIXTEEN_BITS, Fidelity, RunOutcome
from ..sampling.advice import likeness
from ..text import printable
from .account import Account, Stage
from .next_steps import addressed, next_steps

WORDS = {
    Fidelity.EXACT: "exact",
    Fidelity.NEARLY_EXACT: "nearly exact",
    Fidelity.ROUNDED: "not exact but rounded to 16 bits",
    Fidelity.APPROXIMATE: "approximate",
}
TUNING = "Tuning (once for a new model or size)"
_ENDINGS = {
    "nothing": "The workflow did not run, only this report. Run all of it, and mend any node that ComfyUI marks.",
    "cancelled": "The run was cancelled.",
    "part": "Only a part of the workflow ran.",
}
_LEAST_SECONDS = 0.05
_LEAST_SHARE = 0.01


@dataclass(frozen=True)
class Share:
    """A row of the chart of a run's time."""

    title: str
    node: str
    seconds: float
    share: float
    words: str


@dataclass(frozen=True)
class Report:
    """Plain text. The `notice` is its short form, and `text` holds the `verdict`, the `times` and the `sections`."""

    notice: str
    text: str
    verdict: str
    times: Sequence[Share]
    sections: Sequence[tuple[str, Sequence[str]]]
    """Each is a node's id or "", and a heading with the lines under it."""


def report(account: Account) -> Report:
    """The report on a run."""
    verdict = printable(" ".join(filter(None, _opening(account))))
    times = _shares(account.stages)
    sections = [(stage.key, lines) for stage in account.stages if len(lines := list(_lines(stage))) > 1]
    if steps := next_steps(account):
        sections.append(("", ["Next steps:", *(f"{number}. {step.text}" for number, step in enumerate(steps, 1))]))
    if account.device:
        sections.append(("", [f"Device: {account.device}."]))
    sections = [(key, [printable(line) for line in lines]) for key, lines in sections]
    spent = [f"Where the time went, of {_duration(sum(stage.elapsed for stage in account.stages))}:"] if times else []
    parts = [[verdict], spent + [f"{row.title}: {row.words}" for row in times], *(lines for _, lines in sections)]
    text = "\n\n".join("\n  ".join(lines) for lines in parts if lines)
    summary = _summary(account, times) if account.ending in ("whole", "part") else ()
    return Report(printable(" ".join([verdict, *summary])), text, verdict, times, sections)


def _opening(account: Account) -> Iterator[str]:
    """What went wrong, and then how faithful the picture is."""
    yield account.failure or _ENDINGS.get(account.ending, "")
    yield from (stage.logged.fault.format(title=stage.title) for stage in account.stages)
    if account.ending in ("whole", "part"):
        has_ours = any(stage.work or stage.unknown for stage in account.stages)
        yield from _verdict(account.stages) if has_ours else ["No ROCm node ran in this workflow."]
        if account.forecast_on and not any(steps.forecast for stage in account.stages for steps in stage.steps):
            yield "Forecast steps (approximate) are on, but no step was forecast."
    yield from account.host_changes


def _summary(account: Account, times: Sequence[Share]) -> Iterator[str]:
    """What the notice says in place of the chart and the sections."""
    for stage in account.stages:
        for outcome in (outcome for outcome in stage.work if outcome.role == "forecast"):
            if outcome.fidelity == Fidelity.APPROXIMATE:
                yield f"{_work(outcome)} {_capital(_cause(stage, outcome))}."
            yield from (addressed(account, stage, advice).text for advice in outcome.advice)
    for stage in (stage for stage in account.stages if not stage.cached):
        yield from (f'"{stage.title}": {sentence}' for outcome in stage.work for sentence in _restored(outcome))
    for row in times:
        if row.title == TUNING:
            yield f"Tuning took {row.words}: that is once for a new model or size."
        elif row is times[0]:
            yield f'The most time went to "{row.title}": {row.words}.'
    fresh = [outcome for stage in account.stages if not stage.cached for outcome in stage.work]
    if used := _listed(name for outcome in fresh if outcome.role != "forecast" for name in outcome.used):
        yield f"Used: {used}."
    elif not fresh and any(stage.work for stage in account.stages):
        yield "No ROCm node ran again: ComfyUI had kept the results."
    yield from dict.fromkeys(sentence for outcome in fresh for sentence in _aside(outcome))
    if count := sum(len(stage.warnings) for stage in account.stages):
        yield f"The report has {_counted(count, 'warning')}."


def _shares(stages: Sequence[Stage]) -> list[Share]:
    """Tuning, and every node without it, that took a noticeable share. The longest comes first."""
    whole = sum(stage.elapsed for stage in stages)
    least = max(_LEAST_SECONDS, _LEAST_SHARE * whole)
    rows = [(printable(stage.title), stage.key, stage.elapsed - stage.tuning) for stage in stages]
    rows.append((TUNING, "", sum(stage.tuning for stage in stages)))
    rows = sorted((row for row in rows if row[2] >= least), key=lambda row: -row[2])
    if rows and (rest := whole - sum(row[2] for row in rows)) >= least:
        rows.append(("All other nodes", "", rest))
    return [Share(*row, row[2] / whole, f"{_duration(row[2])} ({row[2] / whole:.0%})") for row in rows]


def _verdict(stages: Sequence[Stage]) -> Iterator[str]:
    stages = [stage for stage in stages if stage.pictures]
    if not any(stage.work or stage.unknown for stage in stages):
        yield "No picture was made from what the ROCm nodes did."
        return
    pictures = {picture for stage in stages for picture in stage.pictures}
    levels = {max(stage.fidelity for stage in stages if picture in stage.pictures) for picture in pictures}
    level = max(levels)
    blamed = _listed(
        _culprit(stage, outcome) for stage in stages for outcome in stage.work if outcome.fidelity == level
    )
    unknown = _named(stage.title for stage in stages if stage.unknown)
    unchecked = _named(stage.title for stage in stages if stage.unchecked)
    if level != Fidelity.EXACT:
        hedge = "at best " if (unknown or unchecked) and level != Fidelity.APPROXIMATE else ""
        yield f"The {'coarsest ' * (len(levels) > 1)}picture is {hedge}{WORDS[level]}, because of {blamed}."
    elif unknown:
        yield f"It is not known how faithful the picture is, because of {unknown}."
    elif unchecked:
        yield f"The ROCm nodes' own work is exact. They had no part in {unchecked}, so that was not checked."
    else:
        work = [outcome for stage in stages for outcome in stage.work]
        apart = ["the model's own 16-bit rounding"] * any(outcome.precision in SIXTEEN_BITS for outcome in work)
        patched = (stage for stage in stages if any(steps.foreign for steps in stage.steps))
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


def _lines(stage: Stage) -> Iterator[str]:
    """A node's heading, and what there is to say of it."""
    if stage.work and stage.cached:
        yield f"{stage.title}: kept by ComfyUI from an earlier run. That time:"
    else:
        memory = max((outcome.peak_bytes for outcome in stage.work), default=0)
        yield f"{stage.title}: {size_text(memory)} of extra memory." if memory >= 1 << 20 else f"{stage.title}:"
    yield from dict.fromkeys(" ".join(_sentences(stage, outcome)) for outcome in stage.work)
    if stage.unknown:
        yield f"Its effect on the result is not known, because {stage.unknown}."
    yield from (f"Warning: {text}" for text in stage.warnings)
    if (logged := stage.logged).count:
        yield f"ComfyUI logged {_counted(logged.count, 'warning')}{', first' * (logged.count > len(logged.lines))}:"
        yield from (f"  {line}" for line in logged.lines)


def _sentences(stage: Stage, outcome: RunOutcome) -> Iterator[str]:
    yield _work(outcome)
    yield from _restored(outcome)
    if outcome.fidelity != Fidelity.EXACT:
        yield f"{WORDS[outcome.fidelity].capitalize()}: {_cause(stage, outcome)}."
    elif outcome.size and not stage.unknown:
        yield "Exact."
    elif outcome.role == "sample" and outcome.steps and outcome.steps.stock_cache and not stage.unknown:
        yield "The step cache skipped no step."
    if outcome.used and outcome.role != "forecast":
        yield f"Used: {_listed(outcome.used)}."
    yield from _aside(outcome)
    if outcome.kept_bytes:
        yield f"{size_text(outcome.kept_bytes)} of spare memory keeps its weights ready, until two idle minutes pass."


def _restored(outcome: RunOutcome) -> list[str]:
    which = "Step 1 was" if outcome.restored == 1 else f"Steps 1 to {outcome.restored} were"
    return [f"{which} restored from a saved run."] if outcome.restored else []


def _aside(outcome: RunOutcome) -> list[str]:
    return [f"{_capital(unused.what)}, because {unused.cause}." for unused in outcome.aside if unused.lost]


def _work(outcome: RunOutcome) -> str:
    because = f", because {outcome.reason}" if outcome.reason else ""
    if outcome.role == "load":
        return "Loaded the file." if outcome.route == OURS else f"Loaded the file as stock does{because}."
    if outcome.role == "write":
        return "Wrote a text."
    if outcome.role == "forecast":
        return f"{_capital(outcome.work)}{'' if outcome.advice else because}."
    if outcome.role == "sample":
        if outcome.route != OURS:
            return f"Sampled as stock does{because}."
        count = outcome.steps.total if outcome.steps else 0
        return f"Sampled {_counted(count, 'step')} in {outcome.precision}." if count else "Had no steps to run."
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


def _capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def _named(titles: Iterable[str], joint: str = "and") -> str:
    return _listed((f'"{title}"' for title in titles), joint)


def _listed(names: Iterable[str], joint: str = "and") -> str:
    *first, last = list(dict.fromkeys(names)) or [""]
    return f"{', '.join(first)} {joint} {last}" if first else last


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
