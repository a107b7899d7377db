"""Operations and bytes of a full-size decode as a GPU would run it, and a paper estimate for gfx1151 from them.

`python -m benchmarks.counts`, in the development venv. Nothing is timed. The decodes run on the meta device, and
WAN's sampling is counted last, in a real server.
"""

import math
import sys
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from rocm_ninodes.bench.cases import Case, Variant, video_workflow, with_ours
from rocm_ninodes.bench.runner import record_of, run_once
from rocm_ninodes.kernels.launch import Kernels
from rocm_ninodes.kernels.variants import VARIANTS
from rocm_ninodes.ledger.trace import Operation
from rocm_ninodes.ledger.tracer import Tracer
from rocm_ninodes.policy import Policy, dtype_name
from rocm_ninodes.server import Host, serve
from rocm_ninodes.text import table
from rocm_ninodes.vae.networks import NETWORKS
from rocm_ninodes.vae.plan import Job, best_plan, weight_shapes
from rocm_ninodes.vae.workspace import META, Workspace
from tools import environment

BANDWIDTH = 212e9
FLOPS = {torch.float32: 8.7e12, torch.bfloat16: 18e12}
"""As owners of gfx1151 report them: the measured bandwidth, fp32 GEMM on ROCm 7, and the low end of 16-bit GEMM."""
DECODES = {
    "KL decode": ("vae/seeded_flux_vae.safetensors", (1, 1, 128, 128, 16)),
    "WAN 2.1 decode": ("vae/seeded_wan_vae.safetensors", (1, 5, 40, 40, 16)),
}
_WANS = ("diffusion_models/seeded_wan_wide.safetensors", "diffusion_models/seeded_wan_wide2.safetensors")


class _Running(Workspace):
    """Takes the real path of every layer, on tensors that have only shapes."""

    dry = False


def main() -> None:
    """Print a row for each way to run each decode."""
    Host(environment.host()).write_seeded(environment.MODELS, [*_WANS, *(name for name, _ in DECODES.values())])
    sys.path.insert(0, str(environment.host()))
    import comfy.cli_args

    comfy.cli_args.args.cpu = True
    rows = []
    with torch.inference_mode():
        for network, (name, shape) in DECODES.items():
            with safe_open(environment.MODELS / name, "pt") as file:
                weights = {key: torch.empty(file.get_slice(key).get_shape(), device=META) for key in file.keys()}  # noqa: SIM118
            rows.append(_row(network, "stock, unfolding", torch.bfloat16, _stock(name, shape)))
            for dtype, eager in ((torch.float32, "winograd"), (torch.bfloat16, "direct")):
                for way, algorithm in (("ours, eager", eager), ("ours, fused", f"fused-{eager}")):
                    rows.append(_row(network, way, dtype, _ours(network, weights, shape, dtype, algorithm)))
    print(table(("decode", "way", "dtype", "TFLOP", "GB moved", "estimate"), rows))
    _print_sampling()


def _print_sampling() -> None:
    """Count real runs at 1 and 2 layers and steps. The work is linear in each, which gives the 1.3B model's."""
    counts = {}
    with serve(Host(environment.host(), flags=["--cpu"]), [environment.MODELS]) as server:
        for (layers, name), steps in product(enumerate(_WANS, 1), (1, 2)):
            stock = video_workflow(Path(name).name, "", 320, 17, steps)
            del stock["load vae"], stock["decode"]
            for label, workflow in (("stock", stock), ("ours", with_ours(stock, ["sample"]))):
                run = partial(run_once, server, Case("", "", {}, ["sample"]), Variant(workflow))
                if (label, layers, steps) == ("ours", 1, 1):
                    run()  # the race happens once, and is no part of the work
                counts[label, layers, steps] = record_of(run("count")[0]["sample"])["flops"]
    weights = {(1, 1): 28 * 18, (1, 2): -28 * 19, (2, 1): -29 * 18, (2, 2): 29 * 19}  # from 1 and 2, to 30 and 20
    stock_flops, our_flops = (sum(w * counts[(label, *at)] for at, w in weights.items()) for label in ("stock", "ours"))
    saved = 1 - our_flops / stock_flops
    print(
        f"WAN 1.3B, 30 layers, 20 steps: {stock_flops / 1e12:.1f} TFLOP, ours {our_flops / 1e12:.1f}: {saved:.2%} fewer"
    )


