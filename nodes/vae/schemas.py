"""The nodes that take a VAE."""

from operator import itemgetter
from typing import Any

from comfy_api.latest import io
from torch import Tensor

from ...rocm_ninodes.errors import UnsupportedError
from ...rocm_ninodes.policy import AUTO_TILES, requested_vae_dtype
from ...rocm_ninodes.records.outcome import Role
from ...rocm_ninodes.vae.plan import check_tile_size
from ...rocm_ninodes.workflows.twins import PREFIX
from ..host import needs
from ..host.vae_structure import is_customised, recognise
from ..run.fallback import unless_changed
from ..run.running import Run, perform
from ..schema import Node, node_schema, vae_precision_input
from . import route
from .stock import Tiles
from .tuned import tune, untune

_PRECISION = "How finely it calculates. auto suits nearly everyone. A black picture is made again in fp32."
_PROBLEMS = ["black image", "black picture", "out of memory", "seams", "slow", "faster"]
_FALLBACK_ONLY = "Matters only for a VAE that is left to stock's blended tiles: "


def _decode_inputs() -> list[Any]:
    return [
        io.Latent.Input("samples", tooltip="The latent to decode."),
        io.Vae.Input("vae", tooltip="The VAE of the model that made the latent."),
    ]


def _image_output() -> io.Image.Output:
    return io.Image.Output(tooltip="The pictures. A video gives all its frames as one batch.")


def _tile_size_input() -> io.Int.Input:
    tooltip = (
        "The width, in pixels, of the area that is worked on at once. Smaller takes less memory, and gives the same "
        f"picture. 0 picks {min(AUTO_TILES)} to {max(AUTO_TILES)} from the free memory."
    )
    return io.Int.Input("tile_size", default=0, min=0, max=4096, step=32, optional=True, tooltip=tooltip)


def _tiling_inputs(tile_step: int) -> list[Any]:
    sizes = [
        ("tile_size", 512, 64, tile_step, "The width, in pixels, of the area that is worked on at once."),
        ("overlap", 64, 0, 32, _FALLBACK_ONLY + "the pixels that neighbouring tiles share."),
        ("temporal_size", 64, 8, 4, _FALLBACK_ONLY + "the frames of a video that are worked on together."),
        ("temporal_overlap", 8, 4, 4, _FALLBACK_ONLY + "the frames that neighbouring chunks share."),
    ]
    return [
        io.Int.Input(name, default=default, min=least, max=4096, step=step, advanced=True, tooltip=tooltip)
        for name, default, least, step, tooltip in sizes
    ]


def _encode_inputs() -> list[Any]:
    return [
        io.Image.Input("pixels", tooltip="The pictures to encode. A video VAE takes them as the frames of one clip."),
        io.Vae.Input("vae", tooltip="The VAE of the model that will use the latent."),
    ]


def _encode(run: Run, pixels: Tensor, vae: Any, precision: str, tile_size: int, **blending: int) -> dict[str, Any]:
    """`[B, H, W, C]` to a latent."""
    check_tile_size(tile_size)
    vae, precision, tile_size = untune(vae, precision, tile_size)
    tiles = Tiles(tile_size)
    if blending:
        in_time = {"tile_t": blending["temporal_size"], "overlap_t": blending["temporal_overlap"]}
        in_space = {"tile_x": tile_size, "tile_y": tile_size, "overlap": blending["overlap"]}
        tiles = Tiles(tile_size, arguments=in_space | in_time)
    return {"samples": route.encode(run, vae, pixels, precision, tiles)}


def _decode(run: Run, samples: dict[str, Any], vae: Any, precision: str, tile_size: int, **blending: int) -> Tensor:
    """A latent to `[B, H, W, C]`, or `[B*T, H, W, C]` for video."""
    check_tile_size(tile_size)
    vae, precision, tile_size = untune(vae, precision, tile_size)
    tiles = Tiles(tile_size)
    if blending:
        tiles = Tiles(tile_size, blending["overlap"], blending["temporal_size"], blending["temporal_overlap"], True)
    images = route.decode(run, vae, samples["samples"], precision, tiles)
    return images.flatten(0, 1) if images.ndim == 5 else images


