"""Exact peak memory and operation counts. They reset process-wide counters, so only a benchmark's process uses them."""

import ctypes
import gc
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from ..device.meter import Reading, measure
from ..operations.attention.rewrites import as_stock_lays_out


@contextmanager
def measure_exactly(device: torch.device) -> Iterator[Reading]:
    """As `measure`, but the peak is the process's own high-water mark on Linux, plus torch's on a GPU."""
    gc.collect()
    resident, on_device = _reset_resident_peak(), 0
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        on_device = torch.cuda.memory_allocated(device)
    with measure(torch.device("cpu")) as on_host, measure(device) as reading:
        yield reading
    reading.peak_bytes = on_host.peak_bytes if resident is None else max(0, _status("VmHWM") - resident)
    if device.type == "cuda":
        reading.peak_bytes += torch.cuda.max_memory_allocated(device) - on_device


def flop_counter() -> FlopCounterMode:
    """Torch's counter, taught the CPU's attention and the other products that it leaves out."""
    aten, onednn = torch.ops.aten, torch.ops.mkldnn
    formulas: dict[Any, Callable[..., int]] = {
        aten._scaled_dot_product_flash_attention_for_cpu: lambda q, k, v, *_, **__: (
            2 * math.prod(q[:-1]) * k[-2] * (q[-1] + v[-1])
        ),
        aten.baddbmm_: lambda out, a, b, *_, **__: 2 * math.prod(a) * b[-1],
    }
    if torch.backends.mkldnn.is_available():
        formulas[onednn._linear_pointwise] = lambda x, weight, *_, **__: 2 * math.prod(x) * weight[0]
        formulas[onednn._convolution_pointwise] = lambda x, weight, *_, out_shape, **__: (
            2 * math.prod(out_shape) * math.prod(weight[1:])
        )
    return FlopCounterMode(display=False, custom_mapping=formulas)


@contextmanager
def unfolding() -> Iterator[None]:
    """Make the CPU convolve as gfx1151 does once ComfyUI has turned MIOpen off: by unfolding the whole input."""
    library = torch.backends.mkldnn
    enabled, library.enabled = library.enabled, False  # type: ignore[assignment]
    try:
        with torch.backends.nnpack.flags(enabled=False):
            yield
    finally:
        library.enabled = enabled


class TodaysAttention(TorchFunctionMode):
    """Within this block, an older ComfyUI lays keys and values out as today's does on gfx1151."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._C._nn.scaled_dot_product_attention and len(args) >= 3 and args[1].ndim == 4:
            args = (args[0], *as_stock_lays_out(*args[1:3]), *args[3:])
        return func(*args, **kwargs or {})


def _reset_resident_peak() -> int | None:
    """The resident bytes after returning free memory to the system, or None where the peak cannot be reset."""
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5", encoding="ascii")
        return _status("VmRSS")
    return None


def _status(field: str) -> int:
    lines = Path("/proc/self/status").read_text(encoding="utf-8").splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))
