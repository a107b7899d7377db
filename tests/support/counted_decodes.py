"""Full-size decodes by the real nodes on the simulated gfx1151, with shapes only."""

import gc
import json
import os
import sys
from typing import NamedTuple
from unittest import mock

import simulated_gpu
import torch
from comfy_host import call, latent, management, pack, seeded
from places import ROOT

from rocm_ninodes.bench.results import worse_counts
from rocm_ninodes.text import table

COUNTS = ROOT / "benchmarks" / "counts.json"
DECODES = {
    "Flux 1024x1024": ("seeded_flux_vae.safetensors", (1, 16, 128, 128)),
    "WAN 2.1 320x320x17": ("seeded_wan_vae.safetensors", (1, 16, 5, 40, 40)),
}
LARGE = {
    "LTX-2.3 768x512x49": ("seeded_ltx23_vae.safetensors", (1, 128, 7, 16, 24)),
    "HunyuanVideo 1.5 640x368x17": ("seeded_hunyuan15_vae.safetensors", (1, 32, 5, 23, 40)),
}


class Figures(NamedTuple):
    seconds: float
    operators: int
    waits: int
    flops: float
    moved: float


def warm_decode(decode, precision=None, kernels="auto", loader="NinodesVAELoader"):
    """By stock's nodes if no precision is given. The first decode holds the races, which the paper clock decides."""
    management.unload_all_models(), gc.collect()
    name, shape = (DECODES | LARGE).get(decode, decode)
    vae = call(loader if precision else "VAELoader", vae_name=name)
    node, options = ("NinodesVAEDecode", {"precision": precision}) if precision else ("VAEDecode", {})
    with mock.patch.dict(
        os.environ, ROCM_NINODES_KERNELS="off", ROCM_NINODES_SMALL_PICTURE="0"
    ):  # what is checked once needs real values
        call(node, samples=latent(*shape[:2], *[1] * (len(shape) - 2)), vae=vae, **options)
    # The race against stock loads the weights again, which shapes alone cannot do.
    alone = mock.patch.object(pack("nodes.vae.exact"), "benchmark_against_stock", return_value=None)
    with simulated_gpu.switched(shapes_only=True), mock.patch.dict(os.environ, ROCM_NINODES_KERNELS=kernels), alone:
        for _ in range(2):
            with simulated_gpu.counted() as count:
                call(node, samples=latent(*shape), vae=vae, **options)
    return count


def warm_h3(node, layers=36, shape=(1, 24, 12, 30, 54)):
    """MiniMax H3's decode at its real width. One layer's weights stand for all."""
    management.unload_all_models(), gc.collect()
    vae = seeded.h3_vae(32, 1)
    blocks = vae.first_stage_model.decoder.transformer_blocks
    blocks.extend([blocks[0]] * (layers - 1))
    management.load_models_gpu([vae.patcher])
    with simulated_gpu.switched(shapes_only=True):
        for given in (latent(1, 24, 7, 16, 30), latent(*shape)):
            with simulated_gpu.counted() as count:
                call(node, samples=given, vae=vae)
    return count


def figures(count):
    flops, moved = (sum(getattr(step, name) for step in count.steps) for name in ("flops", "moved"))
    return Figures(count.seconds, count.operators.total(), count.waits.total(), flops, moved)


def check_counts(name, found):
    """The gate on counts: none may be over 5% above its record. RECORD_COUNTS=1 writes the record instead."""
    counts = {"operations": found.operators, "bytes": found.moved, "flops": found.flops, "waits": found.waits}
    record = json.loads(COUNTS.read_bytes())
    if os.environ.get("RECORD_COUNTS"):
        record["counts"][name] = counts
        COUNTS.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
    assert worse_counts(record["counts"][name], counts) == []


def _in_the_cache():
    """The paper clock knows no cache, so this candidate never wins by itself."""
    blocks, cached = (
        pack("rocm_ninodes.operations.convolution.blocks"),
        pack("rocm_ninodes.operations.convolution.fused").CANDIDATES[-1],
    )

    def choose(ws, conv, pixels, raced=blocks.choose_convolution):
        return raced(ws, conv, pixels) if cached.objection(ws, conv) else cached

    return mock.patch.object(blocks, "choose_convolution", choose)


def _rows(decode, found):
    """Stock comes first."""
    stock = next(iter(found.values()))
    for way, each in found.items():
        counts = (each.operators, each.waits, f"{each.flops / 1e12:.1f}", f"{each.moved / 2**30:.0f}")
        yield [decode, way, *map(str, counts), f"{each.seconds:.2f} s", f"{stock.seconds / each.seconds:.2f}"]


def main():
    rows = []
    for decode in (each for each in DECODES | LARGE if each.startswith(tuple(sys.argv[1:]) or "")):
        stock = figures(warm_decode(decode))
        found = {"stock, bf16": stock} | {way: figures(warm_decode(decode, way)) for way in ("auto", "mixed")}
        if decode in DECODES:
            found["bf16"] = figures(warm_decode(decode, "bf16"))
            found |= {
                f"{way}, no kernels": figures(warm_decode(decode, way, "off")) for way in ("auto", "mixed", "bf16")
            }
            found["auto, stock's loader"] = figures(warm_decode(decode, "auto", loader="VAELoader"))
            with _in_the_cache():
                found["auto, blocks in the cache"] = figures(warm_decode(decode, "auto"))
        rows += _rows(decode, found)
    if "MiniMax H3".startswith(tuple(sys.argv[1:]) or ""):
        stock, ours = (warm_h3(node) for node in ("VAEDecode", "NinodesVAEDecode"))
        rows += _rows("MiniMax H3 864x480x39", {"stock, fp16": figures(stock), "auto": figures(ours)})
        print(f"H3's peak memory besides its weights is {ours.peak_bytes / stock.peak_bytes:.2f} of stock's.")
    print(table(("decode", "way", "operators", "waits", "TFLOP", "GB moved", "on paper", "times as fast"), rows))


if __name__ == "__main__":
    with torch.inference_mode():
        main()
