"""Giving a stock prompt our nodes as it is queued. Every node keeps its id, so the editor shows it as its own."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from .building import node
from .kinds import OTHER_PACK, OUR_PACK, STOCK_PACK, Catalog, Prompt, TypedPrompt, UnreadableError
from .twins import PREFIX, WIDGETS

PRECISIONS = ("auto", "fp32", "mixed")
"""Those that `selftest` may advise for the VAE."""
ADDED = ":rocm-"
"""In the id of a node that we add, after the id of the node that it feeds. The editor reads such an id as a path into
that node, and shows progress and errors there."""
_CHECKPOINT = "CheckpointLoaderSimple"
_SAVE_A_VAE = ("CheckpointSave", "ImageOnlyCheckpointSave", "VAESave")


@dataclass
class Switched:
    """A prompt, and what was done to it."""

    prompt: Prompt
    changed: list[str] = field(default_factory=list)
    """The nodes that were swapped for a twin, or given a Tune node."""
    note: str = ""
    """Why nothing, or less than usual, was changed."""


def switch(prompt: Prompt, catalog: Catalog, precision: str = "auto") -> Switched:
    """The argument is unchanged, and so is every node of ours in it."""
    try:
        typed = TypedPrompt(prompt, catalog)
    except UnreadableError as reason:
        return Switched(prompt, note=f"The switch left this workflow untouched, because {reason}.")
    if saver := next((key for key in prompt if typed.name(key) in _SAVE_A_VAE), None):
        why = f'"{typed.title(saver)}" saves a VAE, and that file must stay as stock writes it'
        return Switched(prompt, note=f"The switch left this workflow untouched, because {why}.")

    readers = [key for key, kind in typed.kinds.items() if kind.pack == OTHER_PACK and kind.reads_prompt]
    twins, note = ([], "") if readers else _swappable(typed)
    nodes = {key: {**each, "inputs": dict(each.get("inputs", {}))} for key, each in prompt.items()}
    changed = dict.fromkeys(twins)
    for key in twins:
        _swap(typed, key, nodes[key], precision)
    for key, name, tune in _tunes(typed, set(twins), precision):
        if (added := f"{key}{ADDED}{name}") not in nodes:
            nodes[added], nodes[key]["inputs"][name], changed[key] = tune, [added, 0], None
    if readers and any(typed.name(key) in WIDGETS for key in prompt):
        note = _kept_for(typed.title(readers[0]), {each["class_type"] for key, each in nodes.items() if ADDED in key})
    if not changed and not note and all(kind.pack != OUR_PACK for kind in typed.kinds.values()):
        note = "The switch left this workflow untouched, because it has no stock loader, sampler or VAE node."
    return Switched(nodes if changed else prompt, list(changed), note)


def _swappable(typed: TypedPrompt) -> tuple[list[str], str]:
    """The nodes that get a twin, and why any other that has one does not."""
    twins = [key for key in typed.nodes if typed.name(key) in WIDGETS]
    kept = {key: objection for key in twins if (objection := typed.kinds[key].twin_objection)}
    notes = [f'The switch kept stock\'s "{typed.title(key)}", because {why}.' for key, why in kept.items()]
    return [key for key in twins if key not in kept], " ".join(dict.fromkeys(notes))


def _kept_for(reader: str, added: set[str]) -> str:
    """The note for a prompt that another pack's node may read. `added` are the types of the Tune nodes."""
    tuned = [what for kind, what in (("TuneModel", "sampling"), ("TuneVAE", "the VAE")) if PREFIX + kind in added]
    gain = f"It still tunes {' and '.join(tuned)}. " if tuned else ""
    return (
        f'The switch kept stock\'s nodes, because "{reader}" may look them up by name. {gain}'
        "If you swap a loader yourself, that node may miss the file's name."
    )


def _swap(typed: TypedPrompt, key: str, twin: dict[str, Any], precision: str) -> None:
    stock = typed.name(key)
    twin["class_type"] = PREFIX + stock
    for name in WIDGETS[stock][1]:  # stock ignores an input that it does not know, and the twin would obey it
        twin["inputs"].pop(name, None)
    if precision == "auto":
        return
    if stock == _CHECKPOINT:
        # fp32 would apply to the denoiser too. `mixed` keeps only the VAE in fp32, and `_tunes` adds the rest.
        twin["inputs"]["precision"] = "mixed"
    elif stock.startswith("VAE") and not _is_tuned(typed, typed.links[key].get("vae")):
        twin["inputs"]["precision"] = precision


def _is_tuned(typed: TypedPrompt, link: list[Any] | None) -> bool:
    """Whether a VAE comes from a node of ours that the user has placed, and so has the user's own settings."""
    return link is not None and typed.kinds[link[0]].pack == OUR_PACK


def _tunes(typed: TypedPrompt, twins: set[str], precision: str) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each input that needs a Tune node before it, and that node."""
    guiders = {
        link[0]
        for key in typed.nodes
        if key not in twins and typed.name(key) in WIDGETS
        for link in typed.takes(key, "GUIDER").values()
    }
    for key, kind in typed.kinds.items():
        stays_stock = kind.pack == STOCK_PACK and key not in twins
        if stays_stock and (typed.name(key) in WIDGETS or key in guiders):
            for name, link in typed.takes(key, "MODEL").items():
                if typed.name(link[0]) != f"{PREFIX}TuneModel":
                    yield key, name, node(f"{PREFIX}TuneModel", model=list(link))
        for name, link in typed.takes(key, "VAE").items():
            if link[0] in twins:
                needed = precision == "fp32" and typed.name(link[0]) == _CHECKPOINT and key not in twins
            else:
                uses = typed.name(key) in WIDGETS or typed.name(link[0]) in WIDGETS
                needed = stays_stock and uses and not _is_tuned(typed, link)
            if needed:
                yield key, name, node(f"{PREFIX}TuneVAE", vae=list(link), precision=precision)
