"""The VAE weights that a replay needs: one safetensors file for each fingerprint, beside the captures."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ..errors import CaptureError
from ..text import writing

_CODES = {torch.float16: "F16", torch.bfloat16: "BF16", torch.float32: "F32"}


class WeightsFile:
    """Weights on their way to a file, one at a time, so that writing them takes next to no memory."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights, layout, size = weights, {}, 0

        def noted() -> Iterator[tuple[str, Tensor]]:
            nonlocal size
            for name, weight in self._narrowed():
                span, size = [size, size + weight.nbytes], size + weight.nbytes
                layout[name] = {"dtype": _CODES[weight.dtype], "shape": list(weight.shape), "data_offsets": span}
                yield name, weight

        self.name, header = _name(noted()), json.dumps(layout).encode()
        self._header = header + b" " * (-len(header) % 8)
        self.size = 8 + len(self._header) + size

    def is_in(self, folder: Path) -> bool:
        """Whether a folder has this file, whole and unchanged."""
        try:
            with safetensors.safe_open(folder / self.name, "pt") as file:
                return _name((name, file.get_tensor(name)) for name in sorted(file.keys())) == self.name
        except (OSError, safetensors.SafetensorError):
            return False

    def write(self, folder: Path) -> None:
        """In place of any damaged one."""
        with writing(folder / self.name) as file:
            file.write(len(self._header).to_bytes(8, "little") + self._header)
            for _, weight in self._narrowed():
                file.write(_bytes(weight))

    def _narrowed(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, _narrow(self._weights[name])) for name in sorted(self._weights))


def file_name(weights: Mapping[str, Tensor]) -> str:
    """A name that follows from the weights' names, shapes and bytes."""
    return _name((name, weights[name]) for name in sorted(weights))


def _narrow(weight: Tensor) -> Tensor:
    exact = weight.detach().to("cpu", torch.float32).contiguous()
    forms = (exact.to(dtype) for dtype in (torch.float16, torch.bfloat16))
    return next((form for form in forms if torch.equal(form.float(), exact)), exact)


def _name(weights: Iterable[tuple[str, Tensor]]) -> str:
    digest = hashlib.sha256()
    for name, weight in weights:
        digest.update(f"{name} {weight.dtype} {list(weight.shape)}".encode())
        digest.update(_bytes(weight))
    return f"vae-{digest.hexdigest()[:16]}.safetensors"


def _bytes(weight: Tensor) -> memoryview:
    return weight.reshape(-1).view(torch.uint8).numpy().data


def load_weights(folder: Path, name: object) -> dict[str, Tensor]:
    """The weights that a capture names, checked against their fingerprint."""
    if not isinstance(name, str) or not re.fullmatch(r"vae-[0-9a-f]{16}\.safetensors", name):
        raise CaptureError("it names its weights in a way that no capture does")
    if not (folder / name).is_file():
        raise CaptureError(f"its weights are missing: {name} must lie beside it")
    try:
        weights = safetensors.torch.load_file(folder / name)
    except (OSError, safetensors.SafetensorError):
        weights = {}
    if file_name(weights) != name:
        raise CaptureError(f"its weights file {name} is cut short or changed")
    return weights
