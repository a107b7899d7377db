"""Running a VAE through ComfyUI's own code, under the policy's flags and budget.

ComfyUI's estimates can be several times too high. So where one is above the budget, the run goes ahead under a limit,
and only a run that really reaches it gives way: to tiles of the picture, then to tiles in time too, then to a refusal.
"""

import gc
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...rocm_ninodes.device.flags import strict_math
from ...rocm_ninodes.device.memory_limit import MemoryLimit
from ...rocm_ninodes.device.retries import Retry, is_over_budget, with_retries
from ...rocm_ninodes.errors import BudgetError, NinodesError, NonFiniteError
from ...rocm_ninodes.latents import is_finite
from ...rocm_ninodes.policy import MEMORY_SHARE, dtype_name
from ...rocm_ninodes.records.outcome import BLENDED, STOCK, Advice
from ...rocm_ninodes.vae.blending import blend_arguments
from ..host.memory import end_attempt
from ..host.patchers import casting, holding
from ..host.vae_structure import is_customised, tile_fallbacks
from ..run import room
from ..run.running import Run
from .assisting import assisted

_TILES = (1024, 512, 256, 128)
_WHOLE_CLIP, _FRAME_COUNTS = 1 << 20, (64, 16)
SHORT_OF_MEMORY = Advice("For the exact picture, close other programs or use a smaller size.")
REFUSAL = "Use a smaller size, batch or frame count, close other programs, or raise ROCM_NINODES_MEMORY_GB."


@dataclass(frozen=True)
class Tiles:
    """What the user asked for, in pixels and frames. The engine needs only `size`."""

    size: int = 0
    """0 is automatic."""
    overlap: int = 64
    frames: int = _WHOLE_CLIP
    frame_overlap: int = 8
    always: bool = False
    """Whether stock would tile even a small input, as its tiled nodes do."""
    arguments: Mapping[str, int] | None = None
    """Those of a call of a VAE's own tiled method, which reach stock as they are."""


def run_stock(run: Run, vae: Any, direction: str, tensor: Tensor, dtype: torch.dtype | None, tiles: Tiles) -> Tensor:
    """What `vae.decode` or `vae.encode` returns, or its tiled form if that was asked for or nothing else fits."""
    with in_dtype(run, vae, dtype or (None if is_customised(vae) else getattr(vae, "ninodes_host_dtype", None))):
        return _within_budget(run, vae, direction, tensor, tiles)


def _within_budget(run: Run, vae: Any, direction: str, tensor: Tensor, tiles: Tiles) -> Tensor:
    if tiles.arguments is not None:
        return _call(run, vae, direction, tensor, tiles.arguments, tiles.size)
    sizes = _sizes(vae, direction, tensor)
    if tiles.always or (sizes and 0 < tiles.size**2 < sizes[0]):
        return _call(run, vae, direction, tensor, _arguments(vae, direction, tiles), tiles.size)
    if sizes is None:
        return _call(run, vae, direction, tensor)

    pixels, frames, estimate, output = sizes
    if estimate > run.policy.budget - output:
        room.load_vae(run, vae, (estimate + output) / MEMORY_SHARE)
    if estimate <= run.policy.room(output):
        return _call(run, vae, direction, tensor)
    return _under_a_limit(run, vae, direction, tensor, _smaller_tiles(pixels, frames, vae), frames)


def _under_a_limit(run: Run, vae: Any, direction: str, tensor: Tensor, smaller: Iterable[Tiles], frames: int) -> Tensor:
    """The whole, and then each of the `smaller` tiles, until one stays within the budget."""
    shortfalls: list[str] = []

    def attempt(tiles: Tiles | None) -> Tensor:
        limit = MemoryLimit(run.policy.budget, None if run.policy.shared else vae.device)
        result = _call(run, vae, direction, tensor, _arguments(vae, direction, tiles) if tiles else None, 0, limit)
        if tiles:
            in_time = f" and {tiles.frames} frames" if tiles.frames < frames else ""
            run.outcome.details = [f"blended tiles of {tiles.size}{in_time}"]
            run.warn(
                f"stock's whole {direction} does not fit: {shortfalls[0]}. So it uses blended tiles of {tiles.size} "
                f"pixels{in_time}, and colours may shift between them.",
                SHORT_OF_MEMORY,
            )
        return result

    def take(tiles: Tiles, failed: Tiles | None, shortfall: str) -> Tiles | None:
        shortfalls.append(shortfall)
        gc.collect()  # ComfyUI's handler leaves the error, and with it the attempt's tensors, in a cycle
        end_attempt()
        return tiles

    try:
        return with_retries(attempt, None, [Retry(is_over_budget, partial(take, tiles)) for tiles in smaller])
    except BudgetError as error:
        last = str(error)
    raise NinodesError(f"This {direction} does not fit the memory budget. In its smallest form {last}. {REFUSAL}")


