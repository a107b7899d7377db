"""A model's answers as bytes, and the digests that they are filed under."""

import hashlib
import json
import zlib
from collections.abc import Sequence

import torch
from safetensors.torch import load, save
from torch import Tensor

MAGIC = b"NINODES1"
"""It ends in the format's version. A CRC-32 follows, and then a safetensors file."""
_HEAD = len(MAGIC) + 4


def digest(*parts: object) -> str:
    """Of tensors, bit for bit, and of values that JSON can hold."""
    found = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            found.update(f"{part.dtype}{list(part.shape)}".encode())
            flat = part.detach().cpu().contiguous().as_strided([part.numel()], [1])  # one value may have any stride
            found.update(flat.view(torch.uint8).numpy().data)
        else:
            found.update(json.dumps([part], sort_keys=True, default=str).encode())
    return found.hexdigest()[:32]


def packed(answer: Sequence[Tensor]) -> bytes | None:
    """None if it is not finite. A GPU's fault may be the cause of that, and must not come back on resuming."""
    parts = {str(index): part.detach().cpu().contiguous() for index, part in enumerate(answer)}
    if not all(part.sum().isfinite() for part in parts.values()):
        return None
    body = save(parts)
    return MAGIC + _checksum(body) + body


def unpacked(data: bytes, like: Tensor) -> list[Tensor] | None:
    """Each part with the shape, device and strides of `like`. None if the bytes are damaged, or of another format."""
    body = data[_HEAD:]
    if not body or data[:_HEAD] != MAGIC + _checksum(body):
        return None
    parts = load(body)
    ordered = (parts[str(index)] for index in range(len(parts)))
    return [torch.empty_like(like, dtype=part.dtype).copy_(part) for part in ordered]


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(4, "little")
