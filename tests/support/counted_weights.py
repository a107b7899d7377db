"""What kept weights save on gfx1151, on the paper clock, with shapes only."""

import logging
from functools import partial

import quantized
import simulated_gpu
import torch
from comfy_host import pack
from counted_models import MODELS, empty_chip, in_seconds, seconds_of
from simulated_gpu import GPU

from rocm_ninodes.log import size_text
from rocm_ninodes.text import table

QWEN = MODELS["Qwen-Image"]._replace(cfg=1)


def qwen_passes(name, loras, layers=60):
    """The seconds of a run of one pass: stock's, our first and our warm one. The races have been run before."""
    with empty_chip():
        model = quantized.denoiser(name, "QwenImage", {"num_layers": layers}, device=GPU)
        for _ in range(loras):
            model = quantized.with_lora(model, rank=64, device=GPU)
        run = partial(seconds_of, patcher=model, model=QWEN, steps=1)
        run("NinodesKSampler")
        forget()
        stock, first, _, warm = map(run, ["KSampler", *3 * ["NinodesKSampler"]])  # the second times the saving, once
        return stock, first, warm, kept().held()


def text_tokens(layers=36, tokens=8):
    """The same for a token of Qwen3 4B in fp8, from texts of two lengths. Our first is of a short text."""

    def seconds(clip, length):
        with simulated_gpu.counted() as count:
            clip.generate([0] * 64, max_length=length)
        return count.seconds

    with empty_chip():
        stock = quantized.text_encoder("scaled fp8", device=GPU, num_hidden_layers=layers)
        ours = pack("nodes.kept.text").tune_clip(stock)
        forget()
        first = seconds(ours, tokens) / seconds(stock, tokens)
        usual, warm = ((seconds(clip, 3) - seconds(clip, 2)) for clip in (stock, ours))
        return usual, first * usual, warm, kept().held()


def kept():
    return pack("nodes.kept.memory").cache_on(GPU)


def forget():
    kept().evict(float("inf"))
    kept().seconds_per_weight.clear()


def main():
    logging.disable(logging.WARNING)
    works = {f"Qwen-Image as {title}, a pass": partial(qwen_passes, *case) for title, case in quantized.CASES.items()}
    rows = []
    for title, work in (works | {"Qwen3 4B in fp8, a token": text_tokens}).items():
        stock, first, warm, held = work()
        rows.append(
            [title, in_seconds(stock), in_seconds(warm), f"{warm / stock:.2f}", f"{first / stock:.2f}", size_text(held)]
        )
    print(table(("work", "stock", "ours, warm", "of stock's time", "in a first run", "kept"), rows))


if __name__ == "__main__":
    with torch.inference_mode():
        main()
