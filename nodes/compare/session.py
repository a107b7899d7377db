"""One comparison: what its runs have measured and made, and the result."""

import uuid
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import comfy.model_management as management
import folder_paths
import torch
from torch import Tensor

from ...rocm_ninodes import __version__
from ...rocm_ninodes.accuracy import Bound, bound_for
from ...rocm_ninodes.comparison.judging import Likeness, likeness_of
from ...rocm_ninodes.comparison.prompts import SIDES, Pairing, stage_nodes, tag_of
from ...rocm_ninodes.comparison.result import Measured, result
from ...rocm_ninodes.device.meter import Reading
from ...rocm_ninodes.errors import NinodesError
from ...rocm_ninodes.hardware import describe
from ...rocm_ninodes.latents import is_finite
from ...rocm_ninodes.policy import dtype_name
from ...rocm_ninodes.records.outcome import BLENDED, OURS, STOCK, RunOutcome
from ..host.patchers import compute_dtype
from ..host.quantized import is_quantized
from ..host.server import Job, delete_job, running_job, waiting_jobs
from ..host.version import host_version
from ..kept.memory import expire
from ..run import history, life
from .recorder import ENDED, RECORDERS, image_of, recorder_of

MOST_TIMED = 3
_MOST_OPEN = 4
_CLIP_OPTIONS = {"duration": 62, "quality": 95, "method": 0}
"""For WebP. The duration is that of a frame, in milliseconds."""


