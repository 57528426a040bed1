"""The geometry of the charts, in percent of their width and height. Templates turn it into SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from treevault.analysis import LeafStats
from treevault_app.display import digits_for, exact, number
from treevault_app.web import ticks
from treevault_app.web.metrics import Best, Extreme, Values, best_points

_DOTS = 40
"""A curve with more points than this is a line alone."""
_COLUMNS = 250


class Point(NamedTuple):
    x: float
    y: float
    step: int
    value: float
    on_scale: bool
    """NaN and Inf are off every scale, and values up to zero are off a log scale."""


class Tick(NamedTuple):
    at: float
    text: str


@dataclass(frozen=True)
class Curve:
    run: str
    points: list[Point]

    @property
    def stretches(self) -> list[list[Point]]:
        groups = groupby(self.points, lambda point: point.on_scale)
        return [list(points) for on_scale, points in groups if on_scale]

    @property
    def line(self) -> str:
        """The SVG path has a gap wherever a value is off the scale."""
        return "".join("M" + "L".join(f"{p.x},{p.y}" for p in each) for each in self.stretches)

    @property
    def dots(self) -> list[Point]:
        few = len(self.points) <= _DOTS
        return [point for each in self.stretches if few or len(each) == 1 for point in each]

    @property
    def hover(self) -> list[tuple[float, float, str, str]]:
        """Steps and values go to the script as text, since its numbers would round them."""
        return [(point.x, point.y, str(point.step), exact(point.value)) for point in self.points]


class Chart(NamedTuple):
    metric: str
    log: bool
    curves: list[Curve]
    best: list[tuple[Best, Point]]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


class Bar(NamedTuple):
    x: float
    width: float
    height: float
    text: str


def chart(metric: str, runs: Mapping[str, Values], end: Extreme | None, log: bool) -> Chart:
    """Draw one metric of some runs. The drawing does not grow with the number of steps."""
    floor = 0 if log else -math.inf
    steps = [step for values in runs.values() for step, _ in values[:1] + values[-1:]]
    drawn = [value for values in runs.values() for _, value in values if floor < value < math.inf]
    first, last = min(steps), max(steps)
    low, high = min(drawn, default=1.0), max(drawn, default=1.0)
    scale = math.log10 if log else float

    def x_of(step: int) -> float:
        return round(100 * _share(step, first, last), 2)

    def y_of(value: float) -> float:
        if not floor < value < math.inf:
            return 100 if value <= floor else 0
        return round(100 - 100 * _share(scale(value), scale(low), scale(high)), 2)

    def point(step: int, value: float) -> Point:
        return Point(x_of(step), y_of(value), step, value, floor < value < math.inf)

    marks = (ticks.logarithmic if log else ticks.linear)(low, high) if drawn else []
    return Chart(
        metric,
        log,
        [
            Curve(run, [point(*pair) for pair in _thinned(values, first, last, floor)])
            for run, values in runs.items()
        ],
        [(best, point(best.step, best.value)) for best in best_points(runs, end)],
        [Tick(x_of(step), text) for step, text in ticks.steps(first, last).items()],
        [Tick(y_of(value), exact(value)) for value in marks],
    )


def histogram(stats: LeafStats) -> list[Bar]:
    """A bin that is not empty is always tall enough to see."""
    counts = stats.histogram
    if len(counts) < 2 or stats.min is None or stats.max is None:
        return []
    low, width = stats.min, stats.max / len(counts) - stats.min / len(counts)
    edges = [2 * (low / 2 + width / 2 * index) for index in range(len(counts) + 1)]
    texts = [number(edge, digits_for(edges)) for edge in edges]
    return [
        Bar(
            100 * index / len(counts),
            88 / len(counts),
            max(1.5, round(100 * count / max(counts), 1)),
            f"{texts[index]} to {texts[index + 1]}: {count:,}",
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


def _thinned(values: Values, first: int, last: int, floor: float) -> Sequence[tuple[int, float]]:
    """Keep both ends and, in each column, the lowest, the highest and the first off the scale."""
    if len(values) <= 2 * _COLUMNS:
        return values
    kept = dict([values[0], values[-1]])
    for _, group in groupby(values, lambda pair: (pair[0] - first) * _COLUMNS // (last - first)):
        column = list(group)
        drawn = sorted((pair for pair in column if floor < pair[1] < math.inf), key=lambda p: p[1])
        others = [pair for pair in column if not floor < pair[1] < math.inf]
        kept.update(drawn[:1] + drawn[-1:] + others[:1])
    return sorted(kept.items())
