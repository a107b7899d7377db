"""The services of ComfyUI that differ between its versions, or that several nodes use."""

import sys
import uuid
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import comfy.memory_management
import comfy.model_management as management
import comfy.utils
import torch

_PROGRESS_STEPS = 200


def progress_reporter() -> Callable[[float], None]:
    """A function that shows the share of work done, and raises when the user has cancelled."""
    bar = comfy.utils.ProgressBar(_PROGRESS_STEPS)

    def report(share: float) -> None:
        management.throw_exception_if_processing_interrupted()  # the bar is throttled, and would check too seldom
        if (step := round(share * _PROGRESS_STEPS)) != bar.current:
            bar.update_absolute(step)

    return report


def prompt_server() -> Any:
    """None if ComfyUI is used as a library."""
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


def running_job(prompt_id: str) -> Sequence[Any] | None:
    """The item of ComfyUI's queue for a prompt, while it runs."""
    if (server := prompt_server()) is None:
        return None
    running, _ = server.prompt_queue.get_current_queue_volatile()
    return next((job for job in running if job[1] == prompt_id), None)


def notify(notice: dict[str, Any]) -> None:
    """Send web/notices.js a message, in the browser that queued the running workflow, if one did."""
    server = prompt_server()
    if server is not None and server.client_id is not None:
        server.send_sync("rocm-ninodes.notice", notice, server.client_id)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed, on a device or on the CPU."""
    if isinstance(error, torch.cuda.OutOfMemoryError | MemoryError):
        return True
    text = str(error).lower() if isinstance(error, RuntimeError) else ""
    return "out of memory" in text or "defaultcpuallocator" in text


def end_attempt() -> None:
    """Before a redo, what ComfyUI does after each node. Under DynamicVRAM a failed attempt leaves graphs and pins."""
    if not comfy.memory_management.aimdo_enabled:
        return
    if prefetch := sys.modules.get("comfy.model_prefetch"):  # the oldest hosts have none
        prefetch.cleanup_prefetch_queues()
    management.reset_cast_buffers()
    sys.modules["comfy_aimdo.model_vbar"].vbars_reset_watermark_limits()


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Make a CUDA or ROCm device the current one."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def compute_dtype(model: Any) -> torch.dtype:
    """The dtype that this patcher's denoiser computes in, whichever clone of it is loaded now."""
    dtype: torch.dtype = model.get_model_object("manual_cast_dtype") or model.model.get_dtype()
    return dtype


def cast_clone(patcher: Any, dtype: torch.dtype | None) -> Any:
    """A clone of a model patcher whose layers cast their weights as they run, so the stored weights stay as they are.

    Its id follows from the original's, because ComfyUI reloads the weights whenever that id changes.
    """
    clone = patcher.clone()
    clone.force_cast_weights = True
    clone.patches_uuid = uuid.uuid5(patcher.patches_uuid, str(dtype))
    return clone
