"""The demo's main part: a real photograph through a trained VAE, by stock in tiles, by stock whole, and by us."""

import argparse
import shutil
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from rocm_ninodes.accuracy import LEVELS, error_of, in_levels
from rocm_ninodes.bench.runner import machine_facts, run_once
from rocm_ninodes.cli import add_host_options
from rocm_ninodes.commands.server import Host, Server, Workflow, serve
from rocm_ninodes.errors import NinodesError
from rocm_ninodes.log import size_text
from rocm_ninodes.workflows.building import node

from . import trained

_GAIN, _PANEL, _GAP, _LINE = 20, 384, 12, 22
_WHOLE = "Stock, whole"


class Panel(NamedTuple):
    """One decode."""

    pixels: Tensor
    record: dict[str, Any]


def workflows(edge: int) -> dict[str, Workflow]:
    """All decode the latent that our node has encoded. Each side has its own loader."""
    shared = {
        "ours": node("NinodesVAELoader", vae_name=trained.NAME),
        "stock": node("VAELoader", vae_name=trained.NAME),
        "photo": node("LoadImage", image=trained.PHOTO.name),
        "sized": node(
            "ImageScale", image=["photo", 0], upscale_method="lanczos", width=edge, height=edge, crop="disabled"
        ),
        "encode": node("NinodesVAEEncode", pixels=["sized", 0], vae=["ours", 0]),
    }
    tiles = {"tile_size": max(64, edge // 2), "overlap": 64, "temporal_size": 64, "temporal_overlap": 8}
    decodes = {
        "Stock, in tiles": node("VAEDecodeTiled", samples=["encode", 0], vae=["stock", 0], **tiles),
        _WHOLE: node("VAEDecode", samples=["encode", 0], vae=["stock", 0]),
        "ROCm Ninodes": node("NinodesVAEDecode", samples=["encode", 0], vae=["ours", 0]),
    }
    return {label: {**shared, "decode": decode} for label, decode in decodes.items()}


def decode(server: Server, workflow: Workflow) -> Panel:
    """Run one of `workflows`."""
    probed = run_once(server, workflow, ["decode"], "keep")[0]["decode"]
    pixels = probed.result()
    assert pixels is not None
    return Panel(pixels[0], probed.record)


def captions(label: str, panels: dict[str, Panel]) -> list[str]:
    """Its name, its cost, and its difference."""
    own, whole = panels[label], panels[_WHOLE]
    cost = f"{own.record['seconds']:.1f} s, {size_text(own.record['peak_bytes'])} of memory"
    if label == _WHOLE:
        return [label, cost, "The reference"]
    return [label, cost, f"Off by up to {in_levels(error_of(own.pixels, whole.pixels).largest)}"]


def sheet(panels: dict[str, Panel], footer: list[str]) -> Image.Image:
    """The pictures in a row, and under each its enlarged difference from stock's whole one."""
    step, second_row = _PANEL + _GAP, 3 * _LINE + _PANEL + 2 * _GAP
    image = Image.new(
        "RGB", (len(panels) * step + _GAP, second_row + _PANEL + (1 + len(footer)) * _LINE + 2 * _GAP), "white"
    )
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(16)
    for index, (label, panel) in enumerate(panels.items()):
        left, apart = _GAP + index * step, (panel.pixels - panels[_WHOLE].pixels).abs() * _GAIN
        name, cost, closeness = captions(label, panels)
        for top, text in ((_GAP, name), (_GAP + _LINE, cost), (second_row, closeness)):
            draw.text((left, top), text, "black", ImageFont.load_default(20) if text == name else font)
        for top, pixels in ((_GAP + 2 * _LINE + 4, panel.pixels), (second_row + _LINE, apart)):
            shown = Image.fromarray(pixels.clamp(0, 1).mul(LEVELS).round().byte().numpy())
            image.paste(shown.resize((_PANEL, _PANEL), Image.Resampling.LANCZOS), (left, top))
    for index, text in enumerate(footer):
        draw.text((_GAP, second_row + _LINE + _PANEL + _GAP + index * _LINE), text, "#444", font)
    return image


def main() -> int:
    """Print progress and the figures, and write photo.png."""
    parser = argparse.ArgumentParser(prog="python -m tools.demo")
    add_host_options(parser)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--size", choices=("auto", "full", "small", "tiny"), default="auto")
    arguments, started = parser.parse_args(), time.monotonic()

    def say(text: str) -> None:
        print(f"[{time.monotonic() - started:3.0f} s] {text}", flush=True)

    edge = {"small": 256, "tiny": 64}.get(arguments.size, 512)
    try:
        say(f"Getting {trained.REPOSITORY} (335 MB, once) and starting ComfyUI")
        trained.fetch(arguments.models)
        with serve(Host(arguments.comfyui, arguments.python, arguments.flag), [arguments.models]) as server:
            (server.folder / "input").mkdir(exist_ok=True)
            shutil.copy(trained.PHOTO, server.folder / "input")
            facts, jobs, panels = machine_facts(server), workflows(edge), {}
            say("1 of 4: encoding the photograph, and a first decode, which holds our one-time races")
            decode(server, jobs["ROCm Ninodes"])
            for number, (label, workflow) in enumerate(jobs.items(), 2):
                say(f"{number} of 4: {label}")
                panels[label] = decode(server, workflow)
    except (NinodesError, OSError) as error:
        sys.exit(f"The demo could not run: {error}")
    device = f"{facts['device']}, {facts['threads']} threads" if facts["kind"] == "cpu" else facts["device"]
    footer = [
        f"Lower row: the difference from stock's whole decode, {_GAIN} times enlarged. {trained.CREDIT}.",
        f"One run each at {edge}x{edge} on {device}, with the trained {trained.REPOSITORY}; "
        f"stock in {facts['stock_vae_dtype']}.",
    ]
    arguments.out.mkdir(parents=True, exist_ok=True)
    sheet(panels, footer).save(arguments.out / "photo.png")
    print("", *("{}: {}. {}.".format(*captions(label, panels)) for label in panels), footer[1], sep="\n")
    say(f"Look at {arguments.out / 'photo.png'}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
