"""Computes the coordinates of a line chart, in the 400 by 220 view box of its template."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

_X_RANGE, _Y_RANGE = (30, 390), (195, 10)


class LineChart(NamedTuple):
    x_ticks: list[tuple[float, float]]  # (coordinate, value)
    y_ticks: list[tuple[float, float]]
    points: dict[str, list[tuple[float, float]]]


def _compute_tick_step(span: float, max_step_count: int) -> float:
    """Return the smallest of 1, 2 or 5 times a power of ten that divides `span` coarsely enough."""
    power = 10 ** math.floor(math.log10(span / max_step_count))
    return next(n * power for n in (1, 2, 5, 10) if n * power * max_step_count >= span)


def _scale_values(
    values: Sequence[float], bounds: tuple[float, float], coordinates: tuple[int, int]
) -> list[float]:
    return np.interp(values, bounds, coordinates).round(1).tolist()


def build_line_chart(x_values: Sequence[int], series: Mapping[str, Sequence[float]]) -> LineChart:
    """`x_values` has at least two ascending values. The y axis starts at 0."""
    x_bounds = x_values[0], x_values[-1]
    x_step = max(round(_compute_tick_step(x_bounds[1] - x_bounds[0], 6)), 1)
    x_ticks = range(math.ceil(x_bounds[0] / x_step) * x_step, x_bounds[1] + 1, x_step)
    y_max = max(map(max, series.values()))
    y_step = _compute_tick_step(y_max, 6)
    y_ticks = [index * y_step for index in range(math.ceil(y_max / y_step) + 1)]
    y_bounds, x_coordinates = (0, y_ticks[-1]), _scale_values(x_values, x_bounds, _X_RANGE)
    return LineChart(
        list(zip(_scale_values(x_ticks, x_bounds, _X_RANGE), x_ticks)),
        list(zip(_scale_values(y_ticks, y_bounds, _Y_RANGE), y_ticks)),
        {
            name: list(zip(x_coordinates, _scale_values(values, y_bounds, _Y_RANGE)))
            for name, values in series.items()
        },
    )
