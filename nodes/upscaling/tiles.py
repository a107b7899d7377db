"""Running an upscale model: on one tile, and on a batch in stock's own tiles."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import comfy.model_management as management
import comfy.utils
import torch
from torch import Tensor, nn

from ...rocm_ninodes.accuracy import UPSCALE_PRECISIONS
from ...rocm_ninodes.device.flags import strict_math
from ...rocm_ninodes.device.retries import Retry, is_non_finite, with_retries
from ...rocm_ninodes.errors import RAW_ERRORS, NinodesError, NonFiniteError, is_out_of_memory
from ...rocm_ninodes.latents import check_values, is_finite
from ...rocm_ninodes.policy import MEMORY_SHARE, MIXED, dtype_name
from ...rocm_ninodes.records.outcome import BLENDED, Advice, Aside, set_precision
from ..host.bypassed import call_stock
from ..host.execution import progress_reporter
from ..host.foreign import home_of
from ..host.memory import end_attempt
from ..host.survey import COMPILED, has_compiled_parts
from ..run import room
from ..run.operations import CONVOLUTION_SCRATCH, convolutions_for, note_convolutions
from ..run.running import Run

_TILE, _OVERLAP = 512, 32
"""Stock's. After running out of memory it halves the tile, twice at most."""
_BYTES_PER_PIXEL = 3 * 4 * 384
"""Stock's estimate, for each pixel of a tile and each time that the model enlarges it."""
Model = Callable[[Tensor], Tensor]


class Tiles:
    """A model's tiles in one run."""

    def __init__(self, run: Run, network: nn.Module, model: Model, precision: str) -> None:
        if precision not in UPSCALE_PRECISIONS:
            raise NinodesError(f"precision is {precision!r}. Choose one of {', '.join(UPSCALE_PRECISIONS)}.")
        self._run, self._model, self._mixed = run, model, precision == MIXED
        self._network = network
        self._service = None if has_compiled_parts(network) else convolutions_for(run, network, self._mixed)
        self._services = [self._service] if self._service else []
        if self._service is None:
            run.outcome.aside.append(Aside("convolutions are left as they are", COMPILED, lost=True))

    def __call__(self, tile: Tensor) -> Tensor:
        """`[B, C, H, W] -> [B, K, H * scale, W * scale]`"""
        return with_retries(self._enlarged, tile, [Retry(is_non_finite, self._leave_mixed)])

    def _enlarged(self, tile: Tensor) -> Tensor:
        with strict_math(), self._service or ExitStack():
            result = self._model(tile.clone())  # RCAN writes into what it is given
        self._run.outcome.precision = dtype_name(result.dtype)
        if self._mixed and not is_finite(result):
            raise NonFiniteError("a tile had NaN or infinity in mixed")
        return result

    def _leave_mixed(self, tile: Tensor, failure: str) -> Tensor:
        self._run.warn(f"{failure}, so it is redone in fp32.", set_precision("auto"))
        self._mixed = False
        self._service = convolutions_for(self._run, self._network)
        self._services.append(self._service)
        return tile

    def conclude(self) -> None:
        """Add to the run's outcome."""
        for service in self._services:
            note_convolutions(self._run.outcome, service)
            if any(each.tally.coarse_work or (each.rounds and service.uses) for each in service.contexts.values()):
                self._run.outcome.precision = MIXED


def is_spandrels(kind: type) -> bool:
    """Whether it is the class of the image models that Load Upscale Model gives."""
    return kind.__name__ == "ImageModelDescriptor" and home_of(kind).startswith("spandrel.")


