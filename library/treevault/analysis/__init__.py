"""Diffs, statistics, NaN searches and averages, in bounded memory and without torch or JAX."""

from typing import Any

from treevault.analysis.local import LocalAnalyses
from treevault.analysis.results import Change, Diff, Layer, LeafStats, Nonfinite, to_json

__all__ = ["Change", "Diff", "Layer", "LeafStats", "LocalAnalyses", "Nonfinite", "to_json"]


def __getattr__(name: str) -> Any:
    if name not in ("diff", "stats", "first_nonfinite", "average"):
        raise AttributeError(name)
    return lambda store, *args, **options: getattr(LocalAnalyses(store), name)(*args, **options)
