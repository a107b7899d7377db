"""Loading and launching a code object through the HIP runtime that torch has loaded. It needs no Triton."""

import ctypes
import struct
import threading
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch

from ..errors import NinodesError
from .operation import Grid, Launch, Variant

WAVE = 32
SCRATCH_POINTERS = 2
"""Triton gives every kernel these after its own arguments. Ours use neither."""
_CODES = {"i32": "i", "i64": "q", "fp32": "f"}
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "hipModuleLoadData": (c_int, POINTER(c_void_p), c_char_p),
    "hipModuleGetFunction": (c_int, POINTER(c_void_p), c_void_p, c_char_p),
    "hipModuleLaunchKernel": (c_int, c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), c_void_p),
    "hipGetErrorString": (c_char_p, c_int),
    "hipGetLastError": (c_int,),
}
"""The result, then the arguments."""


@cache
def runtime() -> ctypes.CDLL:
    """Raises NinodesError. Loading it by name could bring in a second runtime, which knows none of torch's memory."""
    try:
        mapped = [
            Path(mapping.path) for mapping in psutil.Process().memory_maps() if "amdhip64" in Path(mapping.path).name
        ]
        if not mapped:
            raise NinodesError("torch has loaded no HIP runtime")
        packages = Path(torch.__file__).resolve().parents[1]
        library = ctypes.CDLL(str(max(mapped, key=lambda path: packages in path.parents)))
        for name, (result, *arguments) in SIGNATURES.items():
            getattr(library, name).restype, getattr(library, name).argtypes = result, arguments
    except (OSError, AttributeError, psutil.Error) as error:
        raise NinodesError(f"torch's HIP runtime cannot be opened ({error})") from error
    return library


def layout(variant: Variant) -> list[tuple[str, int]]:
    """For each argument of its code object: a `struct` code, and its offset."""
    kinds = [*map(variant.argument_type, variant.operation.parameters), *["*"] * SCRATCH_POINTERS]
    codes = "".join("Q" if kind.startswith("*") else _CODES[kind] for kind in kinds)
    return [(code, struct.calcsize(f"{codes[:at]}0{code}")) for at, code in enumerate(codes)]


def launcher(variant: Variant, code: bytes, shared_bytes: int, device: torch.device) -> Launch:
    """Load a code object onto a device. Any error of HIP's, now or at a launch, is a NinodesError."""
    hip, index, module, function = runtime(), device.index or 0, c_void_p(), c_void_p()
    with torch.cuda.device(index):
        _check(hip.hipModuleLoadData(byref(module), code))
        _check(hip.hipModuleGetFunction(byref(function), module, variant.operation.name.encode()))

    codes, offsets = zip(*layout(variant), strict=True)
    packer = struct.Struct("".join(codes))
    pointers = [at for at, code in enumerate(codes[:-SCRATCH_POINTERS]) if code == "Q"]
    values, lock = ctypes.create_string_buffer(packer.size), threading.Lock()
    places = (c_void_p * len(codes))(*(ctypes.addressof(values) + offset for offset in offsets))
    block, scratch = (WAVE * variant.setting.warps, 1, 1), (0,) * SCRATCH_POINTERS

    def launch(grid: Grid, *arguments: Any) -> None:
        if not all(grid):
            return
        raw = list(arguments)
        for at in pointers:
            raw[at] = raw[at].data_ptr()
        # What `torch.cuda.device` and `current_stream` do, which take a dozen Python calls to get there.
        before = torch.cuda._exchange_device(index)
        try:
            with lock:  # HIP has copied the values by the time that it returns
                packer.pack_into(values, 0, *raw, *scratch)
                stream = torch._C._cuda_getCurrentRawStream(index)
                status = hip.hipModuleLaunchKernel(function, *grid, *block, shared_bytes, stream, places, None)
        finally:
            torch.cuda._maybe_exchange_device(before)
        if status:
            _check(status)

    launch.code = code  # type: ignore[attr-defined]  # HIP may go on reading it
    return launch


def _check(status: int) -> None:
    if status:
        runtime().hipGetLastError()  # clears it, or torch would take it for the error of its own next launch
        words = runtime().hipGetErrorString(status) or b"unknown"
        raise NinodesError(f"HIP error {status}: {words.decode(errors='replace')}")