def _sizes(vae: Any, direction: str, tensor: Tensor) -> tuple[int, int, float, int] | None:
    """A frame's pixels, the frames, stock's estimate and the output's bytes. None for what is not a picture."""
    dimensions = getattr(vae, "latent_dim", 1)
    if dimensions < 2 or is_customised(vae) or vae.output_channels < 3 or vae.extra_1d_channel is not None:
        return None
    if direction == "encode":
        if tensor.ndim != 4:
            return None
        count, height, width, channels = tensor.shape
        shape = (1, channels, count, height, width) if dimensions == 3 else (1, channels, height, width)
        return height * width, count if dimensions == 3 else 1, vae.memory_used_encode(shape, vae.vae_dtype), 0
    if tensor.ndim != dimensions + 2:
        return None
    pixels = math.prod(tensor.shape[-2:]) * vae.spacial_compression_decode() ** 2
    frames = vae.upscale_ratio[0](tensor.shape[2]) if vae.temporal_compression_decode() else 1
    output = len(tensor) * frames * pixels * vae.output_channels * torch.float32.itemsize
    return pixels, frames, vae.memory_used_decode(tensor.shape, vae.vae_dtype), output


def _smaller_tiles(pixels: int, frames: int, vae: Any) -> Iterator[Tiles]:
    """The tiles to fall back on, from the least harmful to the most."""
    if not getattr(vae, "handles_tiling", False):  # one that does has tiles of its own, and ignores ours
        edges = [edge for edge in _TILES if edge**2 < pixels]
        yield from map(Tiles, edges)
        for count in (count for count in _FRAME_COUNTS if count < frames):
            yield from (Tiles(edge, frames=count) for edge in edges[-2:] or _TILES[-1:])


def _arguments(vae: Any, direction: str, tiles: Tiles) -> Mapping[str, int | None]:
    if direction == "decode":
        scales = vae.spacial_compression_decode(), vae.temporal_compression_decode()
        return blend_arguments(tiles.size, tiles.overlap, tiles.frames, tiles.frame_overlap, *scales)
    space = {"tile_x": tiles.size, "tile_y": tiles.size, "overlap": min(tiles.overlap, tiles.size // 4)}
    return {**space, "tile_t": tiles.frames, "overlap_t": tiles.frame_overlap}


@contextmanager
def in_dtype(run: Run, vae: Any, dtype: torch.dtype | None) -> Iterator[None]:
    """Within this block a VAE computes in `dtype`, on the same stored weights."""
    with ExitStack() as undo:
        if dtype is not None and dtype != getattr(vae, "vae_dtype", dtype):
            if is_customised(vae):
                run.warn(
                    f"this VAE comes from another pack, so it keeps its own dtype in place of {dtype_name(dtype)}."
                )
            else:
                undo.enter_context(holding(vae, {"vae_dtype": dtype}))
                undo.enter_context(holding(vae.patcher, casting(vae.patcher, dtype)))
        yield


def _noting_tiles(vae: Any, used: list[str]) -> AbstractContextManager[None]:
    """Within this block `used` gets an entry when ComfyUI, out of memory, turns to tiles by itself."""

    def noted(name: str, method: Callable[..., Tensor], *args: Any, **options: Any) -> Tensor:
        used.append(name)
        return method(*args, **options)

    return holding(vae, {name: partial(noted, name, getattr(vae, name)) for name in tile_fallbacks(vae)})


def _call(
    run: Run,
    vae: Any,
    direction: str,
    tensor: Tensor,
    arguments: Mapping[str, int | None] | None = None,
    asked: int = 0,
    limit: AbstractContextManager[object] | None = None,
) -> Tensor:
    """With `arguments`, the tiled method. `asked` is the edge of tiles that the user has asked for."""
    outcome, dtype = run.outcome, dtype_name(getattr(vae, "vae_dtype", torch.float32))
    outcome.route, outcome.work, outcome.precision, outcome.details = STOCK, f"stock {direction}", dtype, []
    tiled: list[str] = []
    with ExitStack() as stack:
        if run.policy.tuned:
            stack.enter_context(strict_math())
        if not is_customised(vae):
            stack.enter_context(_noting_tiles(vae, tiled))
            stack.enter_context(assisted(run, vae, tensor if direction == "decode" else None))
        with limit or nullcontext():
            result: Tensor = getattr(vae, direction if arguments is None else f"{direction}_tiled")(
                tensor, **arguments or {}
            )
    if not is_finite(result):
        raise NonFiniteError(
            f"Stock's {direction} gave NaN or infinity in {dtype}. "
            "The VAE file may be damaged or the input far out of range: try another VAE file."
        )
    if tiled:
        outcome.route, outcome.details = BLENDED, [f"blended tiles of {asked}" if asked else "blended tiles"]
        if arguments is None:
            run.warn(
                f"ComfyUI ran out of memory, and blended tiles for this {direction}. Colours may shift between them.",
                SHORT_OF_MEMORY,
            )
        elif limit is None:
            run.tell(f"this VAE is left to stock, whose tiles are blended and so differ from a whole {direction}.")
            outcome.advice.append(Advice(f"To avoid blended tiles, use the {direction} node that is not tiled."))
    return result
