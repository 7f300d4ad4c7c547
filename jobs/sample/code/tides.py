"""Estimates the water level between a low and a high tide."""

import math


def estimate_level(low: float, high: float, fraction: float) -> float:
    """Return the level after `fraction` of the time from low to high water."""
    return low + (high - low) * (1 - math.cos(math.pi * fraction)) / 2


def list_levels(low: float, high: float, step_count: int) -> list[float]:
    return [estimate_level(low, high, step / step_count) for step in range(step_count + 1)]
