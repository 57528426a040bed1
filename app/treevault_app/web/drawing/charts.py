"""The geometry of the charts, in percent of their width and height. Templates turn it into SVG."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple

from treevault.analysis import LeafStats
from treevault_app.display import digits_for, exact, number
from treevault_app.web.drawing import ticks
from treevault_app.web.drawing.best_values import Best, Values, best_points
from treevault_app.web.drawing.sweeps import Setting, setting_order
from treevault_schemas.errors import shorten
from treevault_schemas.runs.labels import Mode

_DOTS = 40
"""A curve with more points than this is drawn without dots."""
_COLUMNS = 250
_WIDE = 20
"""A setting whose largest value is this many times its smallest gets a log scale."""
_LABELS = 8


class Point(NamedTuple):
    x: float
    y: float
    step: int
    value: float
    on_scale: bool
    """False for NaN and Inf and, on a log scale, for zero and negative values."""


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
        """The SVG path, with a gap wherever a value is off the scale."""
        return "".join("M" + "L".join(f"{p.x},{p.y}" for p in each) for each in self.stretches)

    @property
    def dots(self) -> list[Point]:
        few = len(self.points) <= _DOTS
        return [point for each in self.stretches if few or len(each) == 1 for point in each]

    @property
    def hover(self) -> list[tuple[float, float, str, str]]:
        """The points for the script, with steps and values as text: JavaScript would round them."""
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


class Dot(NamedTuple):
    """One run on a plot of a metric against a setting."""

    x: float
    y: float
    run: str
    text: str
    on_scale: bool


class Plot(NamedTuple):
    setting: str
    metric: str
    log: bool
    dots: list[Dot]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


class _Axis:
    """A linear or logarithmic scale that spans those of the values that it can show."""

    def __init__(self, values: Iterable[float], log: bool) -> None:
        self.floor = 0 if log else -math.inf
        drawn = list(filter(self.shows, values))
        self._scale = math.log10 if log else float
        self._ends = self._scale(min(drawn, default=1)), self._scale(max(drawn, default=1))
        ticks_between = ticks.logarithmic if log else ticks.linear
        self.marks = ticks_between(min(drawn), max(drawn)) if drawn else []

    def shows(self, value: float) -> bool:
        return self.floor < value < math.inf

    def from_start(self, value: float) -> float:
        if not self.shows(value):
            return 0 if value <= self.floor else 100
        return round(100 * _share(self._scale(value), *self._ends), 2)

    def from_top(self, value: float) -> float:
        return round(100.0 - self.from_start(value), 2)


def chart(metric: str, runs: Mapping[str, Values], mode: Mode | None, log: bool) -> Chart:
    """Draw one metric of some runs. The drawing does not grow with the number of steps."""
    steps = [step for values in runs.values() for step, _ in values[:1] + values[-1:]]
    first, last = min(steps), max(steps)
    y = _Axis((value for values in runs.values() for _, value in values), log)

    def x_of(step: int) -> float:
        return round(100 * _share(step, first, last), 2)

    def point(step: int, value: float) -> Point:
        return Point(x_of(step), y.from_top(value), step, value, y.shows(value))

    return Chart(
        metric,
        log,
        [
            Curve(run, [point(*pair) for pair in _thinned(values, first, last, y.floor)])
            for run, values in runs.items()
        ],
        [(best, point(best.step, best.value)) for best in best_points(runs, mode)],
        [Tick(x_of(step), text) for step, text in ticks.steps(first, last).items()],
        [Tick(y.from_top(value), exact(value)) for value in y.marks],
    )


def plot(setting: str, metric: str, runs: Mapping[str, tuple[Setting, float]], log: bool) -> Plot:
    """Draw a dot for each run, given its value of the setting and of the metric.

    Numbers that span a wide range, as learning rates do, get a log scale. Texts are evenly spaced.
    """
    values = sorted({value for value, _ in runs.values()}, key=setting_order)
    numbers = [value for value in values if not isinstance(value, str)]
    if numbers and len(numbers) == len(values):
        x = _Axis(numbers, 0 < _WIDE * numbers[0] <= numbers[-1])
        places: dict[Setting, float] = {value: x.from_start(value) for value in numbers}
        are_apart = all(b - a > 100 / _LABELS for a, b in pairwise(places.values()))
        x_ticks = [Tick(x.from_start(at), number(at)) for at in (numbers if are_apart else x.marks)]
    else:
        places = {value: 100 * (index + 0.5) / len(values) for index, value in enumerate(values)}
        labelled = values[:: len(values) // _LABELS + 1]
        x_ticks = [Tick(places[value], shorten(str(value), 16)) for value in labelled]
    y = _Axis((figure for _, figure in runs.values()), log)
    dots = [
        Dot(places[a], y.from_top(b), run, f"{setting} {a}, {metric} {exact(b)}", y.shows(b))
        for run, (a, b) in runs.items()
    ]
    return Plot(
        setting, metric, log, dots, x_ticks, [Tick(y.from_top(v), exact(v)) for v in y.marks]
    )


def histogram(stats: LeafStats) -> list[Bar]:
    """Make a bar for each bin that has values, at least tall enough to see."""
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
