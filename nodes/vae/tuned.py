"""A VAE whose own methods use the engine, so that every node that is given it gains."""

from collections.abc import Callable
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

    def decode_tiled(
        self,
        samples: Tensor,
        tile_x: int | None = None,
        tile_y: int | None = None,
        overlap: int | None = None,
        tile_t: int | None = None,
        overlap_t: int | None = None,
    ) -> Tensor:
        """As stock's, with sizes in latent units, but equal to the untiled result."""
        scales = self.spacial_compression_decode(), self.temporal_compression_decode() or 1
        tiles = _tiles(tile_x, tile_y, overlap, tile_t, overlap_t, *scales)
        return self._perform(route.decode, tiles, latent=samples)

    def encode_tiled(
        self,
        pixel_samples: Tensor,
        tile_x: int | None = None,
        tile_y: int | None = None,
        overlap: int | None = None,
        tile_t: int | None = None,
        overlap_t: int | None = None,
    ) -> Tensor:
        """As stock's, with sizes in pixels and frames, but equal to the untiled result."""
        tiles = _tiles(tile_x, tile_y, overlap, tile_t, overlap_t, 1, 1)
        return self._perform(route.encode, tiles, pixels=pixel_samples)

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


def _tiles(
    width: int | None,
    height: int | None,
    overlap: int | None,
    frames: int | None,
    frame_overlap: int | None,
    scale: int,
    frame_scale: int,
) -> Tiles:
    default, size = Tiles(), max(width or 0, height or 0) * scale
    return Tiles(
        max(size, MIN_TILE) if size else 0,
        default.overlap if overlap is None else overlap * scale,
        default.frames if frames is None else frames * frame_scale,
        default.frame_overlap if frame_overlap is None else frame_overlap * frame_scale,
        always=size > 0,
    )
