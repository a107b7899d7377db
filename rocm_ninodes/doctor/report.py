"""What the Report node says of one run of one workflow: a verdict, each of our nodes, and what to do next."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..accuracy import MIXED_WORDS
from ..log import size_text
from ..policy import MIXED
from ..records.outcome import BLENDED, OURS, RunOutcome
from ..text import printable
from ..workflows.twins import BLENDING, PASS_THROUGH, PREFIX, WIDGETS

MOST_STEPS = 3
NOTHING = "Nothing to change."
_LONG_SECONDS, _LONG_SHARE, _MANY_STEPS = 10, 0.3, 12
"""Work is worth a coarser setting if it takes this long, and this share of our nodes' time."""


@dataclass(frozen=True)
class Node:
    """A node of the workflow."""

    title: str
    kind: str
    outcomes: Sequence[RunOutcome] = ()
    """Of our code within it. Any node that is given a tuned VAE or model has some."""
    cached: bool = False
    """Whether those are from an earlier run, whose result ComfyUI has kept."""
    foreign_sampler: bool = False


def report(nodes: Sequence[Node], on_gpu: bool, machine_steps: Sequence[str] = ()) -> str:
    """`machine_steps` matter if our VAE code has run."""
    ours = [each for each in nodes if each.outcomes or each.kind.startswith(PREFIX)]
    rough = [each for each in nodes if each.kind in (*BLENDING, "EasyCache", "LazyCache") and not each.outcomes]
    steps = list(dict.fromkeys(_steps(nodes, on_gpu, machine_steps)))[:MOST_STEPS]
    ending = ["Next steps:", *(f"{index}. {step}" for index, step in enumerate(steps, 1))] if steps else [NOTHING]
    parts = [[_verdict(ours, rough)], *map(list, map(_lines, ours)), ending]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in parts)


def _verdict(nodes: Sequence[Node], rough: Sequence[Node]) -> str:
    working = [each for each in nodes if any(map(_works, each.outcomes))]
    if not working:
        return "No ROCm node ran in this workflow."
    inexact = [each for each in working if not all(outcome.exact for outcome in each.outcomes)]
    coarse = [f'"{each.title}"' for each in (*inexact, *rough)]
    picture = f"The picture is not exact, because of {' and '.join(coarse)}." if coarse else "The picture is exact."
    if not (fresh := [each for each in working if not each.cached]):
        return f"Nothing ran again: ComfyUI served every ROCm node from its cache. {picture}"
    fast = sum(any(map(_gains, each.outcomes)) for each in fresh)
    outcomes = [outcome for each in fresh for outcome in each.outcomes]
    warnings = sum(len(each.warnings) for each in outcomes)
    trouble = {0: "", 1: " There is a warning below."}.get(warnings, f" There are {warnings} warnings below.")
    seconds = sum(map(_seconds, fresh))
    return (
        f"{picture} {fast} of {len(fresh)} nodes took a ROCm fast path; they ran for {seconds:.1f} s in all.{trouble}"
    )


def _lines(node: Node) -> Iterator[str]:
    if not node.outcomes:
        yield f"{node.title}: did not run. It was not needed, or ComfyUI served it from its cache."
        return
    if not any(map(_works, node.outcomes)):
        yield f"{node.title}: {node.outcomes[-1].work}."
    elif node.cached:
        yield f"{node.title}: served from ComfyUI's cache. When it last ran:"
    else:
        memory = size_text(max(each.peak_bytes for each in node.outcomes))
        yield f"{node.title}: {_seconds(node):.1f} s, {memory} of extra memory."
    yield from dict.fromkeys(f"  {_path(each)} {_fidelity(each)}".rstrip() for each in filter(_works, node.outcomes))
    yield from dict.fromkeys(f"  Warning: {text}" for each in node.outcomes for text in each.warnings)


def _works(outcome: RunOutcome) -> bool:
    """Whether it did more than hand on a model or a VAE."""
    return outcome.node not in PASS_THROUGH


def _samples(outcome: RunOutcome) -> bool:
    return "Sampler" in outcome.node or outcome.node.endswith(".sample")


def _gains(outcome: RunOutcome) -> bool:
    saves = bool(outcome.choices or outcome.figures.get("forecast")) or not _samples(outcome)
    return _works(outcome) and outcome.route == OURS and saves


def _seconds(node: Node) -> float:
    """A forecast's run lies within its sampler's, and a tuned VAE's within that of a node of ours that calls it."""
    own = [each.seconds for each in node.outcomes if "." not in each.node]
    sampling = [each.seconds for each in node.outcomes if each.node == "NinodesTuneModel.sample"]
    forecasts = [each.seconds for each in node.outcomes if each.node == "NinodesForecastSteps.sample"]
    return sum(own) or sum(each.seconds for each in node.outcomes) - (sum(forecasts) if sampling else 0)


def _path(outcome: RunOutcome) -> str:
    work = ", ".join(
        [f"{outcome.work} in {outcome.precision}" if outcome.precision else outcome.work, *outcome.details]
    )
    if _gains(outcome):
        return f"Fast path: {work}."
    if outcome.route != OURS:
        return f"No fast path, because {outcome.reason or 'it is left to stock'}: {work}."
    reason = next(iter(outcome.aside.values()), "no exact saving applies to this model here")
    return f"Stock's speed, because {reason}: {work}."


def _fidelity(outcome: RunOutcome) -> str:
    if "Loader" in outcome.node:
        return ""
    if outcome.route == BLENDED:
        return "Not exact: its tiles are blended."
    if outcome.weights_in:
        return f"Not exact: its weights were loaded in {outcome.weights_in}, so it is about as coarse as stock's."
    if outcome.precision == MIXED:
        return f"Not exact, but {MIXED_WORDS}."
    if not outcome.exact:
        return "Approximate."
    return "Exact, up to 16-bit rounding." if outcome.precision in ("bf16", "fp16") else "Exact."


def _steps(nodes: Sequence[Node], on_gpu: bool, machine_steps: Sequence[str]) -> Iterator[str]:
    """The most pressing first."""
    yield from (f'"{node.title}": {step}' for node in nodes for each in node.outcomes for step in each.advice)
    ran = [
        (node, each) for node in nodes if not node.cached for each in node.outcomes if _gains(each) or _samples(each)
    ]
    coding = [(node, each) for node, each in ran if "code" in each.node]
    yield from machine_steps if coding else ()
    untouched = [each for each in nodes if not each.outcomes]
    for node in sorted(untouched, key=lambda each: "VAEDecode" not in each.kind):
        if node.foreign_sampler:
            yield f'Put ROCm Tune Model before "{node.title}", to guard it against black pictures.'
        elif node.kind in WIDGETS and "Loader" not in node.kind:
            gain = "shows no seams" if node.kind in BLENDING else "takes less memory"
            gain = f"{gain} with most VAEs" if "VAE" in node.kind else "guards against black pictures"
            yield f'Replace "{node.title}" with its ROCm twin, which {gain}.'

    least = max(_LONG_SECONDS, _LONG_SHARE * sum(_seconds(each) for each in nodes if not each.cached))
    forecasts = any(each.kind == "NinodesForecastSteps" for each in nodes)
    for node, each in ran:
        if not forecasts and each.seconds >= least and each.figures.get("steps", 0) >= _MANY_STEPS:
            yield f'For quick drafts, put ROCm Forecast Steps before "{node.title}". It changes the picture a little.'
    for node, each in coding:
        if on_gpu and each.seconds >= least and each.precision == "fp32":
            yield f'To speed up "{node.title}", try precision mixed there or on the VAE\'s loader.'
