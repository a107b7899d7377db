"""Record data/captured/seeded again from a real server, after checking every result against the stock nodes.

Run it with the development venv's Python.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np

from rocm_ninodes.accuracy import EXACT
from rocm_ninodes.bench.runner import run_once
from rocm_ninodes.bench.workflows import image_workflow, seeded_files, video_workflow, with_ours
from rocm_ninodes.capture.reader import load_capture
from rocm_ninodes.commands.server import Host, Workflow, serve
from rocm_ninodes.workflows.twins import WIDGETS

from . import environment

FOLDER = environment.ROOT / "data" / "captured" / "seeded"
WORKFLOWS = {
    "flux": image_workflow("seeded_flux_narrow.safetensors", 128, 2, 2.0),
    "sd15": image_workflow("seeded_sd15_narrow.safetensors", 96, 2, 7.0),
    "wan": video_workflow("seeded_wan.safetensors", "seeded_wan_vae_tiny.safetensors", 48, 9, 2),
}


def main() -> None:
    """Nothing is replaced unless every check passes."""
    with tempfile.TemporaryDirectory() as name:
        raw, done = Path(name) / "raw", Path(name) / "done"
        done.mkdir()
        settings = {"ROCM_NINODES_DEBUG": "1", "ROCM_NINODES_CAPTURE_DIR": str(raw), "ROCM_NINODES_PROFILE": "gfx1151"}
        host = Host(environment.host(), flags=["--cpu"], environment=settings)
        host.write_seeded(environment.MODELS, seeded_files(list(WORKFLOWS.values())))
        with serve(host, [environment.MODELS]) as server:
            for label, workflow in WORKFLOWS.items():
                stock = _with_short_prompts(workflow)
                keys = {
                    f"Ninodes{entry['class_type']}": key
                    for key, entry in stock.items()
                    if entry["class_type"] in WIDGETS
                }
                kept, _ = run_once(server, stock, list(keys.values()), "keep")
                server.run(
                    {**with_ours(stock), "show": {"class_type": "PreviewImage", "inputs": {"images": ["decode", 0]}}}
                )
                for path in sorted(raw.glob("*.pkl")):
                    capture = load_capture(path)
                    output = capture["output"]
                    result = output[0]["weight sample"] if isinstance(output, tuple) else output
                    result = result["samples"] if isinstance(result, dict) else result
                    expected = np.load(kept[keys[capture["node"]]].prefix.with_suffix(".npy"))
                    error = np.abs(result.numpy() - expected).max() / max(1, np.abs(expected).max())
                    print(f"{label} {capture['node']}: {error:.1e} from stock")
                    if not error <= EXACT / 2:
                        raise SystemExit("That is too far from stock, so nothing was written.")
                    path.rename(done / f"{label}-{capture['node']}.pkl")
        for weights in raw.glob("vae-*"):
            weights.rename(done / weights.name)
        shutil.rmtree(FOLDER, ignore_errors=True)
        shutil.copytree(done, FOLDER)


def _with_short_prompts(workflow: Workflow) -> Workflow:
    """A whole WAN prompt would take 8 MB."""
    short = dict(workflow)
    for key in ("positive", "negative"):
        spec = json.loads(workflow[key]["inputs"]["spec"]) | {"tokens": 4, "length": 16}
        short[key] = {**workflow[key], "inputs": {**workflow[key]["inputs"], "spec": json.dumps(spec)}}
    return short


if __name__ == "__main__":
    main()
