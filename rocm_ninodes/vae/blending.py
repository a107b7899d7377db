"""Tile sizes for stock's own tiled code, which blends overlapping tiles and so is not exact."""

from ..policy import AUTO_TILES, Policy
from ..records.journal import decision

_SMALL_TILES = (512, 384, 256, 128)


@decision("stock tiles")
def stock_tile(policy: Policy, estimate: float, pixels: int, output_bytes: int, asked: int, short: bool) -> int:
    """The tile edge for frames of `pixels` that stock estimates at `estimate` bytes, or 0 for no tiles.

    An edge that the user `asked` for is kept unless memory is known to be `short`. Otherwise it is the largest whose
    share of the estimate fits. Raises if even the output does not fit. Captures of 0.1.0 hold this decision.
    """
    room = policy.room(output_bytes)
    if not short and (asked or estimate <= room):
        return asked
    tiles = [*AUTO_TILES, *_SMALL_TILES]
    if asked:
        tiles = [asked, *(tile for tile in tiles if tile < asked)]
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
