"""A VAE whose own methods use the engine, so that every node that is given it gains."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import comfy.sd
import torch
from torch import Tensor

from ...rocm_ninodes.records.outcome import Role
from ...rocm_ninodes.vae.plan import MIN_TILE
from ..host.patchers import stand_in
from ..host.vae_structure import METHODS, has_methods_of
from ..run.fallback import or_stock
from ..run.running import Run, perform
from . import route
from .stock import Tiles


class TunedVAE(comfy.sd.VAE):
    """Other packs may copy it, subclass it or wrap its methods, as they may stock's."""

    ninodes_settings = ("auto", 0)
    """The precision and the tile size."""
    ninodes_saved_dtype: torch.dtype | None = None
    """Under the switch, the dtype in which stock's loader would have kept it."""

    def get_sd(self) -> dict[str, Tensor]:
        """The weights as stock would save them."""
        weights: dict[str, Tensor] = super().get_sd()
        if (dtype := self.ninodes_saved_dtype) in (None, self.vae_dtype):
            return weights
        return {name: value.to(dtype) if value.is_floating_point() else value for name, value in weights.items()}

    def decode(self, samples_in: Tensor, vae_options: dict[str, Any] | None = None) -> Tensor:
        """As stock's. `vae_options` belong to models that the engine does not compute, so stock gets those calls."""
        if vae_options:
            pixels: Tensor = _plain(self).decode(samples_in, vae_options)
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
        vae = _plain(self)
        precision, tile_size = self.ninodes_settings
        role: Role = "decode" if work is route.decode else "encode"
        method = getattr(vae, role if tiles.arguments is None else f"{role}_tiled")
        stocks = partial(method, *tensor.values(), **tiles.arguments or {})

        def guarded(run: Run, **inputs: Any) -> Tensor:
            return or_stock(run, partial(work, run, **inputs), stocks)

        inputs = {"vae": vae, "precision": precision, "tiles": replace(tiles, size=tiles.size or tile_size), **tensor}
        return perform(f"NinodesTuneVAE.{role}", role, vae.device, guarded, **inputs)


def tune(vae: Any, precision: str = "auto", tile_size: int = 0) -> Any:
    """A VAE that shares the model and the patcher of a plain one, which stays as it is."""
    tuned: Any = object.__new__(tuned_kind(vae))
    vars(tuned).update(_attributes(vae), ninodes_settings=(precision, tile_size))
    return tuned


def tuned_kind(vae: Any) -> type:
    """The class of a VAE, with our four methods."""
    if (kind := type(vae)) is comfy.sd.VAE:
        return TunedVAE
    bases = (kind,) if isinstance(vae, TunedVAE) else (TunedVAE, kind)
    return type(kind.__name__, bases, {name: getattr(TunedVAE, name) for name in METHODS})


def untune(vae: Any, precision: str = "auto", tile_size: int = 0) -> tuple[Any, str, int]:
    """The plain VAE behind a tuned one, and the settings in force: those given, or where automatic the VAE's own.

    One whose methods another pack has wrapped stays as it is, so that the wrappers run.
    """
    if not isinstance(vae, TunedVAE) or not has_methods_of(vae, __name__):
        return vae, precision, tile_size
    own_precision, own_tile_size = vae.ninodes_settings
    return _plain(vae), own_precision if precision == "auto" else precision, tile_size or own_tile_size


def _plain(vae: TunedVAE) -> Any:
    """With stock's four methods in place of ours and of any wrapper around ours, which has run already."""
    kind: Any = comfy.sd.VAE
    if type(vae) is not TunedVAE:
        below = super(TunedVAE, type(vae))
        kind = type(type(vae).__name__, (type(vae),), {name: getattr(below, name) for name in METHODS})
    if vars(vae).keys().isdisjoint(METHODS):
        return stand_in(vae, kind)
    plain = object.__new__(kind)
    vars(plain).update(_attributes(vae))
    return plain


def _attributes(vae: Any) -> dict[str, Any]:
    """With whatever a later node has set."""
    return {name: value for name, value in vars(vae).items() if name not in (*METHODS, "ninodes_settings")}


def _tiles(sizes: Sequence[int | None], named: Mapping[str, int | None], scale: int) -> Tiles:
    given = dict(zip(("tile_x", "tile_y", "overlap", "tile_t", "overlap_t"), sizes, strict=False)) | dict(named)
    arguments = {name: value for name, value in given.items() if value is not None}
    size = max(arguments.get("tile_x", 0), arguments.get("tile_y", 0)) * scale
    return Tiles(max(size, MIN_TILE) if size else 0, arguments=arguments)
