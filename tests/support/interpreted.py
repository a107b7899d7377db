"""Run under TRITON_INTERPRET=1, which must be set before Triton is imported."""

import sys

import torch
from places import ROOT

sys.path.append(str(ROOT))
from plain_vaes import CPU, PlainKL, PlainWan, noise, run_engine

from rocm_ninodes.kernels.launch import Kernels, load
from rocm_ninodes.kernels.trial import check
from rocm_ninodes.kernels.variants import VARIANTS, ranked

# The interpreter has no bf16 arithmetic. Those variants share their source and blocks with the fp16 ones.
LAUNCHES = load([variant for variant in VARIANTS if variant.dtype != "bf16"], "")


def references():
    for variant, launch in LAUNCHES.items():
        check(variant, launch, CPU)


def decoders():
    for network, plain, latent in (
        ("KL decode", PlainKL(), noise(1, 1, 4, 5, 4)),
        ("WAN 2.1 decode", PlainWan(), noise(1, 2, 1, 2, 16)),
    ):
        expected = plain.decode(latent)
        for dtype, name, tolerance in ((torch.float32, "fused-winograd", 1e-4), (torch.float16, "fused-direct", 2e-2)):
            outcome = run_engine(network, plain.weights, latent, dtype=dtype, kernels=Kernels(LAUNCHES, "", True))
            assert outcome.algorithms[name] >= 9, outcome.algorithms
            assert (outcome.output - expected).abs().max() < tolerance, (network, name)


def large_offsets():
    """The last pixels of a frame of over 2**31 values. Only the pages that are touched take memory."""
    edge, channels = 8200, 32
    x, out = (torch.empty(edge, edge, channels, dtype=torch.float16) for _ in range(2))
    x[-8:, -8:], out[-6:, -6:], zeros = noise(8, 8, channels), 0, torch.zeros(channels)
    filters = (noise(3, 3, channels, channels) / 16).half()
    sizes = (edge, edge, channels, channels, edge - 6, edge - 6, 6, 6, 0)
    LAUNCHES[ranked("implicit_conv", "fp16", channels)[0]](
        (1, 1, 1), x, zeros, zeros, zeros, filters, zeros, out, 0, 1.0, 0, *sizes
    )
    expected = torch.nn.functional.conv2d(
        x[-7:, -7:].float().permute(2, 0, 1), filters.float().permute(3, 2, 0, 1), padding=1
    )
    assert torch.allclose(out[-6:, -6:].float(), expected[:, 1:, 1:].permute(1, 2, 0), atol=5e-3)


globals()[sys.argv[1]]()
