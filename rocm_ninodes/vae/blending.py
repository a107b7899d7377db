"""Tile sizes for stock's own tiled code, which blends overlapping tiles and so is not exact."""

from ..policy import AUTO_TILES

_SMALL_TILES = (512, 384, 256, 128)


def blend_tile(estimate: float, pixels: int, room: int, largest: int = 0) -> int:
    """The largest tile edge whose share of stock's memory `estimate` for `pixels` fits `room`, else the smallest.

    It is `largest` or less, if that is given.
    """
    tiles = [tile for tile in (*AUTO_TILES, *_SMALL_TILES) if not largest or tile < largest]
    if largest:
        tiles.insert(0, largest)
    return next((tile for tile in tiles if estimate * min(1, tile**2 / pixels) <= room), tiles[-1])


def blend_arguments(
    tile: int, overlap: int, frames: int, frame_overlap: int, scale: int, frame_scale: int | None
) -> dict[str, int | None]:
    """Sizes in pixels and frames as the arguments of `VAE.decode_tiled`, in latent units.

    They are stock's values wherever stock's work, and always leave each tile a step to advance by.
    """
    size = max(2, tile // scale)
    arguments: dict[str, int | None] = {"tile_x": size, "tile_y": size, "overlap": min(overlap, tile // 4) // scale}
    if frame_scale is None:
        return arguments
    length = max(2, frames // frame_scale)
    shared = frame_overlap // 2 if frames < 2 * frame_overlap else frame_overlap
    return {**arguments, "tile_t": length, "overlap_t": max(1, min(length // 2, shared // frame_scale))}
