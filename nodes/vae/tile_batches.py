"""MiniMax H3's decoder takes one tile at a time. Tiles do not see each other, so several may pass it together."""

import math
from collections.abc import Callable
from itertools import product
from typing import Any

import torch
from torch import Tensor

_HOME = "comfy.ldm.minimax.vae"
_WIDTHS_HELD = 18
"""At its peak a block holds this many times its width for each token."""
MOST_TILES = 4


def is_h3(model: Any) -> bool:
    """Whether it is H3's VAE, whose own tiles define its output."""
    return type(model).__module__ == _HOME


def decodes_in_tiles(model: Any) -> bool:
    """Whether it is H3's VAE, with the parts that `TileBatches` relies on."""
    parts = ("_decode_pixels", "tiled_decode", "split_tiles", "tokens_chunk_size", "token_drop", "vae_ratio")
    own = is_h3(model) and not vars(model).keys() & {"_decode_pixels", "tiled_decode"}
    return own and all(hasattr(model, name) for name in parts) and hasattr(model.decoder, "x_embedder")


class TileBatches:
    """Attaches to a private copy of the model. Stock's own code still cuts the tiles and blends them."""

    def __init__(self, model: Any, latent: Tensor, spare_bytes: float, on_progress: Callable[[float], None]) -> None:
        """Tiles beyond the first of a batch may take `spare_bytes` in all."""
        self._model, self._spare, self._on_progress = model, spare_bytes, on_progress
        self._one, self._all = model._decode_pixels, model.tiled_decode
        model._decode_pixels, model.tiled_decode = self._decode, self._decode_tiled
        chunks = math.ceil((latent.shape[-3] + model.token_drop) / model.tokens_chunk_size) - (model.token_drop > 0)
        self._total, self._done = len(latent) * max(1, chunks) * len(self._tiles(latent)), 0
        self._coming: list[Tensor] = []
        self._ready: list[Tensor] = []
        self.most = 1
        """The tiles of the largest batch."""

    def detach(self) -> None:
        """So that no cycle keeps the copy alive."""
        del self._model._decode_pixels, self._model.tiled_decode
        self._coming, self._ready = [], []

    def _tiles(self, z: Tensor) -> list[Tensor]:
        ratio = self._model.vae_ratio
        rows, columns = (zip(*self._model.split_tiles(edge * ratio)[:2], strict=True) for edge in z.shape[-2:])
        return [
            z[..., top // ratio : (top + height) // ratio, left // ratio : (left + width) // ratio]
            for (top, height), (left, width) in product(rows, columns)
        ]

    def _decode_tiled(self, z: Tensor, *args: Any, **options: Any) -> Any:
        self._coming, self._ready = self._tiles(z), []
        return self._all(z, *args, **options)

    def _decode(self, tile: Tensor, *args: Any, **options: Any) -> Tensor:
        self._on_progress(min(1.0, self._done / self._total))
        self._done += len(tile)
        if args or options or not (self._coming and _is_same_view(self._coming[0], tile)):  # a newer host batches
            self._coming, self._ready = [], []
            result: Tensor = self._one(tile, *args, **options)
            return result
        if not self._ready:
            each = tile[:, 0].numel() * self._model.decoder.x_embedder.out_features * _WIDTHS_HELD * tile.itemsize
            batch = self._coming[: min(MOST_TILES, 1 + int(self._spare // each))]
            self.most = max(self.most, len(batch))
            self._ready = list(self._one(torch.cat(batch) if len(batch) > 1 else tile).chunk(len(batch)))
        del self._coming[0]
        return self._ready.pop(0)


def _is_same_view(a: Tensor, b: Tensor) -> bool:
    alike = (a.shape, a.stride(), a.storage_offset()) == (b.shape, b.stride(), b.storage_offset())
    return alike and a.untyped_storage() is b.untyped_storage()
