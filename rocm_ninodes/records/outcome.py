"""What happened in one run of one node, as data. Sentences are made from these fields, and never parsed."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Final, Literal

from ..log import size_text

Role = Literal["load", "sample", "forecast", "decode", "encode", "upscale", "write", "setup"]
"""A "forecast" lies within a sampler's run. "setup" only hands on a model or a VAE."""
Route = Literal["ours", "stock", "blended"]
OURS: Final = "ours"
STOCK: Final = "stock"
BLENDED: Final = "blended"
"""In tiles that are blended, which is not exact."""
SIXTEEN_BITS = ("fp16", "bf16")


class Fidelity(IntEnum):
    """The one scale, from the finest. It measures what was added to the model's own rounding."""

    EXACT = 0
    NEARLY_EXACT = 1
    ROUNDED = 2
    APPROXIMATE = 3


@dataclass(frozen=True)
class Advice:
    """A sentence, and the input that it tells the user to set, if it does."""

    text: str
    input: Literal["", "precision", "speed"] = ""
    value: str | float | None = None


@dataclass(frozen=True)
class Aside:
    """A way to save time that was not used."""

    what: str
    cause: str
    lost: bool = False
    """Whether it may well have gained. One that lost its race, or does not suit the model, is no loss."""
    remedy: Advice | None = None


@dataclass
class Steps:
    """Of a sampler. Each count but `total` is of calls to the model, of which some samplers make two a step."""

    total: int
    real: int = 0
    forecast: int = 0
    skipped: int = 0
    """By another node."""
    miss: float | None = None
    """How far forecasts were from the real steps that followed."""
    stock_cache: bool = False
    """Whether ComfyUI's EasyCache or LazyCache was attached."""
    foreign: bool = False
    """Whether another pack's code was attached."""
    unseen: bool = False
    """Whether either was, and the model's layers could not be watched for skipped steps."""
    forecastable: bool = False
    """Whether a forecast at the default speed would have run. Only a long run is asked."""


@dataclass
class RunOutcome:
    """A capture holds these fields under "outcome"."""

    node: str
    role: Role = "setup"
    parent: str = ""
    """The run that this one was a part of."""
    route: Route = OURS
    reason: str | None = None
    """Why the route is not ours."""
    work: str = ""
    details: list[str] = field(default_factory=list)
    """These two say what was done, for the log."""
    precision: str = ""
    """What it computed in, as the `precision` input spells it."""
    stock_precision: str = ""
    """What a sampler would have computed in without that input."""
    weights_in: str = ""
    """The 16-bit precision that a VAE's weights were loaded in, where it computed more finely than that."""
    size: list[int] = field(default_factory=list)
    """Of pixels: how many pictures or clips, the frames of each, and their width and height."""
    steps: Steps | None = None
    restored: int = 0
    """The first so many of those steps came from a saved run."""
    used: list[str] = field(default_factory=list)
    """What ran on our code, such as "fused attention"."""
    aside: list[Aside] = field(default_factory=list)
    choices: dict[str, int] = field(default_factory=dict)
    """How often each algorithm or saving was used."""
    candidates: dict[str, dict[str, str]] = field(default_factory=dict)
    """By the kind and shape of a layer: why each other candidate did not run it."""
    warnings: list[str] = field(default_factory=list)
    advice: list[Advice] = field(default_factory=list)
    profile: str = ""
    seconds: float = 0.0
    tuning_seconds: float = 0.0
    """The part of `seconds` that went into trials and races."""
    peak_bytes: int = 0
    kept_bytes: int = 0
    """Of its models' dequantized weights, which stay for the next run."""

    @property
    def fidelity(self) -> Fidelity:
        """The one definition of exact: stock's result, up to the rounding that the model has in stock."""
        if self.route == BLENDED or (self.steps and self.steps.forecast + self.steps.skipped):
            return Fidelity.APPROXIMATE
        if self.role == "sample":
            order = ("fp32", *SIXTEEN_BITS)
            known = {self.precision, self.stock_precision} <= set(order)
            rounded = known and order.index(self.precision) > order.index(self.stock_precision)
        else:  # an upscale model is in 16 bits only where another pack has put it there
            rounded = self.role != "upscale" and (bool(self.weights_in) or self.precision in SIXTEEN_BITS)
        return Fidelity.ROUNDED if rounded else Fidelity.NEARLY_EXACT if self.precision == "mixed" else Fidelity.EXACT

    @property
    def summary(self) -> str:
        """What ran."""
        work = f"{self.work} in {self.precision}" if self.precision else self.work
        if self.role in ("decode", "encode", "upscale") and self.route == OURS and self.fidelity == Fidelity.EXACT:
            work = f"exact {work}"
        kept = [f"{size_text(self.kept_bytes)} of weights kept"] if self.kept_bytes else []
        text = ", ".join([work, *self.details, *kept, *([f"because {self.reason}"] if self.reason else [])])
        notes = [f"{unused.what}, because {unused.cause}" for unused in self.aside]
        notes += [f"{name} x{count}" for name, count in sorted(self.choices.items())]
        return f"{text} ({', '.join(notes)})" if notes else text

    @property
    def line(self) -> str:
        """For the log."""
        once = f", of which {self.tuning_seconds:.2f} s for trials and races" if self.tuning_seconds else ""
        costs = f"{self.seconds:.2f} s{once}; peak memory +{size_text(self.peak_bytes)}"
        return f"{self.node}: {self.summary}; {self.profile} policy; {costs}"


def set_precision(value: str, purpose: str = "") -> Advice:
    """The usual advice. `purpose` goes on from the value, as in ", which saves the first attempt"."""
    return Advice(f"Set precision to {value}{purpose}.", "precision", value)
