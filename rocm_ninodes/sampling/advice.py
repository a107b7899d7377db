"""The `speed` of a forecast: its range, and whether to lower it. docs/forecasting.md says how the limits were found."""

from ..errors import NinodesError

SPEEDS = (1.0, 6.0)
CLOSE, FAR = 0.15, 0.3


def check_speed(speed: float) -> None:
    """Raise unless it is one that the node takes."""
    if not SPEEDS[0] <= speed <= SPEEDS[1]:
        raise NinodesError(f"speed is {speed}. Choose a number from {SPEEDS[0]:g} to {SPEEDS[1]:g}.")


def forecast_advice(miss: float | None) -> str:
    """For the user, as the end of a sentence."""
    if miss is None:
        return "and no real step followed a forecast, so their error is not known"
    verdict = "the picture should be very near the full run's, so there is no need to lower speed"
    if not miss <= FAR:
        verdict = "the picture will differ from the full run's, so lower speed unless this is a draft"
    elif miss > CLOSE:
        verdict = "small details may differ from the full run's, so lower speed if they matter"
    return f"and forecasts were {miss:.0%} off the real steps that followed: {verdict}"


def speed_advice(miss: float | None) -> str | None:
    """What the user can do about forecasts that were not close."""
    if miss is None or miss <= CLOSE:
        return None
    when = "if small details matter" if miss <= FAR else "unless this is a draft"
    return f"Lower speed on ROCm Forecast Steps {when}."
