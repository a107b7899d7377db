"""What the switch gives to nodes that run an upscale model by themselves."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch import Tensor

from ...rocm_ninodes.device.flags import strict_math
from ..host import needs
from ..host.patchers import stand_in
from ..run.operations import convolutions_for, note_convolutions, races_layers
from ..run.running import Run, current_run, perform
from .tiles import Tiles, is_spandrels


def tune_upscaler(value: Any) -> Any:
    """One of spandrel's image models that stands in for the plain one. Anything else is left as it is."""
    kind: Any = type(value)
    if needs.UPSCALING.lack or not is_spandrels(kind):
        return value
    return stand_in(value, _tuned_kind(kind))


@cache
def _tuned_kind(kind: type) -> type:
    """Made here, because ComfyUI also runs without spandrel."""

    def call(self: Any, image: Tensor) -> Tensor:
        plain = partial(kind.__call__, self)
        if (outer := current_run()) is not None and outer.outcome.role == "upscale":
            return plain(image)  # type: ignore[no-any-return]

        def work(run: Run, image: Tensor) -> Tensor:
            tiles = Tiles(run, self.model, plain, "auto")
            result = tiles(image)
            tiles.conclude()
            run.outcome.work = f"{self.architecture.name} x{self.scale} of a tile, {list(image.shape)}"
            return result

        return perform("NinodesImageUpscaleWithModel.tile", "upscale", image.device, work, image=image)

    return type("TunedUpscaleModel", (kind,), {"__call__": call, "__module__": __name__})


def upscale_latent(name: str, method: Callable[..., Any], inputs: dict[str, Any]) -> Any:
    """Stock's node `name`, which enlarges a latent with a model."""
    results = []

    def work(run: Run) -> None:
        run.outcome.work = f"{name} of {list(inputs['samples']['samples'].shape)}"
        if not races_layers(run):
            results.append(method(**inputs))
            return
        with strict_math(), (service := convolutions_for(run)):
            results.append(method(**inputs))
        note_convolutions(run.outcome, service)
        (latent,) = getattr(results[0], "args", results[0])
        if service.uses:
            latent["samples"] = latent["samples"].contiguous()

    perform("NinodesImageUpscaleWithModel.latent", "upscale", None, work)
    return results[0]
