"""The prompt that ComfyUI runs now: its graph, its current node, its progress and its cache's fingerprints."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import comfy.model_management as management
import comfy.utils
import nodes as stock

from ...rocm_ninodes.log import logger
from ...rocm_ninodes.workflows.kinds import OUR_PACK, STOCK_PACK
from .checks import inside
from .foreign import pack_of
from .needs import PROMPTS
from .server import running_editor

FINGERPRINT = "is_changed"
"""The key under which ComfyUI notes a node's fingerprint in the prompt, and takes one that it finds there."""
_PROGRESS_STEPS = 200


class RunningNode(NamedTuple):
    """The node whose code is running."""

    prompt_id: str
    prompt: dict[str, Any]
    """As it was queued."""
    key: str
    """The id of the workflow's node. One that another has expanded into counts as that other."""
    entry: dict[str, Any]
    """Its own entry, also if it comes from an expansion."""


class Execution:
    """One execution of a prompt. ComfyUI makes a new registry for each."""

    def __init__(self, registry: Any) -> None:
        self._registry = registry
        self.prompt_id: str = registry.prompt_id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Execution) and other._registry is self._registry

    @property
    def prompt(self) -> dict[str, Any]:
        """As it was queued."""
        prompt: dict[str, Any] = self._registry.dynprompt.get_original_prompt()
        return prompt

    def nodes_reached(self) -> Collection[str]:
        """Those that ComfyUI has come to, also where it had kept the result. It grows as the execution goes on."""
        reached: Collection[str] = self._registry.nodes
        return reached

    def nodes_running(self) -> list[str]:
        """Those that have started and not ended. Several may wait at once, as API nodes do."""
        running = inside("comfy_execution.progress").NodeState.Running
        return [key for key, node in self._registry.nodes.items() if node["state"] == running]

    def listen(self, name: str, on_start: Callable[[str], None], on_finish: Callable[[str], None]) -> None:
        """Call these with the id of the workflow's node as each starts and ends. They cannot fail the node."""

        def hear(listener: Callable[[str], None], node_id: str, *others: object) -> None:
            try:
                listener(self._registry.dynprompt.get_real_node_id(node_id))
            except Exception:
                logger.exception("ROCm Ninodes could not follow a node.")

        progress = inside("comfy_execution.progress")
        handler = progress.ProgressHandler(name)
        handler.start_handler = partial(hear, on_start)
        handler.finish_handler = partial(hear, on_finish)
        progress.add_progress_handler(handler)


def latest_execution() -> Execution | None:
    """The one in progress, or else the last."""
    return None if PROMPTS.lack else Execution(inside("comfy_execution.progress").get_progress_state())


def is_within_a_node() -> bool:
    """Whether a node's code is running, and not the executor's own."""
    return inside("comfy_execution.utils").get_executing_context() is not None


def running_node() -> RunningNode | None:
    """None if ComfyUI is used as a library."""
    context = None if PROMPTS.lack else inside("comfy_execution.utils").get_executing_context()
    if context is None:
        return None
    graph = inside("comfy_execution.progress").get_progress_state().dynprompt
    if not graph.has_node(context.node_id):
        return None
    key = graph.get_real_node_id(context.node_id)
    return RunningNode(context.prompt_id, graph.get_original_prompt(), key, graph.get_node(context.node_id))


def progress_reporter() -> Callable[[float], None]:
    """A function that shows the share of work done, and raises when the user has cancelled."""
    bar = comfy.utils.ProgressBar(_PROGRESS_STEPS)
    is_shown = _may_show_progress()

    def report(share: float) -> None:
        management.throw_exception_if_processing_interrupted()  # the bar is throttled, and would check too seldom
        if is_shown and (step := round(share * _PROGRESS_STEPS)) != bar.current:
            bar.update_absolute(step)

    return report


def _may_show_progress() -> bool:
    """API clients count the messages of stock's nodes, and other packs' nodes have bars of their own."""
    if (node := running_node()) is None:
        return True
    pack = pack_of(stock.NODE_CLASS_MAPPINGS[node.entry["class_type"]])
    return pack == OUR_PACK or (pack == STOCK_PACK and running_editor() is not None)
