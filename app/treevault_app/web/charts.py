"""The geometry of the charts. Templates turn it into SVG."""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import groupby
from typing import NamedTuple

from treevault.analysis import LeafStats
from treevault_app.display import number

LEFT, RIGHT, TOP, BOTTOM = 58, 384, 12, 150
"""The plot area, within a view box of 400 by 174."""

_DOTS = 80


class Point(NamedTuple):
    x: float
    y: float
    step: int
    value: float


class Tick(NamedTuple):
    at: float
    text: str


class Curve(NamedTuple):
    name: str
    last: float
    line: str
    """An SVG path, with a gap wherever the metric is not finite."""
    dots: list[Point]
    nonfinite: list[Point]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


class Bar(NamedTuple):
    x: float
    width: float
    height: float
    text: str


def curve(name: str, values: Sequence[tuple[int, float]]) -> Curve:
    """One metric over the steps, which ascend. Its size does not grow with their number."""
    first, last = values[0][0], values[-1][0]
    finite = [value for _, value in values if math.isfinite(value)]
    low, high = min(finite, default=0.0), max(finite, default=0.0)

    def x_of(step: int) -> float:
        return round(LEFT + (RIGHT - LEFT) * _share(step, first, last), 1)

    def y_of(value: float) -> float:
        share = _share(value, low, high) if math.isfinite(value) else float(value != -math.inf)
        return round(BOTTOM - (BOTTOM - TOP) * share, 1)

    points = _thinned([Point(x_of(step), y_of(value), step, value) for step, value in values])
    runs = [list(run) for ok, run in groupby(points, lambda p: math.isfinite(p.value)) if ok]
    return Curve(
        name,
        values[-1][1],
        "".join("M" + "L".join(f"{point.x},{point.y}" for point in run) for run in runs),
        [point for run in runs if len(points) <= _DOTS or len(run) == 1 for point in run],
        [point for point in points if not math.isfinite(point.value)],
        [Tick(x_of(int(t)), f"{int(t):,}" if last < 10**7 else f"{float(t):.4g}")
         for t in _ticks(first, last) if t.denominator == 1],
        [Tick(y_of(float(t)), f"{float(t):.8g}") for t in _ticks(low, high) if finite],
    )  # fmt: skip


def histogram(stats: LeafStats) -> list[Bar]:
    """Bars in a view box of 400 by 100. A bin that is not empty is always visible."""
    counts = stats.histogram
    if len(counts) < 2 or stats.min is None or stats.max is None:
        return []
    low, width = stats.min, stats.max / len(counts) - stats.min / len(counts)
    edges = [2 * (low / 2 + width / 2 * index) for index in range(len(counts) + 1)]
    return [
        Bar(
            400 * index / len(counts),
            400 / len(counts) - 1.5,
            max(1.5, round(100 * count / max(counts), 1)),
            f"{number(edges[index])} to {number(edges[index + 1])}: {count:,}",
        )
        for index, count in enumerate(counts)
        if count
    ]


def _share(value: float, low: float, high: float) -> float:
    if low == high:
        return 0.5
    if math.isinf(high - low):
        value, low, high = value / 2, low / 2, high / 2
    return (value - low) / (high - low)


def _ticks(low: float, high: float) -> list[Fraction]:
    """Round numbers in the range.

    >>> [float(tick) for tick in _ticks(0.13, 0.92)]
    [0.2, 0.4, 0.6, 0.8]
    """
    start, end = Fraction(low), Fraction(high)
    if start == end:
        return [start]
    rough = (end - start) / 5
    power = Fraction(10) ** math.floor(math.log10(rough.numerator) - math.log10(rough.denominator))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= rough)
    return [n * step for n in range(math.ceil(start / step), math.floor(end / step) + 1)]


def _thinned(points: list[Point]) -> list[Point]:
    """In each column of pixels: the lowest, the highest, and the first that is not finite."""
    if len(points) <= RIGHT - LEFT:
        return points
    kept: list[Point] = []
    for _, group in groupby(points, lambda point: int(point.x)):
        column = list(group)
        finite = sorted((p for p in column if math.isfinite(p.value)), key=lambda p: p.value)
        others = [point for point in column if not math.isfinite(point.value)]
        kept += sorted({*finite[:1], *finite[-1:], *others[:1]}, key=lambda point: point.step)
    return kept
