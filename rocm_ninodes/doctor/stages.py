"""Reading a finished prompt: which nodes reached an output, which pictures they went into, and what stayed unseen."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from ..records.outcome import OURS, RunOutcome
from ..workflows.building import sources_of
from ..workflows.kinds import OTHER_PACK, OUR_PACK, TypedPrompt
from ..workflows.switching import ADDED
from ..workflows.twins import BLENDING, PREFIX, REPORT, WIDGETS
from .account import FORGOTTEN, Fidelity, Stage, direction, fidelity_of

_STEP_CACHES = ("EasyCache", "LazyCache")
_IN_SETTINGS = "its precision is in Settings, under ROCm Ninodes"


@dataclass(frozen=True)
class Trace:
    """What is known of how one prompt ran."""

    prompt: TypedPrompt
    outputs: Sequence[str]
    """The output nodes that were asked for."""
    outcomes: Mapping[str, Sequence[RunOutcome]]
    """By node, from this run or from the one whose result ComfyUI has kept."""
    fresh: Collection[str]
    """The nodes whose outcomes are from this run."""
    started: Collection[str] | None = None
    """The nodes that ComfyUI has come to, if that is known."""
    complete: bool = True
    """Whether a node without outcomes has never run our code. If not, they may have been forgotten."""
    switched: Collection[str] = ()
    """The nodes that are stock's in the editor, and were changed by the switch."""


def stages_of(trace: Trace) -> list[Stage]:
    """Each after its sources. A node that the switch has added counts as part of the one that it feeds."""
    prompt = trace.prompt
    surely, possibly = _reached(trace, sure=True), _reached(trace, sure=False)
    order = [key for key in sources_of(prompt.nodes, trace.outputs) if key in possibly]
    pictures, stages = _pictures(trace, order), []
    for key in (key for key in order if prompt.name(key) != REPORT and ADDED not in key):
        outcomes, doubt = trace.outcomes.get(key, ()), _doubt(trace, key)
        if key not in surely:
            # It did not run now, and its branch may not have been chosen. That matters only if it was coarse.
            if any(fidelity_of(each) != Fidelity.EXACT for each in outcomes) or doubt:
                why = doubt or "ComfyUI may have used a coarser result that it has kept, or chosen another branch"
                stages.append(Stage(prompt.title(key), (), True, pictures[key], why))
                continue
            if not outcomes:
                continue
        forecaster = _nearest(prompt, key, ("MODEL", "GUIDER"), lambda name: name == f"{PREFIX}ForecastSteps")
        step_cache = _nearest(prompt, key, ("MODEL", "GUIDER"), lambda name: name in _STEP_CACHES)
        settings = _settings(trace, key) if outcomes else ""
        stage = Stage(
            prompt.title(key),
            outcomes,
            cached=key not in trace.fresh,
            pictures=pictures[key],
            doubt=doubt,
            forecaster=prompt.title(forecaster) if forecaster else "",
            step_cache=prompt.title(step_cache) if step_cache else "",
            settings=settings,
            by_switch=settings == _IN_SETTINGS,
            suggestion="" if outcomes else _suggestion(trace, key),
        )
        stages.append(stage)
    return stages


def _reached(trace: Trace, sure: bool) -> set[str]:
    """A lazy input's source has surely been used only if this run has come to it. Else it may be in the cache."""
    found = {key for key in trace.outputs if key in trace.prompt.nodes}
    waiting = list(found)
    for key in waiting:
        for name, (source, _) in trace.prompt.links[key].items():
            lazy = name in trace.prompt.kinds[key].lazy
            if source in found or (sure and lazy and source not in (trace.started or ())):
                continue
            found.add(source)
            waiting.append(source)
    return found


def _pictures(trace: Trace, order: Sequence[str]) -> dict[str, frozenset[str]]:
    """By node, the last picture-making nodes that it feeds."""
    prompt = trace.prompt
    found: dict[str, frozenset[str]] = dict.fromkeys(order, frozenset())
    shown = set(trace.outputs)  # and what reaches an output other than as a latent
    for key in reversed(order):
        decodes = any(direction(each) == "decode" and each.size for each in trace.outcomes.get(key, ()))
        if key in shown:
            latents = prompt.takes(key, "LATENT")
            shown |= {link[0] for name, link in prompt.links[key].items() if name not in latents}
        makes = prompt.gives(key, "IMAGE", "VIDEO") or (decodes and prompt.kinds[key].is_output)
        if makes and key in shown and not found[key]:
            found[key] = frozenset([key])
        for source, _ in prompt.links[key].values():
            if source in found:
                found[source] |= found[key]
    return found


