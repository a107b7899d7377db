"""The networks that the engine computes, and how their weight names tell them apart."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

from torch import Tensor

from ..errors import UnsupportedError
from .families import kl, wan
from .workspace import Workspace


@dataclass(frozen=True)
class Network:
    """One direction of one autoencoder."""

    run: Callable[[Workspace, Tensor], Iterator[Tensor]]
    """One batch item, `[T, H, W, C]`, to its result in chunks of frames. A chunk lasts until the next is made."""
    marker: str
    """A weight that tells it from the networks listed after it."""
    prefixes: tuple[str, ...]
    """It reads every weight whose name starts with one of these."""

    def select(self, names: Iterable[str]) -> list[str]:
        """The names that belong to this network."""
        return [name for name in names if name.startswith(self.prefixes)]


NETWORKS = {
    "KL decode": Network(kl.decode, "decoder.mid.attn_1.q.weight", ("decoder.", "post_quant_conv.", "bn.running_")),
    "KL encode": Network(kl.encode, "encoder.mid.attn_1.q.weight", ("encoder.", "quant_conv.", "bn.running_")),
    "WAN 2.2 decode": Network(wan.decode, "decoder.upsamples.0.upsamples.0.residual.0.gamma", ("decoder.", "conv2.")),
    "WAN 2.1 decode": Network(wan.decode, "decoder.upsamples.0.residual.0.gamma", ("decoder.", "conv2.")),
    "WAN 2.1 encode": Network(wan.encode, "encoder.downsamples.0.residual.0.gamma", ("encoder.", "conv1.")),
}


def find_network(names: Collection[str], direction: str) -> str:
    """The key in NETWORKS that these weight names suggest for "decode" or "encode"."""
    for key, network in NETWORKS.items():
        if key.endswith(direction) and network.marker in names:
            return key
    raise UnsupportedError(f"the engine has no {direction}r of this architecture")