def _tune(run: Run, vae: Any, precision: str, tile_size: int) -> Any:
    route.require_vae(vae)
    requested_vae_dtype(precision)
    check_tile_size(tile_size)
    plain, precision, tile_size = untune(vae, precision, tile_size)
    if is_customised(plain):
        reason = needs.VAE.lack or "this VAE comes from another pack, whose own decode and encode stay in use"
        run.leave_to_stock("VAE passed on unchanged", reason)
        run.warn(f"{reason}.")
        return vae
    routes = []
    for direction in ("decode", "encode"):
        try:
            routes.append(f"our {recognise(plain, direction)}")
        except UnsupportedError as reason:
            routes.append(f"stock {direction}, because {reason}")
    run.outcome.work = " and ".join(routes)
    return tune(plain, precision, tile_size)


class _Coder(Node):
    @classmethod
    def execute(cls, precision: str = "auto", tile_size: int = 0, **inputs: Any) -> io.NodeOutput:
        name, device = cls.define_schema().node_id, getattr(inputs["vae"], "device", None)
        role: Role = "decode" if "samples" in inputs else "encode"
        work = unless_changed(name.removeprefix(PREFIX), _decode if role == "decode" else _encode, itemgetter(0))
        return io.NodeOutput(perform(name, role, device, work, **inputs, precision=precision, tile_size=tile_size))


class NinodesVAEDecode(_Coder):
    """Stock's VAEDecode on the engine."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return node_schema(
            "VAEDecode",
            "VAE Decode",
            "Decodes a latent to the same picture as VAE Decode, sooner and in less memory.",
            [*_decode_inputs(), vae_precision_input(_PRECISION), _tile_size_input()],
            [_image_output()],
            ["decode latent", "latent to image", *_PROBLEMS],
        )


class NinodesVAEDecodeTiled(_Coder):
    """Stock's VAEDecodeTiled on the engine."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return node_schema(
            "VAEDecodeTiled",
            "VAE Decode (Tiled)",
            "Decodes with no seams or flicker for SD, Flux, WAN, Qwen-Image, LTX-2 and HunyuanVideo 1.5. "
            "Other VAEs get stock's blended tiles.",
            [*_decode_inputs(), *_tiling_inputs(32), vae_precision_input(_PRECISION)],
            [_image_output()],
            ["tiled decode", "decode video", *_PROBLEMS],
        )


class NinodesVAEEncode(_Coder):
    """Stock's VAEEncode on the engine."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return node_schema(
            "VAEEncode",
            "VAE Encode",
            "Encodes pictures or a clip to the same latent as VAE Encode, sooner and in less memory.",
            [*_encode_inputs(), vae_precision_input(_PRECISION), _tile_size_input()],
            [io.Latent.Output(tooltip="The latent, for a sampler.")],
            ["encode image", "image to latent", "out of memory"],
        )


class NinodesVAEEncodeTiled(_Coder):
    """Stock's VAEEncodeTiled on the engine."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return node_schema(
            "VAEEncodeTiled",
            "VAE Encode (Tiled)",
            "Encodes with no seams for SD, Flux, WAN, Qwen-Image, LTX-2 and HunyuanVideo 1.5. "
            "Other VAEs get stock's blended tiles.",
            [*_encode_inputs(), *_tiling_inputs(64), vae_precision_input(_PRECISION)],
            [io.Latent.Output(tooltip="The latent, for a sampler.")],
            ["tiled encode", "encode video", "out of memory", "seams"],
        )


class NinodesTuneVAE(Node):
    """Gives the engine to every node that takes a VAE."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return node_schema(
            "TuneVAE",
            "Tune VAE",
            "Makes any node that takes this VAE decode and encode as the ROCm nodes do: sooner, and with no seams.",
            [
                io.Vae.Input("vae", tooltip="The VAE to tune. It stays as it is."),
                vae_precision_input(_PRECISION),
                _tile_size_input(),
            ],
            [io.Vae.Output(tooltip="The tuned VAE. It shares the original's weights.")],
            ["faster vae", "vae encode", *_PROBLEMS],
        )

    @classmethod
    def execute(cls, vae: Any, precision: str = "auto", tile_size: int = 0) -> io.NodeOutput:
        return io.NodeOutput(
            perform("NinodesTuneVAE", "setup", None, _tune, vae=vae, precision=precision, tile_size=tile_size)
        )
