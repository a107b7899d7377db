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
    """The seconds of stock's pass, of our first and of a warm one, the bytes kept, and the check at a run's start."""
    with empty_chip():
        model = quantized.denoiser(name, "QwenImage", {"num_layers": layers}, device=GPU)
        for _ in range(loras):
            model = quantized.with_lora(model, rank=64, device=GPU)
        run = partial(seconds_of, patcher=model, model=QWEN)
        run("NinodesKSampler", steps=1)  # the races
        forget()
        stock = run("KSampler", steps=1)
        first, one, two = (run("NinodesKSampler", steps=steps) for steps in (1, 1, 2))
        return stock, first, two - one, kept().held(), 2 * one - two


def text_tokens(layers=36, tokens=8):
    """The same for a token of Qwen3 4B in fp8, from texts of two lengths. Our first is of a short text."""

    def seconds(clip, length):
        with simulated_gpu.counted() as count:
            clip.generate([0] * 64, max_length=length)
        return count.seconds

    with empty_chip():
        stock = quantized.text_encoder("scaled fp8", device=GPU, num_hidden_layers=layers)
        ours = pack("nodes.kept.text").tune_clip(stock)
        seconds(ours, 2)  # the races
        forget()
        first = seconds(ours, tokens) / seconds(stock, tokens)
        usual, warm = ((seconds(clip, 3) - seconds(clip, 2)) for clip in (stock, ours))
        return usual, first * usual, warm, kept().held(), seconds(ours, 1) - seconds(stock, 1) + usual - warm


def kept():
    return pack("nodes.kept.memory").cache_on(GPU)


def forget():
    kept().evict(float("inf"))


def main():
    logging.disable(logging.WARNING)
    works = {f"Qwen-Image as {title}, a pass": partial(qwen_passes, *case) for title, case in quantized.CASES.items()}
    rows = []
    for title, work in (works | {"Qwen3 4B in fp8, a token": text_tokens}).items():
        stock, first, warm, held, check = work()
        speeds = f"{stock / warm:.2f}", f"{stock / first:.2f}"
        rows.append([title, in_seconds(stock), in_seconds(warm), *speeds, size_text(held), in_seconds(check)])
    print(table(("work", "stock", "ours, warm", "times as fast", "in a first run", "kept", "the check"), rows))


if __name__ == "__main__":
    with torch.inference_mode():
        main()
