"""Write the lists of the nodes' help pages from their tooltips: `python -m tools.help_pages`, in the development venv.

What a page says above its heading "Inputs" is written by hand, and stays.
"""

import sys
from collections.abc import Mapping
from typing import Any

from rocm_ninodes.commands.server import Host, serve

from . import environment

FOLDER = environment.ROOT / "web" / "docs"
_INPUTS = "\n## Inputs\n"
_PRECISIONS = {
    "sampler": {
        "auto": "Nearly always. It keeps what ComfyUI or an earlier ROCm node has chosen.",
        "fp32": "When a message tells you to, or pictures stay black. It is several times slower.",
        "bf16": "When every run is made again in fp32. It is as fast as auto, and rarely gives a black picture.",
        "fp16": "When the model's page recommends it. If the picture would be black, you get an error.",
    },
    "upscaler": {
        "auto": "Nearly always. It gives stock's picture.",
        "mixed": "For more speed on a GPU, as for a clip. It cannot give a black picture.",
    },
    "vae": {
        "auto": "Nearly always. On a Strix Halo it gives the exact picture, in fp32.",
        "fp32": "For the exact picture on another GPU too, or when a message tells you to.",
        "mixed": "For speed on a GPU, when the self-test or ROCm Report advises it. It cannot give a black picture.",
        "bf16": "For the least memory. It is what stock uses, and about ten times as coarse as mixed.",
        "fp16": "Rarely. It is finer than bf16, but some VAEs fail in it, and the work is then done again in fp32.",
    },
}


def page(old: str, declared: Mapping[str, Mapping[str, Any]]) -> str:
    """A help page with a node's declared inputs. A table would leave a long name's text no room in the panel."""
    inputs = {name: spec[1] for part in ("required", "optional") for name, spec in declared.get(part, {}).items()}
    rows = [f"- **{name}**: {options['tooltip']}" for name, options in inputs.items()]
    lines = [old.partition(_INPUTS)[0] + _INPUTS, *rows]
    if "precision" in inputs:
        (choices,) = (listed for listed in _PRECISIONS.values() if listed.keys() == {*inputs["precision"]["options"]})
        lines += ["", "## Which precision", ""]
        lines += [f"- **{name}**: {when}" for name, when in choices.items()]
    return "\n".join([*lines, ""])


def main() -> None:
    """Ask a real ComfyUI for the nodes' inputs."""
    with serve(Host(environment.host(), sys.executable, ["--cpu"])) as server:
        for path in FOLDER.glob("*.md"):
            declared = server.call(f"/object_info/{path.stem}")[path.stem]["input"]
            path.write_text(page(path.read_text(encoding="utf-8"), declared), encoding="utf-8", newline="\n")


if __name__ == "__main__":
    main()