class Comparison:
    """Stock's runs come first. Each side's first run warms it up: it loads the models, and runs our races."""

    def __init__(self, pairing: Pairing, timed: int) -> None:
        self.id = uuid.uuid4().hex
        self.pairing = pairing
        self._each = timed + 1
        self.readings: dict[int, dict[str, Reading]] = defaultdict(dict)
        """By run and node."""
        self.outcomes: list[RunOutcome] = []
        self.sampler_precisions: set[str] = set()
        self.vae_precisions: set[str] = set()
        self.quantized = False
        """Whether a model rounds to 8 bits or fewer, which magnifies any other rounding."""
        self._pictures: dict[tuple[str, int, int], Tensor] = {}
        """By side, output, and the place of its size among those of that output."""
        self._likeness: list[Likeness] = []
        self._stock_varies = False

    @property
    def runs(self) -> dict[int, str]:
        """The side of each run, by its number."""
        return dict(enumerate(side for side in SIDES for _ in range(self._each)))

    def look(self, stage: str, model: Any) -> Any:
        """Note the precision of a model, a guider or a VAE."""
        patcher = getattr(model, "model_patcher", model)
        if hasattr(patcher, "get_model_object"):
            self.sampler_precisions.add(dtype_name(compute_dtype(patcher)))
            self.quantized |= any(map(is_quantized, patcher.model.parameters()))
        elif hasattr(model, "vae_dtype"):
            self.vae_precisions.add(dtype_name(model.vae_dtype))
        return model

    def keep(self, run: int, index: int, values: Sequence[Tensor]) -> None:
        """Judge a run's batches, each `[B, H, W, C]`, against stock's first. Only those and our latest are kept."""
        self.outcomes += history.outcomes_so_far(life.in_force())
        by_size = defaultdict(list)
        for batch in values:
            by_size[batch.shape[1:]].append(batch.detach().float().cpu())
        for place, alike in enumerate(by_size.values()):
            picture = alike[0] if len(alike) == 1 else torch.cat(alike)
            if run < self._each:
                first = self._pictures.setdefault((STOCK, index, place), picture)
                self._stock_varies |= is_finite(first) and bool(likeness_of(picture, first, self._bound()).fault)
            elif (reference := self._pictures.get((STOCK, index, place))) is not None:
                self._pictures[OURS, index, place] = picture
                self._likeness.append(self._judged(picture, reference))

    def _judged(self, picture: Tensor, reference: Tensor) -> Likeness:
        found = likeness_of(picture, reference, self._bound())
        if found.fault and found.largest is None:  # nothing excuses NaN or another shape
            return found
        return replace(
            found,
            cause=self._cause() if found.fault else "",
            stock_is_black=_is_black(reference) and not _is_black(picture),
            rounding="the rounding of the model's quantized layers" if self.quantized else "rounding",
        )

    def _bound(self) -> Bound:
        samplers = {*self.sampler_precisions, *["bf16"] * self.quantized}
        vaes = set(self.vae_precisions)
        for outcome in self.outcomes:
            (samplers if outcome.role == "sample" else vaes).update({outcome.precision, outcome.weights_in} - {""})
        return bound_for(samplers, vaes)

    def _cause(self) -> str:
        sampled = [(outcome.steps, outcome.precision) for outcome in self.outcomes if outcome.steps]
        causes = {
            "it forecasts steps": any(steps.forecast for steps, _ in sampled),
            "stock's step cache spoils its own input in fp32, which ROCm prevents": any(
                steps.stock_cache and precision == "fp32" for steps, precision in sampled
            ),
            "stock's own runs differ from each other too": self._stock_varies,
            "a step cache may skip other steps on each side": any(steps.skipped for steps, _ in sampled),
            "it had to blend tiles": any(outcome.route == BLENDED for outcome in self.outcomes),
            "stock blends its tiles": self.pairing.blends,
        }
        return next((cause for cause, holds in causes.items() if holds), "")

    def result(self) -> dict[str, Any]:
        """For web/compare.js. It writes the pictures to ComfyUI's temporary folder."""
        if any(run not in self.readings for run in self.runs) or self.jobs():
            raise NinodesError("The comparison has not finished, so there is no result.")
        if not (self._likeness and (measured := self._measured())):
            raise NinodesError("No picture was made on both sides, so there is nothing to compare.")
        worst = max(
            self._likeness,
            key=lambda found: (found.stock_is_black, bool(found.fault), found.largest is None, found.largest or 0),
        )
        try:
            pairs = [self._written(*key[1:]) for key in self._pictures if key[0] == OURS]
        except OSError as error:
            raise NinodesError(
                f"The pictures cannot be written to ComfyUI's temporary folder: {error.strerror}."
            ) from error
        return {**result(measured, worst, self._facts()), "pictures": pairs}

    def jobs(self) -> list[Job]:
        """Its prompts that run, or have yet to."""
        return [job for job in waiting_jobs() if tag_of(job.prompt).get("comparison") == self.id]

    def _measured(self) -> list[Measured]:
        stock = self.pairing.sides[STOCK]
        stages = set(stage_nodes(stock))
        timed = [[self.readings[start + run] for run in range(1, self._each)] for start in (0, self._each)]
        return [
            Measured(stock.title(key), stock.name(key), key in stages, [[run[key] for run in side] for side in timed])
            for key in stock.nodes
            if all(key in run for side in timed for run in side)
        ]

    def _facts(self) -> list[str]:
        hardware = describe(management.get_torch_device())
        stocks = (picture for key, picture in self._pictures.items() if key[0] == STOCK)
        shapes = [f"{len(picture)} x {picture.shape[2]}x{picture.shape[1]}" for picture in stocks]
        ran_in = {outcome.precision for outcome in self.outcomes if outcome.precision}
        used = sorted(self.sampler_precisions | self.vae_precisions | ran_in)
        return [
            f"Pictures or frames: {', '.join(shapes)}. Precisions: {', '.join(used)}. Weights: the workflow's own.",
            f"{hardware.name}; ROCm Ninodes {__version__}; ComfyUI {host_version()}; torch {torch.__version__}",
        ]

    def _written(self, output: int, place: int) -> dict[str, str]:
        """A clip moves. Of a batch of pictures, the one that differs most is shown."""
        stock, ours = (self._pictures[side, output, place] for side in SIDES)
        is_clip = len(stock) > 1 and any(
            outcome.role == "decode" and outcome.size[1:2] > [1] for outcome in self.outcomes
        )
        shown = slice(None) if is_clip else slice(1)
        if not is_clip and stock.shape == ours.shape:
            at = int((stock - ours).nan_to_num(1.0).abs().flatten(1).amax(1).argmax())
            shown = slice(at, at + 1)
        folder = Path(folder_paths.get_temp_directory())
        names = {}
        folder.mkdir(parents=True, exist_ok=True)
        for side, pictures in zip(SIDES, (stock, ours), strict=True):
            first, *rest = map(image_of, pictures[shown])
            names[side] = f"rocm-compare-{self.id}-{output}-{place}-{side}.{'webp' if rest else 'png'}"
            moving = {"save_all": True, "append_images": rest, **_CLIP_OPTIONS} if rest else {}
            first.save(folder / names[side], None, **moving)
        return names


def begin(pairing: Pairing, timed: int) -> Comparison:
    """Open a comparison. Those that a closed browser has left are dropped in time, with their pictures."""
    comparison = Comparison(pairing, timed)
    RECORDERS[comparison.id] = comparison
    for old in list(RECORDERS)[:-_MOST_OPEN]:
        end(old)
    return comparison


def find(comparison_id: str) -> Comparison:
    """A comparison that has begun and not ended."""
    if not isinstance(comparison := recorder_of(comparison_id), Comparison):
        raise NinodesError(ENDED)
    return comparison


def end(comparison_id: str) -> None:
    """Stop its runs and nobody else's, and let go of its pictures and of kept weights."""
    if isinstance(comparison := RECORDERS.pop(comparison_id, None), Comparison):
        for job in comparison.jobs():
            delete_job(job.id)
            if running_job(job.id):
                management.interrupt_current_processing()
        expire()


def _is_black(picture: Tensor) -> bool:
    """NaN is saved as black."""
    return not (is_finite(picture) and picture.any())
