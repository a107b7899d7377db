"""The list of nodes."""

from comfy_api.latest import ComfyExtension, io

from .loading.schemas import (
    NinodesCheckpointLoaderSimple,
    NinodesCLIPLoader,
    NinodesDualCLIPLoader,
    NinodesUNETLoader,
    NinodesVAELoader,
)
from .replacements import register_replacements
from .report_node import NinodesReport
from .sampling.schemas import (
    NinodesForecastSteps,
    NinodesKSampler,
    NinodesKSamplerAdvanced,
    NinodesSamplerCustom,
    NinodesSamplerCustomAdvanced,
    NinodesTuneModel,
)
from .vae.schemas import (
    NinodesTuneVAE,
    NinodesVAEDecode,
    NinodesVAEDecodeTiled,
    NinodesVAEEncode,
    NinodesVAEEncodeTiled,
)

NODES: list[type[io.ComfyNode]] = [
    NinodesCheckpointLoaderSimple,
    NinodesUNETLoader,
    NinodesCLIPLoader,
    NinodesDualCLIPLoader,
    NinodesVAELoader,
    NinodesKSampler,
    NinodesKSamplerAdvanced,
    NinodesSamplerCustom,
    NinodesSamplerCustomAdvanced,
    NinodesTuneModel,
    NinodesForecastSteps,
    NinodesVAEDecode,
    NinodesVAEDecodeTiled,
    NinodesVAEEncode,
    NinodesVAEEncodeTiled,
    NinodesTuneVAE,
    NinodesReport,
]


class Ninodes(ComfyExtension):
    """What ComfyUI gets from the pack's entry point."""

    async def on_load(self) -> None:
        """Called once, before the nodes are listed."""
        await register_replacements()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        """Every node of the pack."""
        return list(NODES)
