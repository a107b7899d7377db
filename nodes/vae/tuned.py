"""A VAE whose own methods use the engine, so that every node that is given it gains."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import comfy.sd
from torch import Tensor

from ...rocm_ninodes.vae.plan import MIN_TILE
from ..run import perform
from . import route
from .stock import Tiles


class TunedVAE(comfy.sd.VAE):
    """Shares the model and the patcher of the VAE that it is made from, and leaves that VAE as it is."""

    def __init__(self, vae: Any, precision: str = "auto", tile_size: int = 0) -> None:
        self.__dict__.update(vars(vae))
        self.ninodes_settings = (precision, tile_size)

    def decode(self, samples_in: Tensor, vae_options: dict[str, Any] | None = None) -> Tensor:
        """As stock's. `vae_options` belong to models that the engine does not compute, so stock gets those calls."""
        if vae_options:
            pixels: Tensor = untune(self)[0].decode(samples_in, vae_options)
            return pixels
        return self._perform(route.decode, Tiles(), latent=samples_in)

    def encode(self, pixel_samples: Tensor) -> Tensor:
        """As stock's."""
        return self._perform(route.encode, Tiles(), pixels=pixel_samples)

    def decode_tiled(self, samples: Tensor, *sizes: int | None, **named: int | None) -> Tensor:
        """As stock's, with sizes in latent units, but equal to the untiled result where the engine runs."""
        return self._perform(route.decode, _tiles(sizes, named, self.spacial_compression_decode()), latent=samples)

    def encode_tiled(self, pixel_samples: Tensor, *sizes: int | None, **named: int | None) -> Tensor:
        """As stock's, with sizes in pixels and frames, but equal to the untiled result where the engine runs."""
        return self._perform(route.encode, _tiles(sizes, named, 1), pixels=pixel_samples)

    def _perform(self, work: Callable[..., Tensor], tiles: Tiles, **tensor: Tensor) -> Tensor:
        vae, precision, tile_size = untune(self)
        tiles = replace(tiles, size=tiles.size or tile_size)
        name = f"NinodesTuneVAE.{work.__name__}"
        return perform(name, vae.device, work, vae=vae, precision=precision, tiles=tiles, **tensor)


def untune(vae: Any, precision: str = "auto", tile_size: int = 0) -> tuple[Any, str, int]:
    """The plain VAE behind a tuned one, and the settings in force: those given, or where automatic the VAE's own."""
    if type(vae) is not TunedVAE:
        return vae, precision, tile_size
    plain = object.__new__(comfy.sd.VAE)
    vars(plain).update(vars(vae))  # with whatever a later node has set on the tuned one
    own_precision, own_tile_size = vars(plain).pop("ninodes_settings")
    return plain, own_precision if precision == "auto" else precision, tile_size or own_tile_size


def _tiles(sizes: Sequence[int | None], named: Mapping[str, int | None], scale: int) -> Tiles:
    given = dict(zip(("tile_x", "tile_y", "overlap", "tile_t", "overlap_t"), sizes, strict=False)) | dict(named)
    arguments = {name: value for name, value in given.items() if value is not None}
    size = max(arguments.get("tile_x", 0), arguments.get("tile_y", 0)) * scale
    return Tiles(max(size, MIN_TILE) if size else 0, arguments=arguments)
