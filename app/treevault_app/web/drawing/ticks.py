"""The round numbers along a chart's axes."""

import math
from fractions import Fraction

_UNITS = {"G": 10**9, "M": 10**6, "k": 10**3}


def linear(low: float, high: float) -> list[float]:
    """Choose up to six round values between `low` and `high`.

    >>> linear(0.13, 0.92), linear(1.0, 1.00005)
    ([0.2, 0.4, 0.6, 0.8], [1.0, 1.00002, 1.00004])
    """
    return sorted(set(map(float, _multiples(low, high, 5))))


def logarithmic(low: float, high: float) -> list[float]:
    """Choose up to six values for a log scale, or linear ones if the range is narrow.

    >>> logarithmic(3e-9, 20), logarithmic(0.4, 7)
    ([1e-08, 1e-06, 0.0001, 0.01, 1.0], [0.5, 1.0, 2.0, 5.0])
    """
    powers = range(math.floor(math.log10(low)), math.floor(math.log10(high)) + 1)
    if len(powers) < 2 or high < 10 * low:
        return linear(low, high)
    factors = (1, 2, 5) if high < 100 * low else (1,)
    marks = [float(f"{factor}e{power}") for power in powers for factor in factors]
    marks = [mark for mark in marks if low <= mark <= high]
    return marks[:: math.ceil(len(marks) / 6)]


def steps(first: int, last: int) -> dict[int, str]:
    """Label round steps. Labels are exact, so an axis has fewer of them where they are long.

    >>> list(steps(0, 20_000_000).values())
    ['0', '5M', '10M', '15M', '20M']
    >>> list(steps(20_000_000, 20_000_050).values())
    ['20,000,000', '20,000,050']
    """
    marks = _whole(first, last, 5)
    unit, size = next(((unit, size) for unit, size in _UNITS.items() if last >= 10 * size), ("", 1))
    if unit and last < 10**12 and all(mark * 10 % size == 0 for mark in marks):
        return {mark: f"{mark / size:g}{unit}" if mark else "0" for mark in marks}
    if last >= 10**6:
        marks = _whole(first, last, 2) if last < 10**12 else [first, last]
    return {mark: f"{mark:,}" for mark in marks or (first, last)}


def _whole(first: int, last: int, count: int) -> list[int]:
    return [int(mark) for mark in _multiples(first, last, count) if mark.denominator == 1]


def _multiples(low: float, high: float, count: int) -> list[Fraction]:
    """List the multiples of the least round number that cuts the range into at most `count`."""
    start, end = Fraction(low), Fraction(high)
    if start == end:
        return [start]
    rough = (end - start) / count
    power = Fraction(10) ** math.floor(math.log10(rough.numerator) - math.log10(rough.denominator))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= rough)
    return [n * step for n in range(math.ceil(start / step), math.floor(end / step) + 1)]
