"""A run's metrics over its steps, and which of their values is the best."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.retention import Retention

Extreme = Literal["lowest", "highest"]
Values = list[tuple[int, float]]
"""Each value comes with its step, and the steps ascend."""

_BETTER: dict[Extreme, re.Pattern[str]] = {
    "lowest": re.compile(r"loss|error|perplexity|^(err|ppl|nll|r?mse|mae|wer|cer|fid|bpb|bpc)$"),
    "highest": re.compile(r"accuracy|reward|^(acc\d*|f1|auc|auroc|bleu|rouge.*|recall|m?iou)$"),
}


class Best(NamedTuple):
    extreme: Extreme
    run: str
    step: int
    value: float


def values_by_metric(checkpoints: Iterable[Checkpoint]) -> dict[str, Values]:
    metrics: dict[str, Values] = {}
    for checkpoint in checkpoints:
        for name, value in checkpoint.metrics.items():
            metrics.setdefault(name, []).append((checkpoint.step, value))
    return metrics


def better_end(metric: str, policies: Iterable[Retention] = ()) -> Extreme | None:
    """Say which end of a metric is the good one, if a policy or its name leaves no doubt.

    >>> better_end("val_loss"), better_end("eval/acc"), better_end("lr"), better_end("reward_loss")
    ('lowest', 'highest', None, None)
    >>> better_end("loss", [Retention(metric="loss", mode="max")])
    'highest'
    """
    words = re.findall("[a-z0-9]+", metric.lower())
    ends: set[Extreme] = {
        "lowest" if policy.mode == "min" else "highest"
        for policy in policies
        if policy.metric == metric
    }
    ends = ends or {end for end, names in _BETTER.items() if any(map(names.search, words))}
    return ends.pop() if len(ends) == 1 else None


def best_points(runs: Mapping[str, Values], end: Extreme | None) -> Sequence[Best]:
    """Find the best finite value, or both extremes where it is not known which is better."""
    finite = [
        (run, step, value)
        for run, values in runs.items()
        for step, value in values
        if math.isfinite(value)
    ]
    return [
        Best(each, *(min if each == "lowest" else max)(finite, key=lambda point: point[2]))
        for each in _BETTER
        if finite and end in (each, None)
    ]
