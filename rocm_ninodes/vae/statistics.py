"""The candidates for GroupNorm's statistics. Each takes `[pixels, C]`, a gain, a bias and epsilon."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..device.halves import Peak
from ..operations.convolution.description import Activation
from ..operations.objections import no_kernels
from ..operations.samples import Sample, choose, noise, sample_edge
from ..policy import dtype_name
from ..tuning.candidates import Candidate
from .workspace import Workspace

GROUPS = 32
Statistics = Callable[[Workspace, Tensor, Tensor, Tensor, float], Activation]


def in_torch(ws: Workspace, x: Tensor, gain: Tensor, bias: Tensor, epsilon: float) -> Activation:
    """Means and variances of parts combine without the cancellation of a sum of squares."""
    parts = x.split(ws.tiling.pixels(x.shape[1]))
    moments: list[Tensor] = []
    for part in parts:
        moments += torch.batch_norm_update_stats(part.float(), None, None, 0.0)
        ws.checkpoint()
    means, variances = torch.stack(moments).double().view(len(parts), 2, GROUPS, -1).unbind(1)
    shares = means.new_full((len(parts), 1, 1), len(parts[0]) * GROUPS / x.numel())
    shares[-1].fill_(len(parts[-1]) * GROUPS / x.numel())
    mean = (shares * means).sum((0, 2), keepdim=True)
    variance = (shares * (variances + (means - mean) ** 2)).sum((0, 2), keepdim=True)
    exact = gain.view(GROUPS, -1) * torch.rsqrt(variance + epsilon)
    return Activation(exact.flatten().float(), (bias.view(GROUPS, -1) - mean * exact).flatten().float())


def in_kernels(ws: Workspace, x: Tensor, gain: Tensor, bias: Tensor, epsilon: float) -> Activation:
    """The same in two launches, which also find a bound on the result."""
    assert ws.kernels
    (pixels, channels), run = x.shape, ws.kernels.run
    first, second = (ws.kernels.ranked(name, dtype_name(ws.dtype))[0] for name in ("moments", "norm_terms"))
    size = max(256, math.ceil(pixels / second.constants["PARTS"]))
    sizes = {"pixels": pixels, "channels": channels, "size": size, "parts": math.ceil(pixels / size)}
    found, (scales, shifts), peak = map(gain.new_empty, ((3, channels, sizes["parts"]), (2, channels), ()))
    run(first, x=x, found=found, **sizes)
    run(second, found=found, gains=gain, biases=bias, scales=scales, shifts=shifts, peak=peak, epsilon=epsilon, **sizes)
    return Activation(scales, shifts, peak=Peak(peak))


def _unusable(ws: Workspace) -> str | None:
    return no_kernels(ws, dtype_name(ws.dtype), "moments", "norm_terms")


CANDIDATES: list[Candidate[Statistics]] = [
    Candidate("torch", in_torch, "torch"),
    Candidate("fused-moments", in_kernels, "torch", _unusable, kernel=True),
]


def choose_statistics(ws: Workspace, pixels: int, channels: int) -> Statistics:
    """The faster way for a layer."""
    edge = sample_edge(ws, channels)

    def prepare(run: Statistics) -> Callable[[], Tensor]:
        x, (gain, bias) = noise(ws, (edge**2, channels)).add_(0.5), noise(ws, (2, channels)).float()

        def sample() -> Tensor:
            found = run(ws, x, gain, bias, 1e-6)
            assert found.shift is not None
            return torch.cat([found.scale, found.shift])

        return sample

    return choose(ws, CANDIDATES, (ws,), pixels, Sample(f"statistics {channels}", prepare, edge)).run
