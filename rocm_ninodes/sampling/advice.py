"""The `speed` of a forecast: its range, and whether to lower it."""

from ..errors import NinodesError
from ..records.outcome import Advice
from .needs import Needs
from .schedule import allowed_calls

SPEEDS, DEFAULT_SPEED = (1.0, 6.0), 2.0
CLOSE, FAR = 0.15, 0.3
LONG_SECONDS = 10.0
"""Shorter work is not worth a coarser setting."""


def check_speed(speed: float) -> None:
    """Raise unless it is one that the node takes."""
    if not SPEEDS[0] <= speed <= SPEEDS[1]:
        raise NinodesError(f"speed is {speed}. Choose a number from {SPEEDS[0]:g} to {SPEEDS[1]:g}.")


def likeness(miss: float | None) -> str:
    """What forecasts that were this far off mean for the picture."""
    if miss is None:
        return "how far that moved the picture is not known"
    if miss <= CLOSE:
        return "the picture should be very near the full run's"
    return "small details may differ from the full run's" if miss <= FAR else "the picture will differ clearly"


def speed_advice(miss: float | None, speed: float, calls: int, needs: Needs, extra: int = 0) -> Advice | None:
    """For forecasts that were not close: the next lower speed at which more of a run's `calls` are real."""
    if miss is None or miss <= CLOSE:
        return None
    now = allowed_calls(calls, speed, needs.calls, extra)
    for lower in (5, 4, 3, 2.5, 2, 1.5):
        if needs.speed <= lower < speed and now < (real := allowed_calls(calls, lower, needs.calls, extra)) < calls:
            more = "once more" if real - now == 1 else f"{real - now} more times"
            return Advice(f"For a closer picture, set speed to {lower:g}. The model then runs {more}.", "speed", lower)
    return Advice("For the exact picture, set speed to 1. No speed in between makes a difference.", "speed", 1)
