"""Run under TRITON_INTERPRET=1, which must be set before Triton is imported."""

import sys

import torch
from places import ROOT

sys.path.append(str(ROOT))
from plain_vaes import CPU, noise

from rocm_ninodes.kernels.compiler import launcher
from rocm_ninodes.kernels.launch import Kernels
from rocm_ninodes.kernels.ops import VAE_OPERATIONS, VARIANTS
from rocm_ninodes.kernels.trial import check
from rocm_ninodes.operations.context import Tiling
from rocm_ninodes.operations.convolution.description import Conv, Layer
from rocm_ninodes.operations.convolution.staged import fused_direct
from rocm_ninodes.vae.workspace import Workspace

# The interpreter has no bf16 arithmetic. The VAE's variants in it share their source and blocks with the fp16 ones.
LAUNCHES = {
    variant: launcher(variant)
    for variant in VARIANTS.values()
    if variant.dtype != "bf16" or variant.operation not in VAE_OPERATIONS
}


def references():
    for variant, launch in LAUNCHES.items():
        check(variant, launch, CPU)


def large_offsets():
    """The last pixels of a frame of over 2**31 values. Only the pages that are touched take memory."""
    edge, channels = 8200, 32
    x, out = (torch.empty(1, edge, edge, channels, dtype=torch.float16) for _ in range(2))
    x[0, -8:, -8:], weight = noise(8, 8, channels), (noise(channels, channels, 1, 3, 3) / 16).half()
    ws = Workspace(CPU, torch.float16, Tiling(32, 1, 1), {}, kernels=Kernels(LAUNCHES, ""))
    fused_direct(ws, Layer(Conv(weight, torch.zeros(channels).half()), x, out))(edge - 6, edge - 6, 6, 6)
    expected = torch.nn.functional.conv2d(x[0, -7:, -7:].float().permute(2, 0, 1), weight[:, :, 0].float(), padding=1)
    assert torch.allclose(out[0, -6:, -6:].float(), expected[:, 1:, 1:].permute(1, 2, 0), atol=5e-3)


globals()[sys.argv[1]]()
