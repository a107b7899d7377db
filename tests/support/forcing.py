"""Choosing a sampler's candidate, whatever the times of its race."""


def prefer(monkeypatch, tuner, *wanted):
    """The real race runs and checks the results. The first of `wanted` that has passed is then taken, or else stock."""

    def winner(key, names, times, samples):
        assert all(times[name] for name in names), f"an entrant failed its check: {times}"
        return names[0] if names[0] in wanted else next((name for name in wanted if name in names), names[0])

    monkeypatch.setattr(tuner, "clear_winner", winner)
