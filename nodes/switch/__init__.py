"""The switch that gives every stock workflow our nodes."""
