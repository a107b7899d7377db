"""The services of ComfyUI that differ between its versions, or that several nodes use."""

import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import comfy.memory_management
import comfy.model_management as management
import comfy.utils
import nodes as stock
import torch
from comfy_execution.progress import get_progress_state
from comfy_execution.utils import get_executing_context

from ..rocm_ninodes.workflows.kinds import OUR_PACK, STOCK_PACK
from .foreign import pack_of

_PROGRESS_STEPS = 200
EDITORS: deque[str] = deque(maxlen=256)
"""The clients in which our scripts run."""


def progress_reporter() -> Callable[[float], None]:
    """A function that shows the share of work done, and raises when the user has cancelled."""
    bar, shown = comfy.utils.ProgressBar(_PROGRESS_STEPS), _may_show_progress()

    def report(share: float) -> None:
        management.throw_exception_if_processing_interrupted()  # the bar is throttled, and would check too seldom
        if shown and (step := round(share * _PROGRESS_STEPS)) != bar.current:
            bar.update_absolute(step)

    return report


def _may_show_progress() -> bool:
    """API clients count the messages of stock's nodes, and other packs' nodes have bars of their own."""
    context, graph = get_executing_context(), get_progress_state().dynprompt
    if context is None or not graph.has_node(context.node_id):
        return True
    pack = pack_of(stock.NODE_CLASS_MAPPINGS[graph.get_node(context.node_id)["class_type"]])
    return pack == OUR_PACK or (pack == STOCK_PACK and _editor() is not None)


def prompt_server() -> Any:
    """None if ComfyUI is used as a library."""
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


def running_job(prompt_id: str) -> Sequence[Any] | None:
    """The item of ComfyUI's queue for a prompt, while it runs."""
    running = list(server.prompt_queue.currently_running.values()) if (server := prompt_server()) else []
    return next((job for job in running if job[1] == prompt_id), None)


def waiting_jobs() -> list[Sequence[Any]]:
    """The items of ComfyUI's queue that run, or have yet to."""
    server = prompt_server()
    running, queued = server.prompt_queue.get_current_queue_volatile() if server else ((), ())
    return [*running, *queued]


def notify(notice: dict[str, Any]) -> None:
    """Send web/notices.js a message, in the editor that queued the running workflow, if one did."""
    if (editor := _editor()) is not None:
        prompt_server().send_sync("rocm-ninodes.notice", notice, editor)


def _editor() -> str | None:
    client = getattr(prompt_server(), "client_id", None)
    return client if client in EDITORS else None


def end_attempt() -> None:
    """Before a redo, what ComfyUI does after each node. Under DynamicVRAM a failed attempt leaves graphs and pins."""
    if comfy.memory_management.aimdo_enabled:
        if prefetch := sys.modules.get("comfy.model_prefetch"):  # the oldest hosts have none
            prefetch.cleanup_prefetch_queues()
        management.reset_cast_buffers()
        sys.modules["comfy_aimdo.model_vbar"].vbars_reset_watermark_limits()
    management.soft_empty_cache()


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Make a CUDA or ROCm device the current one."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def compute_dtype(model: Any) -> torch.dtype:
    """The dtype that this patcher's denoiser computes in, whichever clone of it is loaded now."""
    dtype: torch.dtype = model.get_model_object("manual_cast_dtype") or model.model.get_dtype()
    return dtype
