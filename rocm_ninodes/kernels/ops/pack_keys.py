"""Keys and values head by head, in the order in which `attention` reads them, so that all its loads are contiguous.

Both are padded with zeros to whole blocks. Values are transposed in strips of STRIP keys, and lie in the orders that
spare the matrix units a shuffle: a lane's scores are of every second key, and its results of every second channel.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from ..operation import (
    AlignedLong,
    Calls,
    Draw,
    Grid,
    Int,
    Operands,
    Operation,
    Setting,
    StridedOperands,
    Variant,
    Work,
    constexpr,
    padded,
    source,
)

if TYPE_CHECKING:
    import triton.language as tl

BLOCK, STRIP = 64, 32
HEAD_SIZES, PRECISIONS = (64, 128), ("fp16", "bf16")


@source
def pack_keys(
    k: StridedOperands,
    v: StridedOperands,
    keys: Operands,
    values: Operands,
    heads: Int,
    length: Int,
    k_item: AlignedLong,
    k_head: AlignedLong,
    k_row: AlignedLong,
    v_item: AlignedLong,
    v_head: AlignedLong,
    v_row: AlignedLong,
    HEAD: constexpr,
    STRIP: constexpr,
) -> None:
    """One program takes a strip of one head of one batch item."""
    head, item, within, channel = tl.program_id(1), tl.program_id(2), tl.arange(0, STRIP), tl.arange(0, HEAD)
    strip = (item * heads + head).to(tl.int64) * tl.cdiv(length, 64) * (64 // STRIP) + tl.program_id(0)
    keys, values = keys + strip * STRIP * HEAD, values + strip * STRIP * HEAD
    row = (tl.program_id(0) * STRIP + within)[:, None]
    k += k_item * item + k_head * head + k_row * row + channel[None, :]
    tl.store(keys + within[:, None] * HEAD + channel[None, :], tl.load(k, row < length, 0.0))
    v += v_item * item + v_head * head + v_row * row + channel[None, :]
    tile = tl.reshape(tl.load(v, row < length, 0.0), (STRIP // 4, 2, 2, HEAD // 16, 2, 8))
    tile = tl.reshape(tl.permute(tile, (3, 5, 4, 0, 2, 1)), (HEAD, STRIP))
    tl.store(values + channel[:, None] * STRIP + within[None, :], tile)


def reference(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, length: int, HEAD: int, **others: object) -> None:
    """`[B, H, length, D]` into `keys` and `values`, which have that shape with `length` padded to a BLOCK."""
    padding = (0, 0, 0, keys.shape[2] - length)
    keys.copy_(functional.pad(k, padding))
    tiles = functional.pad(v, padding).reshape(-1, STRIP // 4, 2, 2, HEAD // 16, 2, 8)
    values.copy_(tiles.permute(0, 4, 6, 5, 1, 3, 2).reshape(values.shape))


def unpacked(values: Tensor) -> Tensor:
    """Packed values in their plain order."""
    tiles = values.view(-1, values.shape[3] // 16, 8, 2, STRIP // 4, 2, 2)
    return torch.permute(tiles, (0, 4, 6, 5, 1, 3, 2)).reshape(values.shape)


def strides(name: str, tensor: Tensor) -> dict[str, Any]:
    """A tensor `[B, H, L, D]` as arguments. An axis of one has no stride."""
    steps = (step if size > 1 else 0 for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return {name: tensor, **dict(zip((f"{name}_item", f"{name}_head", f"{name}_row"), steps, strict=False))}


def trials(variant: Variant, draw: Draw) -> Calls:
    """Keys head by head and values token by token, with a ragged end."""
    size, length = variant.constants["HEAD"], 37
    packed = (2, 2, padded(length, BLOCK), size)
    given = draw(k=(2, 2, length, size), v=(2, length, 2, size), keys=packed, values=packed)
    yield {
        **given,
        **strides("k", given["k"]),
        **strides("v", given["v"].transpose(1, 2)),
        "heads": 2,
        "length": length,
    }


def _grid(k: Any) -> Grid:
    return k.keys.shape[2] // STRIP, k.keys.shape[1], len(k.keys)


def _work(k: Any) -> Work:
    return Work(4 * k.keys.nbytes)


_SETTINGS = [Setting(dtype, (size, STRIP), 4) for dtype in PRECISIONS for size in HEAD_SIZES]
OPERATION = Operation(pack_keys, reference, _SETTINGS, _grid, _work, trials)
