"""What a record of ComfyUI's log says about a LoRA, by the code that has logged it."""

import inspect
import logging
from pathlib import Path

from .checks import inside


def is_failed_merge(record: logging.LogRecord) -> bool:
    """ComfyUI's functions that merge a patch into a weight log only when they cannot."""
    path = Path(record.pathname)
    lora_file = _lora_file()
    is_comfyuis = path == lora_file or path.parent == lora_file.with_name("weight_adapter")
    return is_comfyuis and record.funcName == "calculate_weight"


def matches_nothing(record: logging.LogRecord) -> bool:
    """`load_lora` logs each key that it has no use for, and a few are harmless. So it is asked again, in silence."""
    if record.funcName != "load_lora" or Path(record.pathname) != _lora_file():
        return False
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != record.funcName:
        frame = frame.f_back
    if frame is None:
        return False
    call = inspect.getargvalues(frame)
    weights, layers = (call.locals[name] for name in call.args[:2])
    if not record.getMessage().endswith(next(filter(_is_weight, weights), "")):
        return False  # it is asked at the first key alone
    return not any(map(_is_weight, inside("comfy.lora").load_lora(weights, layers, log_missing=False)))


def _is_weight(key: object) -> bool:
    """Newer hosts also pass on a LoRA's settings, which change no layer."""
    return not str(key).endswith(".config")


def _lora_file() -> Path:
    return Path(inside("comfy.lora").__file__)
