"""What saving adds to each call of a model, on this machine's CPU and disk. Run it from the repository's root."""

import statistics
import sys
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch

sys.path.append(str(Path(__file__).parents[2]))
from rocm_ninodes.resume.replay import Replay
from rocm_ninodes.resume.saving import Saving
from rocm_ninodes.resume.shelf import Record, Shelf

LATENTS = {
    "SDXL, 1024x1024": (1, 4, 128, 128),
    "Flux, 1024x1024": (1, 16, 128, 128),
    "WAN 14B, 640x640x81": (1, 16, 21, 80, 80),
}


def cost(shape, calls=40):
    """The mean seconds for an answer of two conditions, and the bytes that it takes."""
    x = torch.randn(shape)
    answer = [torch.randn(shape), torch.randn(shape)]
    with tempfile.TemporaryDirectory() as folder:
        saving = Saving(Shelf(Path(folder)), Record(prompt="a"))
        saving.save({"a": dict})
        answers = SimpleNamespace(read=partial(saving.shelf.read_answer, "s"), write=partial(saving.add, "s", "5"))
        replay = Replay(answers, nullcontext)
        started = time.perf_counter()
        for _ in range(calls):
            replay.answer(lambda: answer, "model", x)
        seconds = (time.perf_counter() - started) / calls
        saving.end(None)
    return seconds, 2 * x.nbytes


if __name__ == "__main__":
    for name, shape in LATENTS.items():
        seconds, sizes = zip(*(cost(shape) for _ in range(3)), strict=True)
        print(f"{name}: {1000 * statistics.median(seconds):.1f} ms and {sizes[0] / 1e6:.1f} MB for each call")
