"""What a first run costs, races included, against stock's: on the paper clock, or timed on this CPU with --cpu.

`python -m benchmarks.first_runs [--cpu] [WORK ...]`, in the development venv.
"""

import argparse

from rocm_ninodes.commands.server import Host
from tools import environment

from .support import run_support

_FILES = [
    "vae/seeded_flux_vae.safetensors",
    "vae/seeded_wan_vae.safetensors",
    "vae/seeded_ltx23_vae.safetensors",
    "vae/seeded_hunyuan15_vae.safetensors",
    "upscale_models/seeded_esrgan.safetensors",
]


def main() -> None:
    """Print a row for each work and size."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_runs", description=__doc__)
    parser.add_argument("works", nargs="*", help="the first words of the works to run; by default all")
    parser.add_argument("--cpu", action="store_true", help="time decodes and upscales on this CPU")
    arguments = parser.parse_args()
    Host(environment.host()).write_seeded(environment.MODELS, _FILES)
    run_support("first_runs", *arguments.works, simulated=not arguments.cpu)


if __name__ == "__main__":
    main()
