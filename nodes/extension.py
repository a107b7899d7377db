"""The list of nodes."""

from comfy_api.latest import ComfyExtension, io

from ..rocm_ninodes.log import logger
from .compare.instruments import Keep, Look, Stopwatch
from .editor.replacements import register_replacements, upgrade_prompt
from .editor.report_node import NinodesReport
from .editor.routes import add_routes
from .host.needs import REQUESTS, RESUMING, what_is_off
from .host.server import prompt_server
from .loading.schemas import (
    NinodesCheckpointLoaderSimple,
    NinodesCLIPLoader,
    NinodesDualCLIPLoader,
    NinodesUNETLoader,
    NinodesVAELoader,
)
from .resume.keeper import shelf
from .sampling.schemas import (
    NinodesForecastSteps,
    NinodesKSampler,
    NinodesKSamplerAdvanced,
    NinodesSamplerCustom,
    NinodesSamplerCustomAdvanced,
    NinodesTuneModel,
)
from .switch.queueing import on_prompt
from .upscaling.schemas import NinodesImageUpscaleWithModel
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
    NinodesImageUpscaleWithModel,
    NinodesReport,
]


class Ninodes(ComfyExtension):
    """What ComfyUI gets from the pack's entry point."""

    async def on_load(self) -> None:
        """Called once, before the nodes are listed."""
        for sentence in what_is_off():
            logger.warning("%s", sentence)
        if (server := prompt_server()) is None:
            return
        if not REQUESTS.lack:
            server.add_on_prompt_handler(upgrade_prompt)
            server.add_on_prompt_handler(on_prompt)
        if not RESUMING.lack:
            shelf().tidy()
        add_routes(server.routes)
        await register_replacements()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        """Every node of the pack, and those that a comparison adds to its prompts."""
        return [*NODES, Stopwatch, Keep, Look]
