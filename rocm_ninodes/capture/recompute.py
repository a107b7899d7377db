"""A capture's decode or encode again, by the engine and in plain torch, so that a wrong picture cannot match itself."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..accuracy import Bound, breach_by_fp64, error_of, result_bound
from ..device.flags import without_miopen
from ..errors import NonFiniteError
from ..hardware import describe
from ..kernels.launch import kernels_for
from ..policy import MIXED, dtype_name, policy_for, requested_vae_dtype
from ..store import store_for
from ..vae.engine import run_plan
from ..vae.networks import family_of
from ..vae.plain import run_plainly
from ..vae.plan import Job, make_plan, weight_shapes

PLAIN_PIXELS = 512 * 512
"""Over all frames. Of anything larger, plain torch gets a corner, as the whole could take hours and all memory."""


@dataclass(frozen=True)
class Recomputation:
    """Clips are `[B, T, H, W, C]`, with pixels of 0 to 1."""

    network: str
    weights: Mapping[str, Tensor]
    precision: str
    tile: int
    profile: str
    device: torch.device

    def by_engine(self, clip: Tensor) -> Tensor:
        """As a node would run it."""
        hardware, mixed = describe(self.device), self.precision == MIXED
        dtype, shapes = requested_vae_dtype(self.precision) or torch.float32, weight_shapes(self.weights)
        job = Job(self.network, shapes, tuple(clip.shape), dtype, torch.float32, self.device.type, mixed)
        plan = make_plan(job, replace(policy_for(hardware), profile=self.profile), self.tile)
        with without_miopen(hardware):
            store, kernels = store_for(hardware), kernels_for(hardware, self.device, dtype, mixed=mixed)
            outcome = run_plan(plan, self.weights, self._before(clip), self.device, store=store, kernels=kernels)
        return self._after(outcome.output)

    def plainly(self, clip: Tensor, dtype: torch.dtype) -> Tensor:
        """On the CPU."""
        weights = {name: weight.to(dtype) for name, weight in self.weights.items()}
        return self._after(run_plainly(self.network, weights, self._before(clip.to(dtype))))

    def corner(self, clip: Tensor) -> Tensor:
        """All of a small clip, and otherwise a part that has at most PLAIN_PIXELS."""
        scales, (batch, frames, height, width, _) = family_of(self.network).scales(self.weights), clip.shape
        cell, step = (scales.pixels, max(scales.frames, 1)) if self._decodes else (1, 1)
        if batch * (1 + (frames - 1) * step) * height * width * cell**2 <= PLAIN_PIXELS:
            return clip
        shown = 1 + scales.frames if frames > 1 else 1
        edge = math.isqrt(PLAIN_PIXELS // shown) // scales.pixels * scales.pixels // cell
        return clip[:1, : 1 + (shown - 1) // step, :edge, :edge]

    def breach(self, clip: Tensor, results: Mapping[str, Tensor], bound: Bound) -> str | None:
        """Which of some results for a clip is wrong. Where fp32 itself is too coarse for an input, fp64 decides."""
        plain, truth = self.plainly(clip, torch.float32), None
        for name, result in results.items():
            if bound.breach(error_of(result, plain)):
                truth = self.plainly(clip, torch.float64) if truth is None else truth
                if breach := breach_by_fp64(result, plain, truth, bound):
                    return f"against plain torch, {name} has {breach}"
        return None

    @property
    def _decodes(self) -> bool:
        return self.network.endswith("decode")

    def _before(self, clip: Tensor) -> Tensor:
        return clip if self._decodes else clip * 2 - 1

    def _after(self, clip: Tensor) -> Tensor:
        return clip.add_(1).div_(2).clamp_(0, 1) if self._decodes else clip


def recompute(
    capture: Mapping[str, Any], weights: Mapping[str, Tensor], precision: str, tile: int | None, device: torch.device
) -> tuple[str, float | None, str | None]:
    """What was checked, the largest difference from the recorded output, and what is wrong."""
    computation, failure = capture["computation"], (capture.get("error") or {}).get("type")
    network, clip = computation["network"], computation["clip"]
    recorded_in = MIXED if computation.get("mixed") else dtype_name(computation["dtype"])
    precision, tile = recorded_in if precision == "auto" else precision, computation["tile"] if tile is None else tile
    work = Recomputation(network, weights, precision, tile, capture["policy"]["fields"]["profile"], device)
    checked = f"{network} in full"
    try:
        result = work.by_engine(clip)
    except NonFiniteError:
        return checked, None, None if failure == NonFiniteError.__name__ else "the result is not finite"
    if failure is not None:
        return checked, None, f"it succeeds, and {failure} was recorded"
    output = capture["output"]["samples"] if isinstance(capture["output"], dict) else capture["output"]
    recorded = output if network.endswith("decode") else output.movedim(1, -1)
    if result.numel() != recorded.numel() or result.shape[2:] != recorded.shape[-3:]:
        return checked, math.inf, f"the shape is {list(result.shape)}, and {list(recorded.shape)} was recorded"
    recorded = recorded.reshape(result.shape)  # nodes join batch and frames in different ways
    error, bound = error_of(result, recorded), result_bound([precision, recorded_in, dtype_name(recorded.dtype)])
    if (corner := work.corner(clip)) is clip:
        wrong = work.breach(clip, {"the replay": result, "the recorded output": recorded}, bound)
        return f"{checked}, also in plain torch", error.largest, wrong
    wrong = work.breach(corner, {"the replay": work.by_engine(corner)}, bound)
    if breach := bound.breach(error):
        wrong = wrong or f"against the recorded output, the replay has {breach}"
    return f"{checked}, and a corner in plain torch", error.largest, wrong
