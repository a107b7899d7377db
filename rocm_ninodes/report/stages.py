"""Reading a prompt that has run: which nodes reached an output, and which pictures they went into."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from ..records.outcome import Fidelity, RunOutcome
from ..workflows.building import sources_of
from ..workflows.kinds import OTHER_PACK, OUR_PACK, TypedPrompt
from ..workflows.twins import FORECAST, REPORT, WIDGETS, WRITERS, is_link
from .account import Ending, Logged, Stage

_STEP_CACHES = ("EasyCache", "LazyCache")
_FORGOTTEN = "ComfyUI has kept its result from a run that is no longer remembered"
_EITHER = "ComfyUI may have used a coarser result that it has kept, or chosen another branch"


@dataclass(frozen=True)
class Observations:
    """What is known of how one prompt ran."""

    prompt: TypedPrompt
    outputs: Sequence[str]
    """The output nodes that were asked for."""
    outcomes: Mapping[str, Sequence[RunOutcome]]
    """By node, from this run or from the one whose result ComfyUI has kept."""
    fresh: Collection[str]
    """The nodes whose outcomes are from this run."""
    started: Collection[str] = ()
    """The nodes that ComfyUI is known to have come to."""
    complete: bool = True
    """Whether a node without outcomes has never run our code. If not, they may have been forgotten."""
    elapsed: Mapping[str, float] = field(default_factory=dict)
    """The seconds of each node that has run."""
    logged: Mapping[str, Logged] = field(default_factory=dict)

    @property
    def ending(self) -> Ending:
        """ComfyUI leaves out the outputs that fail its checks, and those that a node's own run button does not need."""
        prompt = self.prompt
        if all(prompt.name(key) == REPORT for key in sources_of(prompt.nodes, self.outputs)):
            return "nothing"
        wanted = {key for key, kind in prompt.kinds.items() if kind.is_output and prompt.name(key) != REPORT}
        return "whole" if wanted <= set(sources_of(prompt.nodes, self.outputs)) else "part"


def stages_of(seen: Observations) -> list[Stage]:
    """Each after its sources."""
    prompt = seen.prompt
    surely, possibly = _reached(seen, sure=True), _reached(seen, sure=False)
    order = [key for key in sources_of(prompt.nodes, seen.outputs) if key in possibly and prompt.name(key) != REPORT]
    pictures = _pictures(seen, order)
    stages = []
    for key in order:
        if key in surely:
            stages.append(_stage(seen, key, pictures[key]))
        elif any(outcome.fidelity != Fidelity.EXACT for outcome in seen.outcomes.get(key, ())):
            stages.append(Stage(prompt.title(key), key, cached=True, pictures=pictures[key], doubt=_EITHER))
    return stages


def _stage(seen: Observations, key: str, pictures: frozenset[str]) -> Stage:
    prompt = seen.prompt
    outcomes = seen.outcomes.get(key, ())
    models = prompt.upstream(key, "MODEL", "GUIDER")
    unchecked = not outcomes and (prompt.samples(key) or prompt.codes(key))
    forgotten = unchecked and not seen.complete and key not in seen.started
    chain = models if prompt.samples(key) else prompt.upstream(key, "VAE")
    ours = (source for source in chain if prompt.kinds[source].pack == OUR_PACK)
    setters = (prompt.title(source) for source in ours if "precision" in prompt.kinds[source].inputs)
    theirs = (source for source in models if prompt.kinds[source].pack == OTHER_PACK)
    return Stage(
        prompt.title(key),
        key,
        outcomes,
        cached=key not in seen.fresh,
        pictures=pictures,
        unchecked=unchecked and not forgotten,
        doubt=_FORGOTTEN if forgotten else "",
        elapsed=seen.elapsed.get(key, 0.0),
        logged=seen.logged.get(key, Logged()),
        has_twin=prompt.name(key) in WIDGETS,
        writes=prompt.name(key) in WRITERS,
        is_foreign=prompt.kinds[key].pack == OTHER_PACK,
        precision_from="" if prompt.kinds[key].pack == OUR_PACK else next(setters, None),
        forecaster=next((prompt.title(source) for source in models if prompt.name(source) == FORECAST), ""),
        step_caches=[prompt.title(source) for source in models if prompt.name(source) in _STEP_CACHES],
        patches=[prompt.title(source) for source in theirs if prompt.takes(source, "MODEL")],
    )


def _reached(seen: Observations, sure: bool) -> set[str]:
    """A lazy input's source has surely been used if this run has come to it. Else it may have come from the cache."""
    found = [key for key in seen.outputs if key in seen.prompt.nodes]
    for key in found:
        lazy, branch = seen.prompt.kinds[key].lazy, _branch(seen.prompt, key)
        for name, (source, _) in seen.prompt.links[key].items():
            used = name not in lazy or (name == branch if branch else not sure or source in seen.started)
            if used and source not in found:
                found.append(source)
    return set(found)


def _branch(prompt: TypedPrompt, key: str) -> str | None:
    """The input that stock's switch node takes, if the prompt says."""
    choice = prompt.nodes[key].get("inputs", {}).get("switch") if prompt.name(key) == "ComfySwitchNode" else None
    if is_link(choice) and choice[0] in prompt.nodes and prompt.name(choice[0]) == "PrimitiveBoolean":
        choice = prompt.nodes[choice[0]].get("inputs", {}).get("value")
    return f"on_{str(choice).lower()}" if isinstance(choice, bool) else None


def _pictures(seen: Observations, order: Sequence[str]) -> dict[str, frozenset[str]]:
    """By node, the last picture-making nodes that it feeds."""
    prompt = seen.prompt
    found: dict[str, frozenset[str]] = dict.fromkeys(order, frozenset())
    shown = {link[0] for key in seen.outputs if prompt.name(key) == REPORT for link in prompt.links[key].values()}
    shown.update(seen.outputs)  # and what reaches an output other than as a latent
    for key in reversed(order):
        decodes = any(outcome.role == "decode" and outcome.size for outcome in seen.outcomes.get(key, ()))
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
