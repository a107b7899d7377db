"""The HIP runtime's module functions, as C callbacks with HIP's own signatures.

It knows a code object by its checksum, and reads a launch's raw arguments by the sizes in that object's own metadata.
"""

import ctypes
import hashlib
import json
import mmap
import struct
import tempfile
import traceback
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_uint, c_void_p
from pathlib import Path

import msgpack

from rocm_ninodes.kernels.ops import VARIANTS
from rocm_ninodes.kernels.shipped import FOLDER

STREAM, INVALID_VALUE = 0x7F12_3456_789A, 1
_WORDS = ctypes.create_string_buffer(b"an error of the stand-in")
_SIGNATURES = {
    "hipModuleLoadData": CFUNCTYPE(c_int, POINTER(c_void_p), c_void_p),
    "hipModuleGetFunction": CFUNCTYPE(c_int, POINTER(c_void_p), c_void_p, c_char_p),
    "hipModuleLaunchKernel": CFUNCTYPE(c_int, c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), c_void_p),
    "hipGetErrorString": CFUNCTYPE(c_void_p, c_int),
    "hipGetLastError": CFUNCTYPE(c_int),
}


def metadata(code):
    """Of the one kernel in a code object, from its ELF note."""
    at = code.index(b"AMDGPU\0\0")
    (size,) = struct.unpack_from("<I", code, at - 8)
    (kernel,) = msgpack.unpackb(code[at + 8 : at + 8 + size])["amdhsa.kernels"]
    return kernel


class StandIn:
    """`run(variant, grid, arguments)` gets the pointers as numbers. `errors` has a status for a function's name."""

    def __init__(self, run):
        self.run, self.errors, self.last_error, self.modules = run, {}, 0, [None]
        self.listed = {each["sha256"]: each for each in json.loads((FOLDER / "manifest.json").read_bytes())["kernels"]}
        self.callbacks = {name: kind(self._guarded(name)) for name, kind in _SIGNATURES.items()}
        self.file = tempfile.NamedTemporaryFile(prefix="libamdhip64.so.")  # noqa: SIM115
        self.file.truncate(1)
        self.mapping = mmap.mmap(self.file.fileno(), 1)  # as if torch had loaded it

    def opener(self, real=ctypes.CDLL):
        """In place of `ctypes.CDLL`. Its functions have no declared types, as those of a real library."""

        class Library(real):
            def __init__(library, name, *args, **options):
                ours = name is not None and Path(name).name == Path(self.file.name).name
                super().__init__(None if ours else name, *args, **options)
                for symbol, callback in self.callbacks.items() if ours else ():
                    setattr(library, symbol, library._FuncPtr(ctypes.cast(callback, c_void_p).value))

        return Library

    def _guarded(self, name):
        def call(*arguments):
            try:
                status = self.errors.get(name) or getattr(self, name)(*arguments) or 0
            except Exception:
                traceback.print_exc()
                status = INVALID_VALUE
            if name.startswith("hipModule"):
                self.last_error = status or self.last_error
            return status

        return call

    def hipGetErrorString(self, status):
        return ctypes.addressof(_WORDS)

    def hipGetLastError(self):
        status, self.last_error = self.last_error, 0
        return status

    def hipModuleLoadData(self, module, image):
        sections, size, count = struct.unpack_from("<Q10xHH", ctypes.string_at(image, 64), 40)
        code = ctypes.string_at(image, sections + size * count)
        self.modules.append((self.listed[hashlib.sha256(code).hexdigest()], metadata(code)))
        module[0] = len(self.modules) - 1 << 32

    def hipModuleGetFunction(self, function, module, name):
        assert self.modules[module >> 32][1][".name"] == name.decode()
        function[0] = module

    def hipModuleLaunchKernel(self, function, *sizes):
        (listed, kernel), (*sizes, shared, stream, places, extra) = self.modules[function >> 32], sizes
        variant, own = (
            VARIANTS[listed["name"]],
            [each for each in kernel[".args"] if "hidden" not in each[".value_kind"]],
        )
        assert (sizes[3:], shared) == ([kernel[".max_flat_workgroup_size"], 1, 1], listed["shared_bytes"])
        assert (stream, extra) == (STREAM, None)
        raw = [ctypes.string_at(places[at], each[".size"]) for at, each in enumerate(own)]
        assert raw[-2:] == [bytes(8)] * 2
        values = [
            struct.unpack("f", data)[0]
            if variant.argument_type(name) == "fp32"
            else int.from_bytes(data, "little", signed=True)
            for name, data in zip(variant.operation.parameters, raw[:-2], strict=True)
        ]
        self.run(variant, tuple(sizes[:3]), values)
