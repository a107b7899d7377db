"""What the rest of the pack knows of an architecture."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..workspace import Workspace


@dataclass(frozen=True)
class Network:
    """One direction of one autoencoder."""

    run: Callable[[Workspace, Tensor], Iterator[Tensor]]
    """One batch item, `[T, H, W, C]`, to its result in chunks of frames. A chunk lasts until the next is made."""
    marker: str
    """A weight that tells it from the networks listed after it."""
    prefixes: tuple[str, ...]
    """It reads every weight whose name starts with one of these."""
    padding_mode: str = "zeros"
    """That of ComfyUI's convolution modules in it."""
    unused: tuple[str, ...] = ()
    """Names of layers that ComfyUI builds and never runs."""

    def select(self, names: Iterable[str]) -> list[str]:
        """The names that belong to this network."""
        return [
            name for name in names if name.startswith(self.prefixes) and not set(name.split(".")) & set(self.unused)
        ]


class Scales(NamedTuple):
    """What one latent pixel stands for."""

    pixels: int
    frames: int = 0
    """For each latent frame after the first, which is one frame. 0 for an image VAE."""


@dataclass(frozen=True)
class Family:
    """An architecture. Captures hold its name, as the first part of a network's."""

    name: str
    networks: Mapping[str, Network]
    """By direction, "decode" or "encode"."""
    scales: Callable[[Collection[str]], Scales]
    """From the names of a VAE's weights."""
    classes: Mapping[str, tuple[str, ...]]
    """By module, the classes of ComfyUI whose arithmetic its networks repeat. A VAE with any other goes to stock."""
