"""Full-size work, counted: each decode on the simulated gfx1151 with its paper time, then WAN's sampling.

`python -m benchmarks.counts`, in the development venv. Nothing is timed.
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

from rocm_ninodes.bench.runner import run_once
from rocm_ninodes.bench.workflows import video_workflow, with_ours
from rocm_ninodes.commands.server import Host, serve
from tools import environment
from tools.check import SIMULATION

_VAES = [f"vae/seeded_{name}_vae.safetensors" for name in ("flux", "wan", "ltx23", "hunyuan15")]
_WANS = ("diffusion_models/seeded_wan_wide.safetensors", "diffusion_models/seeded_wan_wide2.safetensors")


def main() -> None:
    """Print a row for each way to run each decode, and the saving in sampling."""
    Host(environment.host()).write_seeded(environment.MODELS, [*_WANS, *_VAES])
    with tempfile.TemporaryDirectory() as cache:
        settings = {**os.environ, **SIMULATION, "ROCM_NINODES_CACHE_DIR": cache}
        subprocess.run([sys.executable, "-m", "counted_decodes"], env=settings, cwd=cache, check=True)
    _print_sampling()


def _print_sampling() -> None:
    """Count real runs at 1 and 2 layers and steps. The work is linear in each, which gives the 1.3B model's."""
    counts = {}
    with serve(Host(environment.host(), flags=["--cpu"]), [environment.MODELS]) as server:
        for (layers, name), steps in product(enumerate(_WANS, 1), (1, 2)):
            stock = video_workflow(Path(name).name, "", 320, 17, steps)
            del stock["load vae"], stock["decode"]
            for label, workflow in (("stock", stock), ("ours", with_ours(stock, ["sample"]))):
                run = partial(run_once, server, workflow, ["sample"])
                if label == "ours":
                    run()  # races are no part of the work
                counts[label, layers, steps] = run("count")[0]["sample"].record["flops"]
    weights = {(1, 1): 28 * 18, (1, 2): -28 * 19, (2, 1): -29 * 18, (2, 2): 29 * 19}  # from 1 and 2, to 30 and 20
    stock_flops, our_flops = (sum(w * counts[(label, *at)] for at, w in weights.items()) for label in ("stock", "ours"))
    saved = 1 - our_flops / stock_flops
    print(
        f"WAN 1.3B, 30 layers, 20 steps: {stock_flops / 1e12:.1f} TFLOP, ours {our_flops / 1e12:.1f}: {saved:.2%} fewer"
    )


if __name__ == "__main__":
    main()