def _row(network: str, way: str, dtype: torch.dtype, operations: list[Operation]) -> list[str]:
    """Each operation takes as long as the slower of its arithmetic and its traffic."""
    seconds = sum(max(each.flops / FLOPS[dtype], each.bytes / BANDWIDTH) for each in operations)
    flops, moved = sum(each.flops for each in operations), sum(each.bytes for each in operations)
    return [network, way, dtype_name(dtype), f"{flops / 1e12:.1f}", f"{moved / 2**30:.0f}", f"{seconds:.1f} s"]


class _Unfolding(Tracer):
    """Adds to each convolution the buffer that it writes and reads back without MIOpen."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.batch_norm_update_stats.default:  # it has no meta form
            self.as_one("statistics", args[0].nbytes, lambda: None)
            return args[0].new_empty(args[0].shape[1]), args[0].new_empty(args[0].shape[1])
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func is torch.ops.aten.convolution.default and math.prod(args[1].shape[2:]) > 1:
            self.as_one("unfold", 2 * args[1][0].nbytes * result[:, 0].numel(), lambda: None)
        return result


def _stock(name: str, shape: tuple[int, ...]) -> list[Operation]:
    import comfy.sd
    import comfy.utils

    vae = comfy.sd.VAE(comfy.utils.load_torch_file(str(environment.MODELS / name)), dtype=torch.bfloat16)
    model, latent = vae.first_stage_model.to(META), torch.empty(shape, dtype=torch.bfloat16, device=META).movedim(4, 1)
    for module in model.modules():
        if hasattr(module, "optimized_attention"):  # stock's asks the device for its free memory
            module.optimized_attention = lambda q, k, v: (
                v.flatten(2) @ (k.flatten(2).mT @ q.flatten(2)).softmax(1)
            ).view(q.shape)
    with _Unfolding() as tracer:
        model.decode(latent if vae.latent_dim == 3 else latent[:, :, 0])
    return list(tracer.operations)


def _ours(
    network: str, weights: dict[str, torch.Tensor], shape: tuple[int, ...], dtype: torch.dtype, algorithm: str
) -> list[Operation]:
    job = Job(network, weight_shapes(weights), shape, dtype, torch.float32, "cuda")
    tracer, tiling = _Unfolding(), best_plan(job, Policy("gfx1151", 0, 0, True)).tiling
    kernels = Kernels({each: partial(_count_launch, tracer, each.kernel) for each in VARIANTS}, "")
    stored = {name: weight.to(dtype) for name, weight in weights.items()}
    with tracer:
        ws = _Running(stored, META, dtype, tiling, algorithm=algorithm, kernels=kernels)
        list(NETWORKS[network].run(ws, torch.empty(shape[1:], device=META)))
    return tracer.operations


def _count_launch(tracer: Tracer, kernel: str, grid: object, *arguments: Any) -> None:
    """A kernel reads its part of the frame once, and writes its result once, or reads it too if it adds to it."""
    flops = 0
    if kernel == "winograd_input":
        v, step = arguments[5], arguments[-2]
        moved = v.nbytes + len(v) * step**2 * v.shape[2] * 4
    elif kernel == "winograd_output":
        m, add = arguments[0], arguments[5]
        moved = m.nbytes + (1 + add) * len(m) * 36 * m.shape[2] * 4
    else:
        filters, add, (channels, outputs, _, _, rows, columns, zoom) = arguments[4], arguments[9], arguments[-7:]
        moved = filters.nbytes + 2 * rows * columns * (channels // 4**zoom + (1 + add) * outputs)
        flops = 2 * filters.numel() * rows * columns
    tracer.operations.append(Operation(kernel, 0, 0, flops, moved))


if __name__ == "__main__":
    main()
