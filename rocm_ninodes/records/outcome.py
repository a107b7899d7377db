"""What happened in one run of one node, as data. The sentences that people read are made from it, and never parsed."""

from dataclasses import dataclass, field

from ..log import size_text

OURS, STOCK, BLENDED = "ours", "stock", "blended"
"""The routes: our own code; ComfyUI's; ComfyUI's in tiles that are blended, which is not exact."""


@dataclass
class RunOutcome:
    """A capture holds these fields under "outcome"."""

    node: str
    route: str = OURS
    work: str = ""
    """What was done, for a person."""
    precision: str = ""
    """What it computed in, as the `precision` input spells it."""
    details: list[str] = field(default_factory=list)
    """More on the work, for a person."""
    reason: str | None = None
    """Why the route is not ours."""
    choices: dict[str, int] = field(default_factory=dict)
    """How often each algorithm or saving was used."""
    aside: dict[str, str] = field(default_factory=dict)
    """By what was not done, the reason."""
    candidates: dict[str, dict[str, str]] = field(default_factory=dict)
    """By the kind and shape of a layer: why each other candidate did not run it."""
    figures: dict[str, float] = field(default_factory=dict)
    """What the work measured of itself, by name."""
    warnings: list[str] = field(default_factory=list)
    profile: str = ""
    seconds: float = 0.0
    peak_bytes: int = 0
    advice: list[str] = field(default_factory=list)
    """What the user can do about this run."""
    weights_in: str = ""
    """The 16-bit precision that a VAE's weights were loaded in, where it computed more finely than that."""
    size: list[int] = field(default_factory=list)
    """What a VAE decoded or encoded: how many pictures or clips, the frames of each, and their width and height."""

    @property
    def approximate(self) -> bool:
        """Whether it skipped steps or blended tiles, so that no bound holds."""
        return self.route == BLENDED or bool(self.figures.get("forecast") or self.figures.get("step caches"))

    @property
    def exact(self) -> bool:
        """Whether the result is stock's, up to rounding in its precision."""
        return not (self.approximate or self.weights_in or self.precision == "mixed")

    @property
    def summary(self) -> str:
        """What ran."""
        work = f"{self.work} in {self.precision}" if self.precision else self.work
        text = ", ".join([work, *self.details, *([f"because {self.reason}"] if self.reason else [])])
        notes = [f"{what}, because {why}" for what, why in self.aside.items()]
        notes += [f"{name} x{count}" for name, count in sorted(self.choices.items())]
        return f"{text} ({', '.join(notes)})" if notes else text

    @property
    def line(self) -> str:
        """For the log."""
        costs = f"{self.seconds:.2f} s; peak memory +{size_text(self.peak_bytes)}"
        return f"{self.node}: {self.summary}; {self.profile} policy; {costs}"
