"""What our convolutions save outside the VAE engine, on the paper clock: `python -m benchmarks.convolutions`."""

from rocm_ninodes.commands.server import Host
from tools import environment

from .support import run_support


def main() -> None:
    """Print a row for each network."""
    files = [f"upscale_models/seeded_esrgan{kind}.safetensors" for kind in ("", "_shallow")]
    Host(environment.host()).write_seeded(environment.MODELS, files)
    run_support("counted_convolutions")


if __name__ == "__main__":
    main()
