"""What the linear kernel's compiled loop issues, and what its launch order reads from memory. Nothing is timed."""

import sys
from collections import OrderedDict
from itertools import product
from types import SimpleNamespace

import torch
from places import ROOT

sys.path.append(str(ROOT))
from rocm_ninodes.device.rates import Rates
from rocm_ninodes.hardware import CACHE_BYTES
from rocm_ninodes.kernels.assembly import matrix_loops
from rocm_ninodes.kernels.launch import Kernels
from rocm_ninodes.kernels.ops.linear import OPERATION, THIN
from rocm_ninodes.operations.linear.forms import FUSED_ORDERS
from rocm_ninodes.operations.linear.fused import FusedLinear, Operands
from rocm_ninodes.text import table

WMMA_CYCLES, RESIDENT, SLAB = 32, 60, 128
"""Three workgroups fit each of the chip's 20 pairs of compute units. The model steps through SLAB inputs at a time."""
LARGE = [variant for variant in OPERATION.variants if variant.setting.blocks != THIN]
ORDERS = {name: order for name, order in FUSED_ORDERS.items() if order.tile != THIN}
SHAPES = {
    "Flux": [(4096, 3072, 9216), (4096, 3072, 3072), (4096, 12288, 3072), (4352, 3072, 21504), (4352, 15360, 3072)],
    "Z-Image": [(4224, 3840, 11520), (4224, 10240, 3840)],
    "WAN 14B": [(33600, 5120, 5120), (33600, 5120, 13824), (33600, 13824, 5120)],
    "LTX-2.3": [(14080, 4096, 4096), (14080, 4096, 16384), (14080, 16384, 4096)],
    "MiniMax H3": [(15655, 5376, 21504), (15655, 14336, 5376)],
}
"""Rows, inputs and outputs. Qwen-Image has Flux's."""


def loop_counts(variant):
    """Every vector instruction but a WMMA is taken to issue for one cycle, memory's too."""
    from rocm_ninodes.kernels.compiler import compile_for

    (loop,) = matrix_loops(compile_for(variant, "gfx1151").asm["amdgcn"])

    def places(*starts):
        return [at for at, line in enumerate(loop) if line.startswith(starts)]

    products, loads = places("v_wmma"), places("buffer_load", "global_load")
    cycles = WMMA_CYCLES * len(products)
    others = len(places("v_", "ds_")) + len(loads) - len(products)
    return SimpleNamespace(
        wmma_share=cycles / (cycles + others),
        lds_loads=len(places("ds_load")) / len(products),
        barriers=len(places("s_barrier")),
        loads_ahead=loads[-1] < products[0],
    )


def launches_of(shape, order):
    """The grid and the arguments of each launch that the real planner makes for a call."""
    found = []

    def note(grid, *arguments):
        found.append((grid, SimpleNamespace(**dict(zip(OPERATION.parameters, arguments, strict=True)))))

    rows, inputs, outputs = shape
    fused = FusedLinear.__new__(FusedLinear)
    fused._plans, fused._kernels = {}, {torch.bfloat16: Kernels(dict.fromkeys(OPERATION.variants, note))}
    x, weight = (torch.empty(count, inputs, dtype=torch.bfloat16, device="meta") for count in (rows, outputs))
    fused(Operands(weight, None), order, x)
    return found


def bytes_from_memory(grid, call, tile):
    """Resident programs step along the inputs together, through one cache that drops what was used longest ago."""
    height, width, depth = tile
    cache, totals = OrderedDict(), SimpleNamespace(held=0, moved=0)

    def touch(key, size):
        if key in cache:
            return cache.move_to_end(key)
        cache[key] = size
        totals.held += size
        totals.moved += size
        while totals.held > CACHE_BYTES:
            totals.held -= cache.popitem(last=False)[1]
        return None

    tiles = [(band * call.band + down, across) for band, across, down in product(*map(range, reversed(grid)))]
    tiles = [(down, across) for down, across in tiles if down * height < call.rows]
    slabs = call.inputs // SLAB
    for first in range(0, len(tiles), RESIDENT):
        resident = tiles[first : first + RESIDENT]
        for step, (down, across) in product(range(slabs), resident):
            slab = (step + across * call.stagger * depth // SLAB) % slabs
            touch(("x", down, slab), 2 * height * SLAB)
            touch(("weight", across, slab), 2 * width * SLAB)
        for place in resident:
            touch(place, 2 * height * width)
    return totals.moved


def traffic_share(shape, order):
    """The time of a call's traffic over that of its arithmetic at 40 TFLOPS."""
    moved = sum(bytes_from_memory(grid, call, order.tile) for grid, call in launches_of(shape, order))
    return moved / Rates.bandwidth / (2 * shape[0] * shape[1] * shape[2] / 40e12)


def main():
    rows = []
    for variant in LARGE:
        found = loop_counts(variant)
        rows.append([variant.name, f"{found.wmma_share:.1%}", *map(str, list(vars(found).values())[1:])])
    print(table(("variant", "WMMA's issue cycles", "LDS loads for a WMMA", "barriers", "loads a chunk ahead"), rows))
    rows = []
    for model, shapes in SHAPES.items():
        for shape in shapes:
            shares = (f"{traffic_share(shape, order):.2f}" for order in ORDERS.values())
            rows.append([f"{model} {'x'.join(map(str, shape))}", *shares])
    print(table(("traffic over arithmetic", *(name.partition("+")[2] or "wide" for name in ORDERS)), rows))


if __name__ == "__main__":
    main()
