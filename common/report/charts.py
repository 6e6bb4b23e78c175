"""The geometry of a line chart, which the page's template draws as SVG."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 508, 10, 190
_MOST_POINTS = 400


class Series(NamedTuple):
    colour: int
    points: list[tuple[float, float]]
    is_dotted: bool


def chart(series: Sequence[Series]) -> dict[str, Any]:
    """Both axes start at zero."""
    thinned = [each._replace(points=_thinned(each.points)) for each in series]
    last_step = max(max(x for each in series for x, _ in each.points), 1)
    y_ticks = _ticks(max(y for each in thinned for _, y in each.points), 0)

    def place(x: float, y: float) -> tuple[float, float]:
        return round(_LEFT + (_RIGHT - _LEFT) * x / last_step, 1), round(
            _BOTTOM - (_BOTTOM - _TOP) * y / y_ticks[-1], 1
        )

    return {
        "box": {"left": _LEFT, "right": _RIGHT, "bottom": _BOTTOM},
        "x_ticks": [(place(x, 0)[0], f"{x:,.0f}") for x in _ticks(last_step, 1) if x <= last_step],
        "y_ticks": [(place(0, y)[1], f"{y:,.0f}" if y >= 1000 else f"{y:.3g}") for y in y_ticks],
        "series": [each._replace(points=[place(*point) for point in each.points]) for each in thinned],
    }


def _thinned(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """A long run's steps are averaged, so that the page stays small."""
    size = math.ceil(len(points) / _MOST_POINTS)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(x for x, _ in group), fmean(y for _, y in group)) for group in groups]


def _ticks(highest: float, smallest_gap: float) -> list[float]:
    rough = max(highest if highest > 0 else 1, 5 * smallest_gap) / 5
    power = 10 ** math.floor(math.log10(rough))
    gap = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    return [number * gap for number in range(max(math.ceil(highest / gap), 1) + 1)]
