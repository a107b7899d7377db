"""What kept weights save on this CPU: 1 block of Qwen-Image at 256 px, and 1 layer of Qwen3 4B. Seeded, in fp32."""

import logging
import time
from functools import partial
from statistics import median

import quantized
import torch
from comfy_host import call, comfy, latent, management, pack, prompt

RUNS, TOKENS = 3, 16
INPUTS = {"positive": prompt(3584), "negative": prompt(3584), "latent_image": latent(1, 16, 1, 32, 32), "cfg": 1.0}


def compared(stock, ours):
    """Medians of runs in turns: stock's, ours with nothing kept, and ours warm."""

    def seconds(work):
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    stock(), ours()
    rounds = []
    for _ in range(RUNS):
        pack("nodes.kept.memory").give_back(management.get_torch_device(), float("inf"))
        rounds.append([seconds(work) for work in (stock, ours, ours)])
    usual, first, warm = map(median, zip(*rounds, strict=True))
    management.unload_all_models()
    return [f"{usual:.2f} s", f"{warm:.2f} s", f"{usual / warm:.2f}", f"{usual / first:.2f}"]


def main():
    logging.disable(logging.WARNING)
    comfy.utils.set_progress_bar_enabled(False)
    rows = []
    for title, (name, loras) in quantized.CASES.items():
        model = quantized.denoiser(name, "QwenImage", {"num_layers": 1}, torch.float32)
        model = quantized.with_lora(model, rank=64) if loras else model
        sides = (partial(call, node, model=model, steps=4, **INPUTS) for node in ("KSampler", "NinodesKSampler"))
        rows.append([f"Qwen-Image as {title}, 4 steps", *compared(*sides)])
    clip = quantized.text_encoder("scaled fp8", torch.float32, num_hidden_layers=1, vocab_size=16384)
    sides = (
        partial(side.generate, [0] * 8, max_length=TOKENS) for side in (clip, pack("nodes.kept.text").tune_clip(clip))
    )
    rows.append([f"Qwen3 4B in fp8, {TOKENS} tokens", *compared(*sides)])
    table = pack("rocm_ninodes.text").table
    print(table(("work", "stock", "ours, warm", "times as fast", "in a first run"), rows))


if __name__ == "__main__":
    with torch.inference_mode():
        main()
