"""Stands in for the native library of DynamicVRAM, so that ComfyUI's real patcher runs on the simulated gfx1151.

Evicted pages read as NaN. Where memory is counted, pages make way for tensors and for other models' pages.
Streams are not modelled. Linux only.
"""

import ctypes
import itertools
import mmap
import os
import types

import simulated_gpu
import torch
from torch.utils._python_dispatch import _disable_current_modes

_NO_RESERVE, _NO_ROOM = 0x4000, 1
regions, _serials = {}, itertools.count(1)


def resident():
    return sum(_loaded(None, address) for address in regions)


def locked():
    return sum(each.locks for each in regions.values())


def _map(size, file=-1):
    memory = mmap.mmap(file, max(int(size), 1), mmap.MAP_PRIVATE | (mmap.MAP_ANONYMOUS | _NO_RESERVE) * (file < 0))
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    regions[address] = types.SimpleNamespace(memory=memory, file=file, pages={}, locks=0)
    return address


def _read(file, offset, size, address):
    return os.preadv(file, [(ctypes.c_char * size).from_address(address)], offset) == size


def _fault(context, region, offset, size, signature):
    if offset not in regions[region].pages:
        _page_out(size - simulated_gpu._device_memory()[0], but=region)
        if size > simulated_gpu._device_memory()[0]:
            return _NO_ROOM
        regions[region].pages[offset] = size, next(_serials)
        simulated_gpu.state.paged += size
    signature[0] = regions[region].pages[offset][1]
    regions[region].locks += 1
    return 0


def _unlock(context, region, offset, size):
    regions[region].locks -= 1


def _loaded(context, region):
    return sum(size for size, _ in regions[region].pages.values())


def _evict(context, region, wanted):
    freed, pages = 0, regions[region].pages
    while pages and freed < wanted:
        size, _ = pages.pop(offset := max(pages))
        if not simulated_gpu.state.shapes_only:
            ctypes.memset(region + offset, 255, size)
        freed += size
    simulated_gpu.state.paged -= freed
    return freed


def _page_out(wanted, but=None):
    for region in regions.keys() - {but}:
        wanted -= _evict(None, region, wanted)


def _free(context, region):
    simulated_gpu.state.paged -= _loaded(context, region)
    regions[region].pages.clear()


def _extend(buffer, size, reallocate, register, growth):
    growth._obj.value = size
    return buffer


def _read_slice(buffer, device, file, start, size, offset, stream, target):
    done = _read(file, start, size, buffer + offset)
    if target:
        ctypes.memmove(target, buffer + offset, size)
    return done


_FUNCTIONS = {
    "get_devctx": lambda device: 1,
    "vbar_allocate": lambda context, size, device: _map(size),
    "vbar_get": lambda context, region: region,
    "vbar_fault": _fault,
    "vbar_unpin": _unlock,
    "vbar_loaded_size": _loaded,
    "vbar_free_memory": _evict,
    "vbars_analyze": lambda *arguments: resident(),
    "vbar_free": _free,
    "hostbuf_allocate": lambda warm, most, cold: _map(most),
    "hostbuf_get_raw_address": lambda buffer: buffer,
    "hostbuf_extend": _extend,
    "hostbuf_read_file_slice": _read_slice,
    "hostbuf_file_reader_read": lambda device, file, start, size, stream, to, cold: _read(file, start, size, to),
    "model_mmap_allocate": lambda path: _map(os.path.getsize(path), os.open(path, os.O_RDONLY)),
    "model_mmap_get": lambda address: address,
    "model_mmap_get_file_handle": lambda address: regions[address].file,
}


class _Library:
    def __getattr__(self, name):
        return vars(self).setdefault(name, _FUNCTIONS.get(name) or (lambda *arguments: True))


def _tensor(address, size, device):
    with _disable_current_modes():
        return simulated_gpu._wrap(torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8))


def install():
    """Before ComfyUI is imported. It changes nothing until `aimdo_enabled` is set."""
    import comfy_aimdo.control

    comfy_aimdo.control.lib, comfy_aimdo.control.devctxs = _Library(), [1]
    import comfy_aimdo.torch

    simulated_gpu.state.page_out = _page_out
    comfy_aimdo.torch.get_tensor_from_raw_ptr = _tensor
    torch.cuda.cudart = lambda: types.SimpleNamespace(cudaHostRegister=lambda *a: 0, cudaHostUnregister=lambda *a: 0)
