"""Moving a run's input to the device and its frames to the output. Every transfer waits for a GPU, so they are few."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

TRANSFER_BYTES = 64 << 20
"""An input up to this size goes to a GPU at once, and finished frames come back once there is this much of them."""


def uploaded(x: Tensor, device: torch.device) -> Tensor:
    """A small input on the device. A large one stays, and goes there a few frames at a time."""
    return x.to(device) if x.nbytes <= TRANSFER_BYTES else x


def downloaded(chunks: Iterable[Tensor], frames: int, device: torch.device) -> Iterator[Tensor]:
    """Chunks, each of which lasts only until the next is made, on `device`. They have `frames` frames in all."""
    waiting: list[Tensor] = []
    for chunk in chunks:
        frames -= len(chunk)
        if (
            frames
            and chunk.device.type != "cpu"
            and sum(frames.nbytes for frames in (*waiting, chunk)) < TRANSFER_BYTES
        ):
            waiting.append(chunk.clone())
        else:
            yield (torch.cat([*waiting, chunk]) if waiting else chunk).to(device)
            waiting.clear()


def transfer_bytes(input_bytes: int, output_bytes: int, chunk_bytes: int) -> int:
    """The most that these transfers hold on a GPU."""
    uploaded_whole = input_bytes if input_bytes <= TRANSFER_BYTES else 0
    return uploaded_whole + 2 * min(output_bytes, TRANSFER_BYTES + chunk_bytes)
