"""A checkpoint that lacks its text encoder or its VAE. Stock hands on None, and a later node fails on that."""

from ...rocm_ninodes.workflows.kinds import OTHER_PACK, TypedPrompt, UnreadableError
from ...rocm_ninodes.workflows.twins import PREFIX
from ..host.catalog import kind_of
from ..host.execution import running_node
from ..host.server import running_job

_PARTS = {1: ("text encoder", "CLIP", "Load CLIP"), 2: ("VAE", "VAE", "Load VAE")}
"""By output: what it is, its type, and the node that loads one."""
_lacking: dict[str | None, list[int]] = {}
"""By file name, the outputs that were None when it was last loaded."""


def note_outputs(name: str, outputs: tuple[object, ...]) -> None:
    """Remember what a file has given."""
    _lacking[name] = [index for index in _PARTS if outputs[index] is None or _is_empty_vae(outputs[index])]


def missing_in_use(name: str | None) -> str | None:
    """A sentence, if the running prompt cannot do without a part that the current loader's file is known to lack."""
    if not _lacking.get(name) or (node := running_node()) is None or (job := running_job(node.prompt_id)) is None:
        return None
    try:
        prompt = TypedPrompt(node.prompt, kind_of)
    except UnreadableError:
        return None
    needed = prompt.surely_needed(job.outputs)
    for index in _lacking[name]:
        part, kind, loader = _PARTS[index]
        if user := _first_user(prompt, needed, [node.key, index], kind):
            return (
                f'{name} has no {part}, which "{prompt.title(user)}" needs. Load the {part} with a {loader} node, and '
                "connect that instead. A file that holds only the model belongs in Load Diffusion Model."
            )
    return None


def _is_empty_vae(part: object) -> bool:
    return getattr(part, "first_stage_model", part) is None


def _first_user(prompt: TypedPrompt, needed: set[str], link: list[object], kind: str) -> str | None:
    """A node that is sure to fail. Many take None and never use it, and LoRA loaders hand it on."""
    for key in sorted(needed):
        node = prompt.kinds[key]
        if node.pack == OTHER_PACK or link not in prompt.links[key].values():
            continue
        if kind in node.outputs:
            if user := _first_user(prompt, needed - {key}, [key, node.outputs.index(kind)], kind):
                return user
        elif (
            prompt.gives(key, "CONDITIONING")
            if kind == "CLIP"
            else prompt.name(key).removeprefix(PREFIX).startswith("VAE")
        ):
            return key
    return None
