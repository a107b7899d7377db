"""What ComfyUI's official templates get from this pack, by count and by the use that their index records.

Models are told by their file names, with the model-labelled patterns below. No template is run, and a name that no
pattern knows counts as getting nothing.
"""

import argparse
import importlib.util
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rocm_ninodes.sampling.needs import RunInfo, needs_of, problem_with
from rocm_ninodes.sampling.schedule import Schedule
from rocm_ninodes.text import table
from rocm_ninodes.workflows.graph import Node

from .template_values import Scope, running_nodes

ENGINE, ASSISTED = "the engine", "our layers in stock's code"
_DECODERS = {
    r"minimax_h3_video": ASSISTED,
    r"ltx-2\.5": "LTX-2.5: its decoder is a diffusion model",
    r"seedvr2": "SeedVR2: a causal video VAE of its own, with GroupNorm",
    r"ltx-video": "LTX-Video 0.9: its decoder draws noise",
    r"hunyuan_video_vae": "HunyuanVideo 1: its GroupNorm spans the clip",
    r"pixel_space|hidream_o1": "no VAE: the model makes pixels",
    r"^ae\.|flux|full_encoder_small|sd_xl|sd3|vae-ft|NetaYume|qwen_image|wan.*vae|hunyuanvideo15|ltx-2": ENGINE,
}
_HEADS_OF_64_OR_128 = (
    r"minimax_h3|fasth3|qwen_image|z_image|krea2|wan[2_]|flux(1|\.1|2|-2)|chroma|ltx-2|sd_xl|sd3|hunyuan_?video"
)
_SMOOTH = {"euler": "euler", "dpmpp_2m": "dpmpp_2m", "res_multistep": "res_multistep", "uni_pc": "unipc"}
_NOT_FLOWS = r"sd_xl|v1-5|sd15|dreamshaper|svd"
_CFG_AT = {"KSampler": 3, "KSamplerAdvanced": 4, "CFGGuider": 0, "SamplerCustom": 3}
_CHECKPOINTS = ("CheckpointLoaderSimple", "ImageOnlyCheckpointLoader", "unCLIPCheckpointLoader")
_SAMPLER_AT = {"KSamplerSelect": 0, "KSampler": 4, "KSamplerAdvanced": 5}
_STEPS_AT = {"KSampler": 2, "BasicScheduler": 1, "Flux2Scheduler": 0, "LTXVScheduler": 0}


class Template(NamedTuple):
    """One that decodes a picture or a clip on the user's machine."""

    use: int
    nodes: list[tuple[Scope, Node]]

    def widgets(self, name: str, places: dict[str, int]) -> list[Any]:
        """Of each node whose type is listed, the value that would run."""
        values = (scope.value(node, name, places[node["type"]]) for scope, node in self.nodes if node["type"] in places)
        return [value for value in values if value is not None]

    def files(self, name: str, loader: str) -> list[str]:
        """Those of a loader, or else of the checkpoint loaders."""
        names = self.widgets(name, {loader: 0}) or self.widgets("ckpt_name", dict.fromkeys(_CHECKPOINTS, 0))
        return [name for name in names if "audio" not in name]

    def rows(self) -> Iterator[str]:
        """What it gets."""
        vaes, models = self.files("vae_name", "VAELoader"), self.files("unet_name", "UNETLoader")
        ways = {_decoder(name) for name in vaes} or {_decoder("")}
        if left := ways - {ENGINE, ASSISTED}:
            yield f"stays with stock; {min(left)}"
        else:
            yield "a decode of ours"
            yield f"a decode of ours: {ENGINE}, exact" if ways == {ENGINE} else f"a decode of ours: {ASSISTED}"
            if any("int8" in name for name in vaes):
                yield f"a decode of ours: {ASSISTED}, where an int8 file keeps ComfyUI's own int8 kernels"
        if any(re.search(_HEADS_OF_64_OR_128, name, re.IGNORECASE) for name in models):
            yield "fused attention"
        samplers, run_info = self.widgets("sampler_name", _SAMPLER_AT), self.run_info(models)
        stages = [(_SMOOTH.get(sampler), run_info) for sampler in samplers]
        if stages and all(
            run_info.schedule.steps >= needs_of(*stage).steps and not problem_with(*stage) for stage in stages
        ):
            yield "forecast steps in every stage, with its own sampler"

    def run_info(self, models: list[str]) -> RunInfo:
        """At speed 2, for its shortest stage. A flow counts as shifted."""
        cfg = max(self.widgets("cfg", _CFG_AT), default=1)
        flow = not any(re.search(_NOT_FLOWS, name, re.IGNORECASE) for name in models)
        steps = min(self.stage_steps(), default=0)
        return RunInfo(Schedule(range(steps, -1, -1), flow, middle=0.75), 2, cfg, changes=False, even=True)

    def stage_steps(self) -> Iterator[int]:
        """Of each sampler. A last stage, at the largest size, has the fewest steps and costs the most."""
        yield from self.widgets("steps", _STEPS_AT)
        yield from (len(re.findall(r"[\d.]+", text)) - 1 for text in self.widgets("sigmas", {"ManualSigmas": 0}))
        for scope, node in (pair for pair in self.nodes if pair[1]["type"] == "KSamplerAdvanced"):
            steps, start, end = (
                scope.value(node, *at) for at in (("steps", 3), ("start_at_step", 7), ("end_at_step", 8))
            )
            yield min(steps, end) - start


def _decoder(name: str) -> str:
    return next((way for pattern, way in _DECODERS.items() if re.search(pattern, name, re.IGNORECASE)), "another VAE")


def templates_in(folder: Path) -> Iterator[Template]:
    """Muted and bypassed nodes are left out."""
    for entry in (
        template for group in json.loads((folder / "index.json").read_bytes()) for template in group["templates"]
    ):
        if (path := folder / f"{entry['name']}.json").is_file():
            nodes = running_nodes(json.loads(path.read_bytes()))
            if any(node["type"] in ("VAEDecode", "VAEDecodeTiled") for _, node in nodes):
                yield Template(entry.get("usage", 0), nodes)


def coverage(folder: Path) -> str:
    """A table."""
    uses: dict[str, list[int]] = defaultdict(list)
    for template in templates_in(folder):
        for row in ("all that decode", *template.rows()):
            uses[row].append(template.use)
    whole = max(1, sum(uses["all that decode"]))
    rows = [[row, str(len(use)), f"{sum(use) / whole:.1%}"] for row, use in sorted(uses.items())]
    return table(("they get", "templates", "of their use"), rows)


def main() -> None:
    """Print it."""
    parser = argparse.ArgumentParser(prog="python -m tools.template_coverage", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="holds index.json (default: the installed package's)")
    folder, package = parser.parse_args().folder, importlib.util.find_spec("comfyui_workflow_templates_json")
    if folder is None and package and package.origin:
        folder = Path(package.origin).with_name("templates")
    if folder is None or not (folder / "index.json").is_file():
        parser.error("install comfyui-workflow-templates-json, or name a folder of templates that holds index.json")
    print(coverage(folder))


if __name__ == "__main__":
    main()
