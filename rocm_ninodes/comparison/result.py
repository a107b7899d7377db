"""What the editor shows at the end of Compare with stock."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from ..device.meter import Reading
from ..log import size_text
from ..text import table
from .judging import Likeness
from .verdict import difference, verdict

FORMAT = 1
HEADER = ("Stage", "Stock time", "ROCm time", "Stock memory", "ROCm memory")
_LEAST_SECONDS = 0.05
"""A node that is quicker than this on both sides gets no row, unless it samples or takes a VAE."""


@dataclass(frozen=True)
class Measured:
    """A node that ran in every timed run of both sides."""

    title: str
    kind: str
    is_stage: bool
    sides: Sequence[Sequence[Reading]]
    """Stock's runs, and ours."""

    @property
    def is_shown(self) -> bool:
        """Whether it gets a row."""
        return self.is_stage or any(run.seconds >= _LEAST_SECONDS for side in self.sides for run in side)

    @property
    def cells(self) -> list[str]:
        """Its row, without the name."""
        times = [f"{median(run.seconds for run in side):.2f} s" for side in self.sides]
        return [*times, *(size_text(median(run.peak_bytes for run in side)) for side in self.sides)]


def result(nodes: Sequence[Measured], likeness: Likeness, facts: Sequence[str]) -> dict[str, Any]:
    """Its "rows" name nodes by their titles. Its "text" names them by type, and so holds nothing of the user's."""
    runs = range(len(nodes[0].sides[0]))
    stock, ours = ([sum(node.sides[side][run].seconds for node in nodes) for run in runs] for side in (0, 1))
    shown = [node for node in nodes if node.is_shown]
    total = ["All timed nodes", f"{median(stock):.2f} s", f"{median(ours):.2f} s", "", ""]
    words = {"verdict": verdict(stock, ours, likeness, "picture"), "difference": difference(likeness, "picture")}
    timed = "once for these figures" if len(runs) == 1 else f"{len(runs)} times for these medians"
    method = (
        f"Each side ran once to warm up, and then {timed}. Nodes that ComfyUI had kept, such as loaders and "
        "prompts, are not counted. Memory is the most that a stage added."
    )
    if likeness.psnr is not None:
        facts = [f"Largest difference: {likeness.largest:.2g} of black to white. PSNR: {likeness.psnr:.0f} dB.", *facts]
    by_kind = table(HEADER, [*([node.kind, *node.cells] for node in shown), total])
    return {
        "format": FORMAT,
        **words,
        "method": method,
        "header": HEADER,
        "rows": [*([node.title, *node.cells] for node in shown), total],
        "text": "\n".join(["ROCm Ninodes: compare with stock", *words.values(), "", by_kind, "", method, *facts]),
    }
