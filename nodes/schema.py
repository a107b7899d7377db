"""The parts that our nodes' schemas share."""

from collections.abc import Sequence
from typing import Any

from comfy_api.latest import io

from ..rocm_ninodes.accuracy import MIXED_WORDS
from ..rocm_ninodes.policy import PRECISIONS, VAE_PRECISIONS
from .run import life


class Node(io.ComfyNode):
    """ComfyUI asks for fingerprints before it runs any node, so from here we follow the whole prompt."""

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> Any:
        return life.fingerprint(cls.state(**inputs))

    @classmethod
    def state(cls, **inputs: Any) -> object:
        """What the result depends on, besides the inputs."""
        return None


def node_schema(
    name: str, title: str, description: str, inputs: Sequence[Any], outputs: Sequence[Any], aliases: Sequence[str]
) -> io.Schema:
    """The schema of the node "Ninodes" + `name`, shown as "ROCm " + `title`."""
    return io.Schema(
        node_id=f"Ninodes{name}",
        display_name=f"ROCm {title}",
        category="ROCm Ninodes",
        description=description,
        search_aliases=[*aliases, "ninodes", "amd", "gfx1151", "strix halo"],
        inputs=list(inputs),
        outputs=list(outputs),
    )


def precision_input(tooltip: str, choices: Sequence[str] = PRECISIONS) -> io.Combo.Input:
    """The optional `precision` widget."""
    return io.Combo.Input("precision", options=list(choices), default="auto", optional=True, tooltip=tooltip)


def vae_precision_input(tooltip: str) -> io.Combo.Input:
    """The same where there is a VAE, which may be `mixed`."""
    mixed = f"mixed is faster on a GPU, and {MIXED_WORDS}."
    return precision_input(f"{tooltip} {mixed}", VAE_PRECISIONS)
