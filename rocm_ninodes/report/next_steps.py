"""What the user can do about a run. Each step is addressed to the place that has the setting."""

from collections.abc import Iterator
from dataclasses import replace

from ..records.outcome import OURS, Advice, Fidelity, set_precision
from ..sampling.advice import DEFAULT_SPEED, LONG_SECONDS
from ..workflows.twins import SWITCH_PRECISIONS
from .account import Account, Stage

MOST_STEPS = 3
"""Suggestions fill the list up to this. What a run itself advises is never left out."""
_LONG_SHARE = 0.3
"""Work is worth a coarser setting if it is long, and takes this share of the time."""
_SETTINGS = "in Settings, under ROCm Ninodes"


def next_steps(account: Account) -> list[Advice]:
    """Those about the stage that took the longest come first."""
    whole = sum(stage.elapsed - stage.tuning for stage in account.stages)
    steps: list[tuple[bool, Advice]] = []
    for stage in sorted(account.stages, key=lambda stage: stage.tuning - stage.elapsed):
        computes = not stage.cached and any(outcome.role not in ("load", "write") for outcome in stage.work)
        if computes and account.on_gpu and account.kernels_off:
            steps.append((True, Advice(f"This GPU may be slower than it could be, because {account.kernels_off}.")))
        advised = [advice for outcome in stage.outcomes for advice in outcome.advice]
        advised += [unused.remedy for outcome in stage.work for unused in outcome.aside if unused.remedy]
        steps += [(True, addressed(account, stage, advice)) for advice in advised]
        is_long = stage.elapsed - stage.tuning >= max(LONG_SECONDS, _LONG_SHARE * whole)
        would_gain = stage.unchecked or (is_long and stage.has_twin and stage.pictures and not stage.outcomes)
        if would_gain and not account.switch_on:
            text = f'To bring the ROCm nodes to "{stage.title}", turn the switch on {_SETTINGS}.'
            steps.append((False, Advice(text)))
        elif is_long and not advised:
            steps += [(False, advice) for advice in _shorter(account, stage)]
    steps = list(dict.fromkeys(steps))
    suggestions = [advice for needed, advice in steps if not needed]
    room = max(1, MOST_STEPS - (len(steps) - len(suggestions)))
    return [advice for needed, advice in steps if needed or advice in suggestions[:room]]


def _shorter(account: Account, stage: Stage) -> Iterator[Advice]:
    """For a stage that has taken much of the time."""
    if stage.writes:
        yield Advice(
            f'"{stage.title}" writes a word at a time. Lower its max_length, or bypass it and write the prompt.'
        )
    elif stage.is_foreign and not stage.work:
        yield Advice(f'"{stage.title}" is another pack\'s node, which ours cannot speed up. Look at its own settings.')
    if not stage.pictures or stage.fidelity == Fidelity.APPROXIMATE or stage.unknown:
        return
    if any(steps.forecastable for steps in stage.steps):
        text = f'For quick drafts, put ROCm Forecast Steps before "{stage.title}". It changes the picture a little.'
        yield Advice(text, "speed", DEFAULT_SPEED)
    in_fp32 = (outcome for outcome in stage.work if outcome.route == OURS and outcome.precision == "fp32")
    roles = ("decode", "encode", *(["upscale"] if stage.has_twin or stage.precision_from == "" else []))
    if account.on_gpu and not account.kernels_off and any(outcome.role in roles for outcome in in_fp32):
        yield addressed(account, stage, set_precision("mixed", " for more speed and a nearly exact picture"))


def addressed(account: Account, stage: Stage, advice: Advice) -> Advice:
    """The advice, after the place where it can be followed."""
    where = f'"{stage.title}"'
    if advice.input == "speed":
        where = f'"{stage.forecaster}"' if stage.forecaster else f"Forecast steps, {_SETTINGS}"
    elif advice.input == "precision" and stage.precision_from:
        where += f' (its precision is set in "{stage.precision_from}")'
    elif advice.input == "precision" and stage.precision_from is None:
        samples = any(outcome.role == "sample" for outcome in stage.work)
        in_a_vae = not samples and any(outcome.role != "upscale" for outcome in stage.work)
        if account.switch_on and in_a_vae and advice.value in SWITCH_PRECISIONS:
            where += f" (its precision is {_SETTINGS})"
        elif stage.has_twin:
            where += " (first swap it for its ROCm twin, which the node's menu does)"
        else:
            where += f" (first put ROCm Tune {'Model' if samples else 'VAE'} before it)"
    return replace(advice, text=f"{where}: {advice.text}")