def upscale(run: Run, upscale_model: Any, image: Tensor, precision: str) -> Tensor:
    """`[B, H, W, C] -> [B, H * scale, W * scale, 3 or 4]`, a frame at a time into an output that is allocated once."""
    check_values(image, "picture", "Check the node that made it.")
    if not any(map(is_spandrels, type(upscale_model).__mro__)):
        run.leave_to_stock("stock's node ran", "the upscale model is another pack's own kind")
        pictures: Tensor = call_stock("ImageUpscaleWithModel", upscale_model=upscale_model, image=image)[0]
        return pictures
    if upscale_model.output_channels not in (1, 3):
        raise NinodesError(
            f"This upscale model makes pictures of {upscale_model.output_channels} channels, and ComfyUI's node takes "
            "only colour or grey ones from it. Use another upscale model."
        )
    (count, height, width, channels), scale = image.shape, upscale_model.scale
    has_alpha = channels == 4 != upscale_model.input_channels
    if channels - has_alpha != upscale_model.input_channels:
        raise NinodesError(
            f"This upscale model takes pictures of {upscale_model.input_channels} channels, and this one has "
            f"{channels}. Use a model that is made for such pictures."
        )
    shape = count, round(height * scale), round(width * scale), 3 + has_alpha
    dtype = getattr(management, "intermediate_dtype", lambda: torch.float32)()
    tile_bytes = min(height, _TILE) * min(width, _TILE) * max(scale, 1) * _BYTES_PER_PIXEL
    with _loaded(run, upscale_model, tile_bytes + CONVOLUTION_SCRATCH * (run.device.type != "cpu")):
        if (size := math.prod(shape) * dtype.itemsize) > run.policy.output_budget:
            room.make_room(run, getattr(upscale_model, "patcher", None), size / MEMORY_SHARE, on_host=True)
        run.policy.room(size)
        output = torch.empty(shape, dtype=dtype, device=management.intermediate_device())
        tiles = Tiles(run, upscale_model.model, upscale_model, precision)
        fill = partial(_fill, run, output, image, upscale_model, tiles)
        try:
            edge = with_retries(fill, _TILE, [Retry(is_out_of_memory, _halved), Retry(is_out_of_memory, _halved)])
        except RAW_ERRORS as error:
            if is_out_of_memory(error):
                raise NinodesError("Upscaling ran out of memory, even in small tiles. Close other programs.") from error
            raise
    tiles.conclude()
    run.outcome.size = [count, 1, shape[2], shape[1]]
    run.outcome.work = f"{upscale_model.architecture.name} x{scale} of {list(image.shape)}"
    if edge != _TILE:
        run.outcome.route, run.outcome.reason = BLENDED, "memory was short"
        advice = Advice("For stock's usual picture, close other programs.")
        run.warn(f"out of memory, so the tiles are of {edge} pixels, which changes the picture a little.", advice)
    return output


def _halved(edge: int, failure: str) -> int:
    end_attempt()
    return edge // 2


def _fill(run: Run, output: Tensor, image: Tensor, upscale_model: Any, tiles: Tiles, edge: int) -> int:
    """Upscale into `output` in tiles of this edge, and return the edge."""
    sizes = {"tile_x": edge, "tile_y": edge, "overlap": _OVERLAP}
    total = len(image) * comfy.utils.get_tiled_scale_steps(image.shape[2], image.shape[1], **sizes)
    with _showing_progress(upscale_model.model, total) as after_tile:

        def enlarged(tile: Tensor) -> Tensor:
            result = tiles(tile.to(run.device, torch.float32))
            if not is_finite(result):
                raise NonFiniteError(
                    "The upscale model gave NaN or infinity in fp32, which would be a black picture. "
                    "Its file may be damaged: try another one."
                )
            after_tile()
            return result

        for frame, target in zip(image.movedim(3, 1).split(1), output.movedim(3, 1).split(1), strict=True):
            colours, scale = frame[:, : upscale_model.input_channels], upscale_model.scale
            whole = comfy.utils.tiled_scale(
                colours, enlarged, **sizes, upscale_amount=scale, output_device=output.device
            )
            target[:, :3] = whole.clamp_(0, 1)
            del whole
            if target.shape[1] == 4:  # as today's stock does
                alpha = frame[:, 3:].to(target)
                target[:, 3:] = comfy.utils.common_upscale(alpha, *target.shape[:1:-1], "bilinear", "disabled")
    return edge


@contextmanager
def _showing_progress(network: nn.Module, tiles: int) -> Iterator[Callable[[], None]]:
    """A tile takes seconds, so each layer reports, and meets Cancel. Yields what to call after a tile."""
    layers = (
        [] if has_compiled_parts(network) else [x for x in network.modules() if isinstance(x, nn.Conv2d | nn.Linear)]
    )
    report, done, within = progress_reporter(), 0, 0

    def before_layer(*given: object) -> None:
        nonlocal within
        report((done + min(1, within / len(layers))) / tiles)
        within += 1

    def after_tile() -> None:
        nonlocal done, within
        done, within = done + 1, 0
        report(done / tiles)

    with ExitStack() as undo:
        for layer in layers:
            undo.enter_context(layer.register_forward_pre_hook(before_layer))
        yield after_tile


@contextmanager
def _loaded(run: Run, upscale_model: Any, wanted: float) -> Iterator[None]:
    """The oldest hosts give an upscale model no patcher, and keep it on the device for one run."""
    if patcher := getattr(upscale_model, "patcher", None):
        management.load_models_gpu([patcher], memory_required=wanted, force_full_load=True)
        run.refresh()
        yield
        return
    management.free_memory(wanted + management.module_size(upscale_model.model), run.device)
    upscale_model.to(run.device)
    try:
        run.refresh()
        yield
    finally:
        upscale_model.to("cpu")
