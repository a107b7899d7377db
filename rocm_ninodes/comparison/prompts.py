"""Adding the instruments to a prompt, and finding the two sides of a user's workflow."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import NinodesError
from ..records.outcome import OURS, STOCK
from ..workflows.building import node, sources_of
from ..workflows.convert import convert
from ..workflows.kinds import OUR_PACK, STOCK_PACK, Catalog, Prompt, TypedPrompt, UnreadableError
from ..workflows.twins import BLENDING, PASS_THROUGH, SWITCHED

STOPWATCH, KEEP, LOOK = "RocmCompareStopwatch", "RocmCompareKeep", "RocmCompareLook"
SIDES = (STOCK, OURS)
_OWN_ID = "rocm-compare"
_MEDIA = ("IMAGE", "VIDEO", "LATENT")
_NETWORKS = ("VAE", "UPSCALE_MODEL", "LATENT_UPSCALE_MODEL")
_FRESH = "rocm_compare_run"
"""An input that no node declares. ComfyUI passes it to none, but it keeps the node from being served from the cache."""


def instrumented(
    prompt: Prompt, stopwatch: Any, stages: Mapping[str, Iterable[str]], kept: Sequence[list[Any]], **tag: object
) -> dict[str, Any]:
    """A copy that starts with `stopwatch`, and hands the `kept` links to the "comparison" and "run" in `tag`.

    `stages` has the nodes that run again although ComfyUI has their result, each with its inputs that take a model.
    """
    nodes = {key: {**entry, "inputs": dict(entry.get("inputs", {}))} for key, entry in prompt.items()}
    nodes[_OWN_ID] = stopwatch
    for index, link in enumerate(kept):
        nodes[f"{_OWN_ID}-result-{index}"] = node(KEEP, value=link, index=index, **tag)
    for key, models in stages.items():
        inputs = nodes[key]["inputs"]
        inputs[_FRESH] = "{comparison} {run}".format(**tag)
        for name in models:
            nodes[look := f"{_OWN_ID}-{key}-{name}"] = node(LOOK, value=inputs[name], stage=key, **tag)
            inputs[name] = [look, 0]
    return nodes


@dataclass(frozen=True)
class Pairing:
    """A user's workflow as each side runs it, with the ids that the user's has."""

    sides: dict[str, TypedPrompt]
    pictures: list[list[Any]]
    """The links whose pictures are compared."""

    @property
    def blends(self) -> bool:
        """Whether stock's side has a node that blends tiles."""
        return any(self.sides[STOCK].name(key) in BLENDING for key in self.sides[STOCK].nodes)

    def prompt(self, side: str, comparison: str, run: int) -> dict[str, Any]:
        """The prompt of one run. It saves nothing, and runs every stage again."""
        typed = self.sides[side]
        stages = {key: typed.takes(key, "VAE", "MODEL", "GUIDER") for key in stage_nodes(typed)}
        stopwatch = node(STOPWATCH, comparison=comparison, run=run, side=side)
        return instrumented(typed.nodes, stopwatch, stages, self.pictures, comparison=comparison, run=run)


def tag_of(prompt: Prompt) -> Mapping[str, Any]:
    """The inputs of a prompt's stopwatch, such as its "comparison" and its "side". Empty if it has none."""
    stopwatch = prompt.get(_OWN_ID)
    return tag if isinstance(stopwatch, dict) and isinstance(tag := stopwatch.get("inputs"), dict) else {}


def pairing_of(prompt: Prompt, catalog: Catalog) -> Pairing:
    """Stock's side has none of our nodes. Ours has those that the user has placed, and runs with the switch on."""
    try:
        prompt = _around_savers(TypedPrompt(prompt, catalog))
        stock = TypedPrompt(convert(dict(prompt), to_stock=True).workflow, catalog)
    except UnreadableError as reason:
        raise NinodesError(f"This workflow cannot be compared, because {reason}.") from None
    if not (pictures := _pictures(stock)):
        raise NinodesError(
            "This workflow has no picture to compare. It needs a sampler, a VAE or an upscale model whose pictures "
            "are saved or shown."
        )
    sides = {}
    for side, nodes in ((STOCK, stock.nodes), (OURS, prompt)):
        needed = sources_of(nodes, [link[0] for link in pictures])
        sides[side] = TypedPrompt({key: nodes[key] for key in needed}, catalog)
    if savers := [key for key in sides[STOCK].nodes if _saves(stock, key)]:
        raise NinodesError(f'"{stock.title(savers[0])}" may save files on each run of a comparison. Bypass it first.')
    if paid := [key for key, kind in sides[STOCK].kinds.items() if kind.paid]:
        raise NinodesError(
            f'"{stock.title(paid[0])}" calls a paid service, which a comparison would do again and again.'
        )
    if all(kind.pack != OUR_PACK and sides[OURS].name(key) not in SWITCHED for key, kind in sides[OURS].kinds.items()):
        raise NinodesError(
            "Nothing would run differently, because this workflow has no stock loader, sampler or VAE node."
        )
    return Pairing(sides, pictures)


def stage_nodes(typed: TypedPrompt) -> Iterator[str]:
    """The nodes that sample, decode, encode or upscale."""
    for key in typed.nodes:
        if typed.name(key) not in PASS_THROUGH and (typed.samples(key) or typed.takes(key, *_NETWORKS)):
            yield key


def _saves(typed: TypedPrompt, key: str) -> bool:
    """Whether it is an output node that hands on the pictures, clips or latents of others."""
    hands_on = typed.kinds[key].is_output and bool(typed.takes(key, *_MEDIA)) and typed.gives(key, *_MEDIA)
    return hands_on and key not in stage_nodes(typed)


def _around_savers(typed: TypedPrompt) -> Prompt:
    """Stock's save nodes hand on what they save. With those links moved to its source, nothing needs such a node."""

    def source(link: list[Any]) -> list[Any]:
        for _ in typed.nodes:  # a loop of savers is for ComfyUI to refuse
            kind = typed.carries(link)
            handed = list(typed.takes(link[0], kind).values()) if kind in _MEDIA else []
            if not (len(handed) == 1 and typed.kinds[link[0]].pack == STOCK_PACK and _saves(typed, link[0])):
                break
            link = handed[0]
        return link

    moved = {key: {name: source(link) for name, link in links.items()} for key, links in typed.links.items()}
    return {key: {**node, "inputs": {**node.get("inputs", {}), **moved[key]}} for key, node in typed.nodes.items()}


def _pictures(typed: TypedPrompt) -> list[list[Any]]:
    """The last pictures on the way to each output. A video is made of them by a node in between."""
    stages = set(stage_nodes(typed))
    found = []
    waiting = [key for key, kind in typed.kinds.items() if kind.is_output]
    seen = set(waiting)
    for key in waiting:
        for link in typed.takes(key, "IMAGE").values():
            if link not in found and stages.intersection(sources_of(typed.nodes, [link[0]])):
                found.append(link)
        for source, _ in typed.takes(key, "VIDEO").values():
            if source not in seen:
                seen.add(source)
                waiting.append(source)
    return found
