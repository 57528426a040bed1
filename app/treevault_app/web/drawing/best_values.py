"""A run's metrics over its steps, and which of their values is the best."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.labels import Mode
from treevault_schemas.runs.retention import Retention, best_mode

Values = list[tuple[int, float]]
"""Pairs of a step and a value, with the steps ascending."""

EXTREMES: dict[Mode, str] = {"min": "lowest", "max": "highest"}


class Best(NamedTuple):
    extreme: str
    run: str
    step: int
    value: float


def values_by_metric(checkpoints: Iterable[Checkpoint]) -> dict[str, Values]:
    metrics: dict[str, Values] = {}
    for checkpoint in checkpoints:
        for name, value in checkpoint.metrics.items():
            metrics.setdefault(name, []).append((checkpoint.step, value))
    return metrics


def by_importance(of_each_run: Iterable[Iterable[str]], policies: Sequence[Retention]) -> list[str]:
    """Order the metrics of some runs for the default columns and charts.

    Retention's metrics come first, then losses, then others that have a best value, then the rest.
    Among equals, the metric that more runs have comes first.

    >>> by_importance([["epoch", "grad_norm", "loss_scale", "acc", "loss"]], [])
    ['loss', 'acc', 'epoch', 'grad_norm', 'loss_scale']
    """
    uses = Counter(name for names in of_each_run for name in names)
    ranking = {policy.metric for policy in policies}

    def rank(name: str) -> tuple[bool, int, int]:
        kind = 2 if best_mode(name) is None else "loss" not in name.lower()
        return name not in ranking, kind, -uses[name]

    return sorted(uses, key=rank)


def best_points(runs: Mapping[str, Values], mode: Mode | None) -> Sequence[Best]:
    """Find the best finite value, or both extremes if it is not known which is better."""
    finite = [
        (run, step, value)
        for run, values in runs.items()
        for step, value in values
        if math.isfinite(value)
    ]
    return [
        Best(extreme, *(min if each == "min" else max)(finite, key=lambda point: point[2]))
        for each, extreme in EXTREMES.items()
        if finite and mode in (each, None)
    ]
