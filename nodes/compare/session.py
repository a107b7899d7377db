"""One comparison: what its runs have measured and made, and the result."""

import uuid
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import comfy.model_management as management
import folder_paths
import torch
from PIL import Image
from torch import Tensor

from ...rocm_ninodes import __version__
from ...rocm_ninodes.accuracy import Bound
from ...rocm_ninodes.bench.checking import bound_for, difference, fault_of, psnr
from ...rocm_ninodes.bench.comparison import Cost, Likeness, Measured, result
from ...rocm_ninodes.device.meter import Reading
from ...rocm_ninodes.doctor.account import direction, samples
from ...rocm_ninodes.errors import NinodesError
from ...rocm_ninodes.hardware import describe
from ...rocm_ninodes.records.outcome import RunOutcome
from ...rocm_ninodes.workflows.comparing import OURS, SIDES, STOCK, Plan, stage_nodes
from ..recording import host_version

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
        self.on_end = ExitStack()
        self._pictures: dict[tuple[str, int], Tensor] = {}
        self._likeness: dict[tuple[int, int], Likeness] = {}
        self._stock_varies = False

    @property
    def runs(self) -> range:
        """Their numbers."""
        return range(len(SIDES) * self._each)

    def side(self, run: int) -> str:
        """Stock's or ours."""
        return SIDES[run // self._each]

    def keep(self, run: int, index: int, picture: Tensor) -> None:
        """Judge a run's `[B, H, W, C]` against stock's first. Only that and our latest are kept."""
        picture = picture.detach().float().cpu()
        reference = self._pictures.setdefault((STOCK, index), picture)
        if self.side(run) == STOCK:
            self._stock_varies |= picture is not reference and fault_of(picture, reference, self._bound()) is not None
            return
        self._pictures[OURS, index], excuse = picture, self._excuse()
        fault = fault_of(picture, reference, None if excuse else self._bound())
        self._likeness[run, index] = Likeness(difference(picture, reference), psnr(picture, reference), fault, excuse)

    def _bound(self) -> Bound:
        records = [{"samples": kind, "precisions": names} for kind, names in self.precisions.items()]
        for each in self.outcomes:
            if each.precision and (samples(each) or direction(each)):
                records.append({"samples": samples(each), "precisions": {each.precision, each.weights_in} - {""}})
        return bound_for(records)

    def _excuse(self) -> str:
        if any(each.figures.get("forecast") for each in self.outcomes):
            return "it forecasts steps"
        if any(each.approximate for each in self.outcomes):
            return "steps were skipped or tiles blended"
        if self._stock_varies:
            return "stock's own runs differ from each other too"
        return "stock blends its tiles" if self.plan.blends else ""

    def result(self) -> dict[str, Any]:
        """For web/compare.js. It writes the pictures to ComfyUI's temporary folder."""
        indices = range(len(self.plan.pictures))
        if any((run, index) not in self._likeness for run in self.runs[self._each :] for index in indices):
            raise NinodesError("The comparison has not finished, so there is no result.")
        if not (measured := self._measured()):
            raise NinodesError("No node ran on both sides, so there is nothing to compare.")
        worst = max(
            self._likeness.values(), key=lambda each: (bool(each.fault), each.largest is None, each.largest or 0)
        )
        pairs = [self._written(index) for index in indices]
        return {**result(measured, worst, self._facts()), "pictures": pairs, "note": self.plan.note}

    def _measured(self) -> list[Measured]:
        stock, found = self.plan.sides[STOCK], []
        timed = [run for run in self.runs if run % self._each]
        stages = set(stage_nodes(stock))
        for key in (key for key in stock.nodes if all(key in self.readings[run] for run in timed)):
            sides = ([self.readings[run][key] for run in timed if self.side(run) == side] for side in SIDES)
            costs = (Cost([each.seconds for each in side], [each.peak_bytes for each in side]) for side in sides)
            found.append(Measured(stock.title(key), stock.name(key), key in stages, *costs))
        return found

    def _facts(self) -> list[str]:
        hardware, shapes = describe(management.get_torch_device()), []
        for (side, _), picture in self._pictures.items():
            if side == STOCK:
                shapes.append(f"{len(picture)} x {picture.shape[2]}x{picture.shape[1]}")
        used = sorted(
            {*self.precisions[True], *self.precisions[False], *(each.precision for each in self.outcomes)} - {""}
        )
        return [
            f"Pictures or frames: {', '.join(shapes)}. Precisions: {', '.join(used)}. Weights: the workflow's own.",
            f"{hardware.name}; ROCm Ninodes {__version__}; ComfyUI {host_version()}; torch {torch.__version__}",
        ]

    def _written(self, index: int) -> dict[str, str]:
        """A clip moves. Of a batch of pictures, the one that differs most is shown."""
        stock, ours = (self._pictures[side, index] for side in SIDES)
        is_clip = len(stock) > 1 and any(direction(each) == "decode" and each.size[1:2] > [1] for each in self.outcomes)
        shown = slice(None) if is_clip else slice(1)
        if not is_clip and stock.shape == ours.shape:
            at = int((stock - ours).nan_to_num(1.0).abs().flatten(1).amax(1).argmax())
            shown = slice(at, at + 1)
        folder, names = Path(folder_paths.get_temp_directory()), {}
        folder.mkdir(parents=True, exist_ok=True)
        for side, pictures in zip(SIDES, (stock, ours), strict=True):
            first, *rest = map(_image, pictures[shown])
            names[side] = f"rocm-compare-{self.id}-{index}-{side}.{'webp' if rest else 'png'}"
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
    """Let go of its pictures."""
    if (comparison := _open.pop(comparison_id, None)) is not None:
        comparison.on_end.close()


def _image(picture: Tensor) -> Image.Image:
    levels = picture.nan_to_num().clamp(0, 1).mul(255).round().byte()
    return Image.fromarray((levels[..., :3] if levels.shape[-1] >= 3 else levels[..., 0]).contiguous().numpy())
