"""One comparison: what its runs have measured and made, and the result."""

import uuid
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import comfy.model_management as management
import folder_paths
import torch
from PIL import Image
from torch import Tensor

from ...rocm_ninodes import __version__
from ...rocm_ninodes.accuracy import Bound, result_bound, sampled_bound
from ...rocm_ninodes.bench.checking import difference, fault_of, psnr
from ...rocm_ninodes.bench.comparison import Cost, Likeness, Measured, result
from ...rocm_ninodes.device.meter import Reading
from ...rocm_ninodes.errors import NinodesError
from ...rocm_ninodes.hardware import describe
from ...rocm_ninodes.latents import is_finite
from ...rocm_ninodes.records.outcome import BLENDED, RunOutcome
from ...rocm_ninodes.workflows.comparing import OURS, SIDES, STOCK, Plan, stage_nodes, tag_of
from ..host.server import Job, delete_job, running_job, waiting_jobs
from ..host.version import host_version
from ..kept.memory import expire

MOST_TIMED = 3
_MOST_OPEN = 4
_FRAME_MILLISECONDS = 62


class Comparison:
    """Stock's runs come first. Each side's first run warms it up: it loads the models, and runs our races."""

    def __init__(self, plan: Plan, timed: int) -> None:
        self.id, self.plan, self._each = uuid.uuid4().hex, plan, timed + 1
        self.readings: dict[int, dict[str, Reading]] = defaultdict(dict)
        """By run and node."""
        self.outcomes: list[RunOutcome] = []
        self.precisions: dict[bool, set[str]] = {True: set(), False: set()}
        """Of the samplers, and of the VAEs."""
        self.quantized = False
        """Whether a model rounds to 8 bits or fewer, which magnifies any other rounding."""
        self._pictures: dict[tuple[str, int, int], Tensor] = {}
        """By side, output, and the place of its size among those of that output."""
        self._likeness: dict[tuple[int, int, int], Likeness] = {}
        self._stock_varies = False

    @property
    def runs(self) -> range:
        """Their numbers."""
        return range(len(SIDES) * self._each)

    def side(self, run: int) -> str:
        """Stock's or ours."""
        return SIDES[run // self._each]

    def keep(self, run: int, output: int, batches: Sequence[Tensor]) -> None:
        """Judge a run's batches, each `[B, H, W, C]`, against stock's first. Only those and our latest are kept."""
        by_size = defaultdict(list)
        for batch in batches:
            by_size[batch.shape[1:]].append(batch.detach().float().cpu())
        for place, alike in enumerate(by_size.values()):
            picture = alike[0] if len(alike) == 1 else torch.cat(alike)
            if self.side(run) == STOCK:
                first = self._pictures.setdefault((STOCK, output, place), picture)
                self._stock_varies |= is_finite(first) and fault_of(picture, first, self._bound()) is not None
            elif (reference := self._pictures.get((STOCK, output, place))) is not None:
                self._pictures[OURS, output, place] = picture
                self._likeness[run, output, place] = self._judged(picture, reference)

    def _judged(self, picture: Tensor, reference: Tensor) -> Likeness:
        broken = fault_of(picture, reference, None)
        return Likeness(
            difference(picture, reference),
            psnr(picture, reference),
            fault_of(picture, reference, self._bound()),
            "" if broken else self._cause(),
            not broken and _is_black(reference) and not _is_black(picture),
            "the rounding of the model's quantized layers" if self.quantized else "rounding",
        )

    def _bound(self) -> Bound:
        samplers, vaes = (set(self.precisions[samples]) for samples in (True, False))
        for outcome in self.outcomes:
            (samplers if outcome.role == "sample" else vaes).update({outcome.precision, outcome.weights_in} - {""})
        return sampled_bound([*samplers, *["bf16"] * self.quantized], vaes) if samplers else result_bound(vaes)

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
            "stock blends its tiles": self.plan.blends,
        }
        return next((cause for cause, holds in causes.items() if holds), "")

    def result(self) -> dict[str, Any]:
        """For web/compare.js. It writes the pictures to ComfyUI's temporary folder."""
        if any(run not in self.readings for run in self.runs) or self.jobs():
            raise NinodesError("The comparison has not finished, so there is no result.")
        if not (self._likeness and (measured := self._measured())):
            raise NinodesError("No picture was made on both sides, so there is nothing to compare.")
        worst = max(
            self._likeness.values(),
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
        stock, found = self.plan.sides[STOCK], []
        timed = [run for run in self.runs if run % self._each]
        stages = set(stage_nodes(stock))
        for key in (key for key in stock.nodes if all(key in self.readings[run] for run in timed)):
            sides = ([self.readings[run][key] for run in timed if self.side(run) == side] for side in SIDES)
            costs = (
                Cost([reading.seconds for reading in side], [reading.peak_bytes for reading in side]) for side in sides
            )
            found.append(Measured(stock.title(key), stock.name(key), key in stages, *costs))
        return found

    def _facts(self) -> list[str]:
        hardware, shapes = describe(management.get_torch_device()), []
        for (side, _, _), picture in self._pictures.items():
            if side == STOCK:
                shapes.append(f"{len(picture)} x {picture.shape[2]}x{picture.shape[1]}")
        used = sorted(
            {*self.precisions[True], *self.precisions[False], *(outcome.precision for outcome in self.outcomes)} - {""}
        )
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
        folder, names = Path(folder_paths.get_temp_directory()), {}
        folder.mkdir(parents=True, exist_ok=True)
        for side, pictures in zip(SIDES, (stock, ours), strict=True):
            first, *rest = map(_image, pictures[shown])
            names[side] = f"rocm-compare-{self.id}-{output}-{place}-{side}.{'webp' if rest else 'png'}"
            moving: dict[str, Any] = {
                "save_all": True,
                "append_images": rest,
                "duration": _FRAME_MILLISECONDS,
                "quality": 95,
                "method": 0,
            }
            first.save(folder / names[side], **(moving if rest else {}))
        return names


_open: dict[str, Comparison] = {}


def begin(plan: Plan, timed: int) -> Comparison:
    """Those that a closed browser has left are dropped in time, with their pictures."""
    comparison = Comparison(plan, timed)
    _open[comparison.id] = comparison
    for old in list(_open)[:-_MOST_OPEN]:
        end(old)
    return comparison


def find(comparison_id: str) -> Comparison:
    """One that has begun and not ended."""
    if (comparison := _open.get(comparison_id)) is None:
        raise NinodesError("This comparison has ended. Start Compare with stock again.")
    return comparison


def end(comparison_id: str) -> None:
    """Stop its runs and nobody else's, and let go of its pictures and of kept weights."""
    if (comparison := _open.pop(comparison_id, None)) is not None:
        for job in comparison.jobs():
            delete_job(job.id)
            if running_job(job.id):
                management.interrupt_current_processing()
        expire()


def _is_black(picture: Tensor) -> bool:
    """NaN is saved as black."""
    return not (is_finite(picture) and picture.any())


def _image(picture: Tensor) -> Image.Image:
    levels = picture.nan_to_num().clamp(0, 1).mul(255).round().byte()
    return Image.fromarray((levels[..., :3] if levels.shape[-1] >= 3 else levels[..., 0]).contiguous().numpy())
