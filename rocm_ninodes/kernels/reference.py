"""What each kernel computes, in plain torch and with the kernel's own arguments.

`mode` says what is done to a value as it is read: 0 nothing; 1 `silu(x * scales + shifts)` by channel; 2 the same
with `x` first multiplied by its pixel's entry in `factors`. A result is `(conv + biases) * gain`, and with `add` it is
added to what `out` holds.
"""

import torch
from torch import Tensor
from torch.nn import functional


def winograd_input(
    x: Tensor, factors: Tensor, scales: Tensor, shifts: Tensor, b: Tensor, v: Tensor, mode: int, *sizes: int
) -> None:
    """Tiles of `span` pixels, `step` apart from (top - 1, left - 1), into `v`: `[tiles, points**2, C]`."""
    _, _, _, top, left, across, span, step, points = sizes
    size = (len(v) // across - 1) * step + span, (across - 1) * step + span
    tiles = (
        _window(x, factors, scales, shifts, mode, top - 1, left - 1, *size).unfold(0, span, step).unfold(1, span, step)
    )
    matrix = b[:points, :span]
    v.copy_(torch.einsum("py,qx,dacyx->daqpc", matrix, matrix, tiles).reshape(v.shape))


def winograd_output(m: Tensor, a: Tensor, biases: Tensor, out: Tensor, gain: float, add: int, *sizes: int) -> None:
    """`m`, `[tiles, points**2, K]`, into tiles of 6x6 pixels of `out` from (top, left)."""
    _, _, channels, top, left, across, points = sizes
    matrix = a[:6, :points]
    tiles = torch.einsum("yp,xq,daqpk->dyaxk", matrix, matrix, m.reshape(-1, across, points, points, channels))
    _store(tiles.reshape(-1, 6 * across, channels), biases, out, gain, add, top, left)


def implicit_conv(
    x: Tensor,
    factors: Tensor,
    scales: Tensor,
    shifts: Tensor,
    filters: Tensor,
    biases: Tensor,
    out: Tensor,
    mode: int,
    gain: float,
    add: int,
    *sizes: int,
) -> None:
    """`rows` by `columns` pixels of `out` from (top, left). `filters` is `[3, 3, C, K]`; `zoom` 1 upsamples `x`."""
    _, _, _, _, top, left, rows, columns, zoom = sizes
    first = (top - 1) >> zoom, (left - 1) >> zoom
    window = _window(x, factors, scales, shifts, mode, *first, (rows >> zoom) + 3, (columns >> zoom) + 3)
    window = window.repeat_interleave(1 << zoom, 0).repeat_interleave(1 << zoom, 1).to(x.dtype).float()
    window = window[top - 1 - (first[0] << zoom) :, left - 1 - (first[1] << zoom) :][: rows + 2, : columns + 2]
    result = functional.conv2d(window.permute(2, 0, 1), filters.float().permute(3, 2, 0, 1))
    _store(result.permute(1, 2, 0), biases, out, gain, add, top, left)


def _window(
    x: Tensor, factors: Tensor, scales: Tensor, shifts: Tensor, mode: int, top: int, left: int, rows: int, columns: int
) -> Tensor:
    area = slice(max(top, 0), top + rows), slice(max(left, 0), left + columns)
    values = x[area].float()
    if mode > 1:
        values = values * factors.view(*x.shape[:2], 1)[area]
    if mode > 0:
        values = functional.silu(values * scales + shifts)
    above, before = max(-top, 0), max(-left, 0)
    return functional.pad(values, (0, 0, before, columns - before - values.shape[1], above, rows - above - len(values)))


def _store(result: Tensor, biases: Tensor, out: Tensor, gain: float, add: int, top: int, left: int) -> None:
    target = out[top : top + len(result), left : left + result.shape[1]]
    result = (result[: len(target), : target.shape[1]] + biases) * gain
    target.copy_(result + target if add else result)