def _nearest(prompt: TypedPrompt, key: str, types: Sequence[str], wanted: Callable[[str], bool]) -> str | None:
    """The first of `_chain` with a wanted `class_type`."""
    return next((each for each in _chain(prompt, key, types) if wanted(prompt.name(each))), None)


def _chain(prompt: TypedPrompt, key: str, types: Sequence[str]) -> list[str]:
    """The nodes that a node's model or VAE has come through, the nearest first. A switch passes on any type."""
    found = [key]
    for each in found:
        links = prompt.takes(each, *types, *(("*", "COMFY_MATCHTYPE_V3") if each != key else ()))
        found += [source for source in dict.fromkeys(link[0] for link in links.values()) if source not in found]
    return found[1:]


def _samples(prompt: TypedPrompt, key: str) -> bool:
    return prompt.samples(key) or (prompt.name(key).removeprefix(PREFIX) in WIDGETS and "Sampler" in prompt.name(key))


def _doubt(trace: Trace, key: str) -> str:
    prompt, outcomes = trace.prompt, trace.outcomes.get(key, ())
    foreign, name = prompt.kinds[key].pack == OTHER_PACK, prompt.name(key)
    models = _chain(prompt, key, ("MODEL", "GUIDER")) if _samples(prompt, key) else []
    vaes = _chain(prompt, key, ("VAE",)) if prompt.gives(key, "IMAGE", "LATENT") else []
    if not outcomes and not trace.complete and key not in (trace.started or ()):
        handled = [prompt.kinds[each].pack == OUR_PACK for each in (key, *models, *vaes)]
        if any(handled) and (models or vaes):
            return FORGOTTEN
    if models and not any(each.figures.keys() & {"steps", "step caches"} for each in outcomes):  # it ran unwatched
        if foreign:
            return "it samples in another pack"
        for source in models:
            if prompt.name(source) in _STEP_CACHES:
                return f'"{prompt.title(source)}" may have skipped steps'
            if prompt.kinds[source].pack == OTHER_PACK:
                return f'its model comes through "{prompt.title(source)}" of another pack'
    coded = [each for each in outcomes if direction(each)]
    strangers = [each for each in vaes if prompt.kinds[each].pack == OTHER_PACK]
    if strangers and (any(each.route != OURS for each in coded) or (not coded and name in WIDGETS)):
        return f'its VAE comes through "{prompt.title(strangers[0])}" of another pack'
    if coded or models:
        return ""
    if name in BLENDING:
        return "stock may have blended tiles there"
    if name in WIDGETS and name.startswith("VAE") and prompt.gives(key, "IMAGE", "LATENT"):
        return "it is stock's, which usually rounds to 16 bits on a GPU"
    if foreign and prompt.gives(key, "IMAGE") and prompt.takes(key, "LATENT"):
        return "it decodes in another pack"
    return ""


def _settings(trace: Trace, key: str) -> str:
    prompt, outcomes = trace.prompt, trace.outcomes[key]
    if prompt.kinds[key].pack == OUR_PACK and key not in trace.switched:
        return ""
    if any(map(direction, outcomes)):
        source = _nearest(prompt, key, ("VAE",), lambda name: name.startswith(PREFIX))
    else:
        source = _nearest(prompt, key, ("MODEL", "GUIDER"), lambda name: name == f"{PREFIX}TuneModel")
    if source and ADDED not in source and source not in trace.switched:
        return f'its precision is set in "{prompt.title(source)}"'
    if any(map(direction, outcomes)) and trace.switched:
        return _IN_SETTINGS
    if _samples(prompt, key):
        return "its precision can be set in a ROCm Tune Model before it"
    return ""


def _suggestion(trace: Trace, key: str) -> str:
    """For a node in which none of our code has run."""
    prompt = trace.prompt
    name, title = prompt.name(key), prompt.title(key)
    if key in trace.switched or prompt.kinds[key].pack == OUR_PACK:
        return ""
    if name not in WIDGETS:
        tuned = _nearest(prompt, key, ("MODEL", "GUIDER"), lambda name: name == f"{PREFIX}TuneModel")
        if prompt.kinds[key].pack == OTHER_PACK and prompt.samples(key) and not tuned:
            return f'Put ROCm Tune Model before "{title}", to guard it against black pictures.'
        return ""
    if "Loader" in name:
        return ""
    gain = "guards against black pictures"
    if name.startswith("VAE"):
        gain = f"{'shows no seams' if name in BLENDING else 'takes less memory'} with most VAEs"
    return f'Swap "{title}" for its ROCm twin, which {gain}. The node\'s menu does that.'
