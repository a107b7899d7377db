"""What each kernel computes, in plain torch and with the kernel's own arguments.

`mode` says what is done to a value as it is read: 0 nothing; 1 `silu(x * scales + shifts)` by channel; 2 the same
with `x` first multiplied by its pixel's entry in `factors`. `edge` says what lies one pixel outside a frame: 0 zeros;
1 the pixel at the edge; 2 the one before that. With `add`, a result is added to what `out` holds. A `peak` with its
`growth` bounds an fp32 operand, as in `halves.py`; a 16-bit operand is taken as it is.
"""

import inspect
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ..halves import Peak, unit_of
from .variants import DEPTH, Variant


def reference_of(variant: Variant) -> Callable[..., None]:
    """A variant's reference, given those of its constants that change the result."""
    function = globals()[variant.kernel]
    taken = inspect.signature(function).parameters
    return partial(function, **{name: value for name, value in variant.constants.items() if name in taken})


def winograd_input(
    x: Tensor,
    factors: Tensor,
    scales: Tensor,
    shifts: Tensor,
    b: Tensor,
    v: Tensor,
    mode: int,
    height: int,
    width: int,
    channels: int,
    top: int,
    left: int,
    across: int,
    span: int,
    step: int,
    points: int,
    gap: int = 0,
    edge: int = 0,
) -> None:
    """Tiles of `span` pixels, `step` apart from (top - 1, left - 1), into `v`: `[tiles, points**2 * C + gap]`."""
    size = (len(v) // across - 1) * step + span, (across - 1) * step + span
    window = _window(x, factors, scales, shifts, mode, top - 1, left - 1, *size, edge)
    matrix, tiles = b[:points, :span], window.unfold(0, span, step).unfold(1, span, step)
    result = torch.einsum("py,qx,dacyx->daqpc", matrix, matrix, tiles)
    v.view(len(v), -1)[:, : points**2 * channels] = result.reshape(len(v), -1)


def winograd_output(
    m: Tensor,
    a: Tensor,
    biases: Tensor,
    out: Tensor,
    gain: float,
    add: int,
    height: int,
    width: int,
    channels: int,
    top: int,
    left: int,
    across: int,
    points: int,
    gap: int = 0,
) -> None:
    """`m`, `[tiles, points**2 * K + gap]`, into tiles of 6x6 pixels of `out` from (top, left), times `gain`."""
    matrix, m = a[:6, :points], m.flatten(1)[:, : points**2 * channels]
    tiles = torch.einsum("yp,xq,daqpk->dyaxk", matrix, matrix, m.reshape(-1, across, points, points, channels))
    _store((tiles.reshape(-1, 6 * across, channels) + biases) * gain, out[top:, left:], add)


def matmul(
    a: Tensor,
    b: Tensor,
    a_peak: Tensor,
    b_peak: Tensor,
    out: Tensor,
    growth: float,
    rows: int,
    outputs: int,
    channels: int,
    taps: int,
    a_row: int,
    a_group: int,
    a_frame: int,
    out_row: int,
    out_group: int,
    *,
    SPLIT: int,
) -> None:
    """`out[row, group] = sum over taps of a[tap, row, group] @ b[group, :, tap]'`, with `a` and `out` strided."""
    groups = len(b)
    values = a.as_strided((taps, rows, groups, channels), (a_frame, a_row, a_group, 1))
    operands = []
    for each, unit in ((values, unit_of(Peak(a_peak, growth))), (b, unit_of(Peak(b_peak)))):
        high = (each / unit).half().float()
        operands.append((high + (each / unit - high).half() if SPLIT else high) * unit)
    target = out.as_strided((rows, groups, outputs), (out_row, out_group, 1))
    target.copy_(torch.einsum("tngc,gktc->ngk", *operands))


def moments(x: Tensor, found: Tensor, pixels: int, channels: int, size: int, parts: int) -> None:
    """For each `size` pixels of `x`, each channel's mean, variance and peak, into `found`: `[3, C, parts]`."""
    for index, part in enumerate(x.view(pixels, channels).split(size)):
        variance, mean = torch.var_mean(part.double(), 0, correction=0)
        found[:, :, index] = torch.stack([mean, variance, part.abs().amax(0).double()])


def norm_terms(
    found: Tensor,
    gains: Tensor,
    biases: Tensor,
    scales: Tensor,
    shifts: Tensor,
    peak: Tensor,
    epsilon: float,
    pixels: int,
    channels: int,
    size: int,
    parts: int,
    *,
    GROUPS: int,
) -> None:
    """From what `moments` found: a GroupNorm as `x * scales + shifts`, and a bound on its result."""
    means, variances, peaks = found.double().view(3, GROUPS, -1, parts)
    counts = (pixels - size * torch.arange(parts, device=found.device)).clamp_max(size).double()
    shares = counts / (pixels * channels // GROUPS)
    mean = (shares * means).sum((1, 2), keepdim=True)
    variance = (shares * (variances + (means - mean) ** 2)).sum((1, 2), keepdim=True)
    scale = gains.view(GROUPS, -1, 1) * (variance + epsilon).rsqrt()
    scales.copy_(scale.flatten())
    shifts.copy_(biases - (mean * scale).flatten())
    peak.copy_((peaks.amax(2).flatten() * scales.abs() + shifts.abs()).amax())


def stage(
    x: Tensor,
    factors: Tensor,
    scales: Tensor,
    shifts: Tensor,
    peak: Tensor,
    staged: Tensor,
    growth: float,
    mode: int,
    edge: int,
    height: int,
    width: int,
    channels: int,
    top: int,
    left: int,
    groups: int,
    columns: int,
    depth: int,
    *,
    PAIRED: int,
) -> None:
    """The frames of `x` from (top, left), activated and padded, into `staged`: `[T, lines, columns, depth]`.

    A group is one row. If PAIRED it is the four lines from which F(2, 3) makes two rows, in the order of their use.
    """
    for index, (frame, out) in enumerate(zip(x, staged, strict=True)):
        own, rows = factors[index] if mode > 1 else factors, 2 * groups + 2 if PAIRED else groups
        window = _window(frame, own, scales, shifts, mode, top, left, rows, columns, edge) / _unit(x, peak, growth)
        if PAIRED:
            d0, d1, d2, d3 = window.unfold(0, 4, 2).unbind(3)
            window = torch.stack([d1 + d2, d2 - d1, d0 - d2, d3 - d1], 1).flatten(0, 1)
        out.copy_(functional.pad(window, (0, depth - channels)))


def pack_filters(
    weight: Tensor,
    matrix: Tensor,
    peak: Tensor,
    packed: Tensor,
    outputs: int,
    channels: int,
    taps: int,
    passes: int,
    positions: int,
    width: int,
    depth: int,
) -> None:
    """`[K, C, taps, 9]` times `matrix`, `[passes * positions, 9]`, padded with zeros to `width` by `depth`.

    `packed` is `[passes, taps, positions, depth / DEPTH, width, DEPTH]`, which is the order of its use.
    """
    mapped = weight.reshape(outputs, channels, taps, 9).float() @ matrix.T / _unit(weight, peak)
    mapped = functional.pad(mapped, (0, 0, 0, 0, 0, depth - channels, 0, width - outputs))
    packed.copy_(mapped.view(width, -1, DEPTH, taps, passes, positions).permute(4, 3, 5, 1, 0, 2))


def staged_conv(
    staged: Tensor,
    filters: Tensor,
    biases: Tensor,
    peak: Tensor,
    filter_peak: Tensor,
    out: Tensor,
    growth: float,
    add: int,
    taps: int,
    lines: int,
    columns: int,
    depth: int,
    width: int,
    zoom: int,
    stride: int,
    height: int,
    breadth: int,
    outputs: int,
    top: int,
    left: int,
    rows: int,
    across: int,
    *,
    PAIRED: int,
) -> None:
    """`rows` by `across` places of `staged`, `stride` apart, into `out` from (top, left): `[T, height, breadth, K]`.

    A place gives one pixel; with `zoom` 1 the 2x2 pixels of an upsampling; if PAIRED two pixels, one above the other.
    """
    size, clip = 3 - zoom, staged.float().permute(3, 0, 1, 2)[None]
    weights = filters.float().permute(0, 4, 3, 5, 1, 2).reshape(len(filters), width, depth, taps, -1, size)

    def convolved(index: int, part: Tensor, down: int) -> Tensor:
        result = functional.conv3d(part, weights[index, :outputs], stride=(1, down, stride))
        return result[0, :, :, :rows, :across].movedim(0, 3) * _unit(out, peak, growth) * _unit(out, filter_peak)

    target = out[:, top:, left:]
    if PAIRED:
        m1, m2, m0, m3 = (convolved(index, clip[:, :, :, index:], 4) for index in range(4))
        _store(m1 + m2 + m0 + biases, target[:, ::2], add)
        _store(m1 - m2 + m3 + biases, target[:, 1::2], add)
        return
    for phase in range(len(filters)):
        y, x = divmod(phase, 2)
        _store(convolved(phase, clip[..., y:, x:], stride) + biases, target[:, y :: 1 + zoom, x :: 1 + zoom], add)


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
    height: int,
    width: int,
    channels: int,
    outputs: int,
    top: int,
    left: int,
    rows: int,
    columns: int,
    zoom: int,
) -> None:
    """Retired. `rows` by `columns` pixels of `out` from (top, left). `filters` is `[3, 3, C, K]`."""
    first = (top - 1) >> zoom, (left - 1) >> zoom
    window = _window(x, factors, scales, shifts, mode, *first, (rows >> zoom) + 3, (columns >> zoom) + 3, 0)
    window = window.repeat_interleave(1 << zoom, 0).repeat_interleave(1 << zoom, 1).to(x.dtype).float()
    window = window[top - 1 - (first[0] << zoom) :, left - 1 - (first[1] << zoom) :][: rows + 2, : columns + 2]
    result = functional.conv2d(window.permute(2, 0, 1), filters.float().permute(3, 2, 0, 1))
    _store((result.permute(1, 2, 0) + biases) * gain, out[top:, left:], add)


def _unit(stored: Tensor, peak: Tensor, growth: float = 1.0) -> Tensor | float:
    return unit_of(Peak(peak, growth)) if stored.dtype == torch.float32 else 1.0


def _window(
    x: Tensor,
    factors: Tensor,
    scales: Tensor,
    shifts: Tensor,
    mode: int,
    top: int,
    left: int,
    rows: int,
    columns: int,
    edge: int,
) -> Tensor:
    places, inside = [], []
    for start, count, size in ((top, rows, x.shape[0]), (left, columns, x.shape[1])):
        index = torch.arange(start, start + count, device=x.device)
        index = torch.where(index == -1, edge - 1, torch.where(index == size, max(size - edge, 0), index))
        places.append(index.clamp(0, size - 1))
        inside.append(places[-1] == index)
    values = x[places[0][:, None], places[1]].float()
    if mode > 1:
        values = values * factors.view(*x.shape[:2], 1)[places[0][:, None], places[1]]
    if mode > 0:
        values = functional.silu(values * scales + shifts)
    return torch.where((inside[0][:, None] & inside[1])[..., None], values, 0.0)


def _store(result: Tensor, out: Tensor, add: int) -> None:
    """As much of `[..., rows, columns, K]` as fits."""
    target = out[..., : result.shape[-3], : result.shape[-2], :]
    result = result[..., : target.shape[-3], : target.shape[-2], :]
    target.copy_(result + target if add else result)
